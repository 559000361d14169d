"""Every benchmark, by name."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import judge_pool, judge_self, level2
from benchmarks.mutants import figure as mutants
from benchmarks.request import Request, Result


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
} | {
    name: Benchmark(figure.measure, level2.headline, level2.section)
    for name, figure in level2.FIGURES.items()
}
