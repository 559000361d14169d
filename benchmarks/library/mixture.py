"""One EM step of a Gaussian mixture beside compiled PyTorch, and a fit that is streamed."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from benchmarks.library import mixture_peers as peers
from benchmarks.library.mixture_peers import Fitted
from benchmarks.markdown import provenance, table
from benchmarks.request import FailedRow, Request, Result
from benchmarks.rows import race_against_fastest
from kernelwright.apps.mixture import GaussianMixture
from kernelwright.apps.mixture.em import Problem
from kernelwright.apps.mixture.rows import Rows
from kernelwright.base.errors import KernelwrightError
from kernelwright.base.memory import release_unused_memory
from kernelwright.base.progress import progress
from kernelwright.base.settings import Settings
from kernelwright.measure.compare import compare
from kernelwright.measure.lock import DeviceLock
from kernelwright.measure.timer import captured, medians, peak_memory, time_calls
from kernelwright.ops import settings
from kernelwright.ops.mixture.values import Mixture
from kernelwright.optimizer.criteria import OURS, fastest_of

TARGET, TARGET_BYTES, ROUNDS = 3.0, 10**8, 15
COMPILED, TORCHGMM = "compiled PyTorch", "TorchGMM"
KINDS = "spherical", "diag"
SLABS = 1, 16
MEAN_DEVIATION = 0.3  # beside deviations of about 1, so that components overlap
MOST_PEER_ERROR = 0.1  # relative. Under TF32 the wide form rounds whole logits, and still counts.
FIT_ITERATIONS = 5


class Sizes(NamedTuple):
    rows: int = 1_000_000
    components: int = 1024
    depth: int = 128
    chunks: tuple[int, ...] = (8000, 40_000, 200_000)  # the first stays in an H100's L2
    fitted_rows: int = 100_000_000


def true_mixture(kind: str, sizes: Sizes, device: torch.device) -> Fitted:
    count, depth = sizes.components, sizes.depth
    means = torch.randn(count, depth, device=device) * MEAN_DEVIATION
    variances = means.new_empty(count, depth if kind == "diag" else 1).uniform_(0.8, 1.25)
    return Fitted(means.new_full((count,), 1 / count), means, variances, means.new_zeros(()))


def drawn(mixture: Fitted, rows: int) -> Tensor:
    labels = torch.randint(len(mixture.means), (rows,), device=mixture.means.device)
    means = mixture.means[labels]
    return means.addcmul_(torch.randn_like(means), mixture.variances.sqrt()[labels])


def our_step(kind: str, x: Tensor, start: Fitted) -> Callable[[], Fitted]:
    """What ``fit`` repeats, with its checks and its wait for the card. Each call goes one on."""
    weights, means, variances = (each.double() for each in start[:3])
    problem = Problem(Rows(x, x.device), kind, peers.REGULARIZATION)
    state = problem.state(Mixture(weights, means, variances, variances.rsqrt()))

    def step() -> Fitted:
        nonlocal state
        state, likelihood = problem.step(state, expects_more=True)
        return Fitted(*state.mixture[:3], torch.tensor(likelihood))

    return step


def _replayed(step: Callable[[], Fitted], device: torch.device) -> Callable[[], Fitted]:
    """From a CUDA graph, so that small chunks cost the peer no launches."""
    results = [step()]
    if device.type != "cuda":
        return step
    graph = captured([lambda: results.append(step())], device)

    def replay() -> Fitted:
        graph.replay()
        return results[-1]

    return replay


def _best_form(x: Tensor, start: Fitted, sizes: Sizes) -> tuple[Callable[[], Fitted], Result]:
    torch.compiler.reset()
    compiled = {name: torch.compile(form, dynamic=False) for name, form in peers.FORMS.items()}
    steps = {
        f"{name} products, {rows} rows, {slabs} slabs": partial(
            peers.chunked_step, compiled[name], rows, slabs, x, start
        )
        for name, rows, slabs in itertools.product(compiled, sizes.chunks, SLABS)
    }
    replays = {name: _replayed(step, x.device) for name, step in steps.items()}
    trials = time_calls(replays, x.device, 3)
    best = fastest_of(tuple(steps), trials)
    ms = medians(trials)
    return replays[best], {
        "form": best,
        "forms_ms": ms,
        "bytes": peak_memory(steps[best], x.device),
    }


def _errors(name: str, got: Fitted, reference: Fitted, exact: Fitted) -> dict[str, float]:
    """Relative RMS errors. Ours may be only a small multiple of those of eager PyTorch."""
    errors = {}
    for field, found, theirs, truth in zip(Fitted._fields, got, reference, exact, strict=True):
        found = found.to(theirs)
        comparison = compare(found, theirs if name == OURS else found, truth)
        errors[field] = comparison.rms_error / (comparison.scale or 1)
        if comparison.failure or not errors[field] < MOST_PEER_ERROR:
            cause = comparison.failure or f"a relative error of {errors[field]:.2g}"
            raise FailedRow(f"{name}, {field}: {cause}")
    return errors


def _row(kind: str, tf32: bool, sizes: Sizes, device: torch.device) -> Result:
    progress(f"{kind}, TF32 {'on' if tf32 else 'off'}")
    Settings(matmul_tf32=tf32).apply()
    truth = true_mixture(kind, sizes, device)
    x = drawn(truth, sizes.rows)
    start = truth._replace(means=truth.means + 0.1 * torch.randn_like(truth.means))
    eager = partial(peers.chunked_step, peers.narrow_products, max(sizes.chunks), 1)
    expected = eager(x, start), eager(x.double(), Fitted(*(each.double() for each in start)))

    calls = {OURS: our_step(kind, x, start)}
    calls[COMPILED], peer = _best_form(x, start, sizes)
    if theirs := peers.torchgmm_step(x, start):
        calls[TORCHGMM] = theirs
    errors = {name: _errors(name, call(), *expected) for name, call in calls.items()}
    peaks = {name: peak_memory(call, device) for name, call in calls.items()}
    samples = time_calls(calls, device, ROUNDS)
    return {
        "covariance": kind,
        "tf32": tf32,
        "working_bytes": peaks | {COMPILED: peer.pop("bytes")},
        "errors": errors,
        **peer,
        **race_against_fastest(samples),
    }


def _host_data(truth: Fitted, sizes: Sizes) -> Tensor:
    """In pageable memory. It passes a pinned block, from which all cores copy."""
    size = sizes.fitted_rows * sizes.depth * 4
    if size > psutil.virtual_memory().available:
        raise KernelwrightError(f"the large fit needs {size / 1e9:.0f} GB of host memory")
    x = torch.empty(sizes.fitted_rows, sizes.depth)
    staged = torch.empty(sizes.rows, sizes.depth, pin_memory=truth.means.is_cuda)
    for block in x.split(sizes.rows):
        block.copy_(staged.copy_(drawn(truth, sizes.rows))[: len(block)])
    return x


def _large_fit(sizes: Sizes, device: torch.device) -> Result:
    progress(f"a fit of {sizes.fitted_rows:,} rows")
    Settings().apply()
    truth = true_mixture("spherical", sizes, device)
    x = _host_data(truth, sizes).numpy()
    model = GaussianMixture(
        sizes.components,
        covariance_type="spherical",
        tol=0,
        max_iter=FIT_ITERATIONS,
        random_state=0,
        device=device,
    )
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if (peak := peak_memory(partial(model.fit, x), device)) is None:
            model.fit(x)  # only CUDA keeps count, and elsewhere nothing was called
    seconds, bounds = time.perf_counter() - began, model.lower_bounds_
    # EM never lowers the likelihood. Fresh rows show that the fit holds beyond what it saw.
    if any(later < earlier - 1e-4 for earlier, later in itertools.pairwise(bounds)):
        raise KernelwrightError(f"the large fit's likelihood fell: {bounds}")
    fresh = drawn(truth, sizes.rows)
    of_truth = peers.chunked_step(peers.narrow_products, max(sizes.chunks), 1, fresh, truth)
    return {
        "rows": sizes.fitted_rows,
        "data_bytes": x.nbytes,
        "seconds": seconds,
        "card_bytes": peak,
        "likelihoods": bounds,
        "fresh_likelihood": model.score(fresh),
        "true_likelihood": float(of_truth.likelihood),
    }


def measured(sizes: Sizes, cases: list[tuple[str, bool]], device: torch.device) -> Result:
    torch.manual_seed(0)
    rows = []
    with settings.current(device), DeviceLock(device).held():
        for kind, tf32 in cases:
            rows.append(_row(kind, tf32, sizes, device))
            release_unused_memory()
        fit = _large_fit(sizes, device)
    return {
        "value": statistics.geometric_mean(row["speedup"] for row in rows if not row["tf32"]),
        "value_of_all_rows": statistics.geometric_mean(row["speedup"] for row in rows),
        "target": TARGET,
        "working_bytes": max(row["working_bytes"][OURS] or 0 for row in rows),
        "target_bytes": TARGET_BYTES,
        "shape": list(sizes[:3]),
        "rows": rows,
        "fit": fit,
    }


def measure(request: Request) -> Result:
    device = request.card("gmm")
    return measured(Sizes(), [*itertools.product(KINDS, (False, True))], device)


def _case(row: Result) -> str:
    return f"{row['covariance']}{' with TF32' if row['tf32'] else ''}"


def headline(result: Result) -> str:
    each = ", ".join(f"{row['speedup']:.2f}x {_case(row)}" for row in result["rows"])
    return (
        f"an EM step at {result['value']:.2f}x the speed of the fastest peer in strict float32 "
        f"(target {result['target']}x), and {result['value_of_all_rows']:.2f}x if the TF32 rows "
        f"count too, in {result['working_bytes'] / 1e6:.0f} MB (target under "
        f"{result['target_bytes'] / 1e6:.0f}); {each}"
    )


def section(results: list[Result]) -> list[str]:
    [result] = results
    rows = [
        {
            "Covariance": _case(row),
            **{
                f"{name}, ms (MB)": f"{ms:.2f} ({(row['working_bytes'][name] or 0) / 1e6:,.0f})"
                for name, ms in row["ms"].items()
            },
            "PyTorch's best form": row["form"],
            "Speedup": f"{row['speedup']:.2f}x",
        }
        for row in result["rows"]
    ]
    fit, shape = result["fit"], "N = {:,}, K = {:,}, D = {}".format(*result["shape"])
    large = (
        f"A spherical fit of {fit['rows']:,} rows ({fit['data_bytes'] / 1e9:.0f} GB in pageable "
        f"host memory), with its k-means start and {len(fit['likelihoods'])} iterations, took "
        f"{fit['seconds']:.1f} s and {(fit['card_bytes'] or 0) / 1e6:,.0f} MB of the card. Fresh "
        f"rows have a mean log-likelihood of {fit['fresh_likelihood']:.3f} under it, and "
        f"{fit['true_likelihood']:.3f} under the mixture that drew them."
    )
    summary = f"`gmm`, {shape}: {headline(result)}. {provenance(result)}."
    return ["## Gaussian mixtures", "", summary, "", *table(rows), large, ""]
