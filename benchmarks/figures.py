"""Every benchmark, by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import (
    agent,
    agent_local,
    bias_gelu,
    cold,
    diffusion,
    judge_pool,
    judge_self,
    level2,
    lineages,
    pretrained,
    search,
    speed,
    unet3d,
    whole,
)
from benchmarks.decode import speed as decoding
from benchmarks.decode import validator
from benchmarks.library import (
    attention,
    cora,
    graphs,
    ivf,
    linear,
    mixture,
    overlap,
    perplexity,
    propagation_block,
    propagation_distill,
    propagation_scan,
    splat,
    table,
)
from benchmarks.mutants import figure as mutants
from benchmarks.request import Request, Result
from benchmarks.solvers import best_subset, bundle
from benchmarks.training import reinforcement, writer


class Benchmark(NamedTuple):
    measure: Callable[[Request], Result]
    headline: Callable[[Result], str]
    # Its part of the page, from the results of all the benchmarks that share this function.
    section: Callable[[list[Result]], list[str]]


# In the page's order.
BENCHMARKS = {
    "mutants": Benchmark(mutants.measure, mutants.headline, mutants.section),
    "judge-self": Benchmark(judge_self.measure, judge_self.headline, judge_self.section),
    "judge-pool": Benchmark(judge_pool.measure, judge_pool.headline, judge_pool.section),
    "judge-pool-cpu": Benchmark(judge_pool.measure_on_cpu, judge_pool.headline, judge_pool.section),
    "pretrained": Benchmark(pretrained.measure, pretrained.headline, pretrained.section),
    "first-result": Benchmark(cold.first_result, cold.headline, cold.section),
    "depth": Benchmark(partial(cold.depth, "cuda"), cold.headline, cold.section),
    "depth-cpu": Benchmark(partial(cold.depth, "cpu"), cold.headline, cold.section),
    "search": Benchmark(search.measure, search.headline, search.section),
    "lineages": Benchmark(lineages.measure, lineages.headline, lineages.section),
    "unet3d": Benchmark(unet3d.measure, unet3d.headline, unet3d.section),
    "diffusion": Benchmark(diffusion.measure, diffusion.headline, diffusion.section),
    "bias-gelu": Benchmark(bias_gelu.measure, bias_gelu.headline, bias_gelu.section),
    "perplexity": Benchmark(perplexity.measure, perplexity.headline, perplexity.section),
    "decode-validator": Benchmark(validator.measure, validator.headline, validator.section),
    "agent": Benchmark(agent.measure, agent.headline, agent.section),
    "agent-local": Benchmark(agent_local.measure, agent_local.headline, agent_local.section),
}
BENCHMARKS |= {
    name: Benchmark(partial(linear.measure, name), linear.headline, linear.section)
    for name in linear.FIGURES
}
BENCHMARKS |= {
    name: Benchmark(partial(graphs.measure, name), graphs.headline, graphs.section)
    for name in graphs.FIGURES
}
BENCHMARKS |= {
    name: Benchmark(module.measure, module.headline, module.section)
    for name, module in (
        ("gnn-cora", cora),
        ("ibp-gather", table),
        ("overlap", overlap),
        ("splat", splat),
        ("gmm", mixture),
        ("ivf", ivf),
        ("gspn-scan", propagation_scan),
        ("gspn-block", propagation_block),
        ("gspn-distill", propagation_distill),
        ("bundle-adjust", bundle),
        ("best-subset", best_subset),
        ("writer", writer),
        ("reinforcement", reinforcement),
    )
}
BENCHMARKS |= {
    name: Benchmark(measure, attention.headline, attention.section)
    for name, measure in attention.FIGURES.items()
}
BENCHMARKS |= {
    name: Benchmark(measure, decoding.headline, decoding.section)
    for name, measure in decoding.FIGURES.items()
}
BENCHMARKS |= {
    name: Benchmark(figure.measure, speed.headline, family.section)
    for family in (whole, level2)
    for name, figure in family.FIGURES.items()
}
