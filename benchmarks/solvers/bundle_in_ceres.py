"""Bundle adjustment by pyceres, with the compiled reprojection error of pycolmap 3.11."""

import gc
import multiprocessing
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.solvers.scenes import cost_of
from kernelwright.apps.least_squares.bal import Bundle
from kernelwright.base.errors import KernelwrightError

GRACE_SECONDS = 1.0
MOST_DENSE_CAMERAS = 100  # its cost grows with their cube


def _linear_solvers(cameras: int) -> list[str]:
    return ["ITERATIVE_SCHUR", "SPARSE_SCHUR"] + ["DENSE_SCHUR"] * (cameras <= MOST_DENSE_CAMERAS)


def is_installed() -> bool:
    return all(map(find_spec, ("pyceres", "pycolmap")))


class _Ceres:
    """Building the problem from Python is not timed."""

    def __init__(self, bundle: Bundle) -> None:
        self.ceres, colmap = import_module("pyceres"), import_module("pycolmap._core")
        records = bundle.camera_records()
        centred = np.insert(records[:, 7:], [1, 1], 0, axis=1)  # with a principal point
        start = records[:, :4], records[:, 4:7], centred, bundle.points
        self.tables = [np.array(each, order="C") for each in start]
        turns, shifts, lenses, points = [[*each] for each in self.tables]
        self.problem, error = self.ceres.Problem(), colmap.cost_functions.ReprojErrorCost
        # COLMAP's camera looks the other way, which negates the pixels.
        seen = zip(bundle.camera_indices, bundle.point_indices, -bundle.pixels, strict=True)
        for camera, point, pixel in seen:
            blocks = [turns[camera], shifts[camera], points[point], lenses[camera]]
            self.problem.add_residual_block(error(colmap.CameraModelId.RADIAL, pixel), None, blocks)
        for turn, lens in zip(turns, lenses, strict=True):
            self.problem.set_manifold(turn, self.ceres.EigenQuaternionManifold())
            self.problem.set_manifold(lens, self.ceres.SubsetManifold(5, [1, 2]))
        self.initial_cost = float(np.square(self.problem.evaluate_residuals()).sum() / 2)

    def run(self, linear_solver: str, target: float, most_seconds: float) -> Any:
        """Gives Ceres's summary."""
        ceres, answers = self.ceres, self.ceres.CallbackReturnType

        class Stop(ceres.IterationCallback):  # type: ignore[name-defined,misc]
            def __call__(self, iteration: Any) -> Any:
                is_done = iteration.cost <= target
                return answers.SOLVER_TERMINATE_SUCCESSFULLY if is_done else answers.SOLVER_CONTINUE

        options, summary, stop = ceres.SolverOptions(), ceres.SolverSummary(), Stop()
        options.linear_solver_type = getattr(ceres.LinearSolverType, linear_solver)
        options.preconditioner_type = ceres.PreconditionerType.SCHUR_JACOBI
        options.num_threads, options.max_num_iterations = len(os.sched_getaffinity(0)), 100
        options.max_solver_time_in_seconds, options.function_tolerance = most_seconds, 0
        options.callbacks = [stop]
        ceres.solve(options, self.problem, summary)
        return summary


def _run_in_child(ceres: _Ceres, name: str, target: float, seconds: float) -> dict[str, float]:
    """Ceres reads its clock between steps, and one step can take minutes, so it may be killed."""
    context = multiprocessing.get_context("fork")
    answers, pipe = context.Pipe(duplex=False)

    def run() -> None:
        summary = ceres.run(name, target, seconds)
        pipe.send({"ms": summary.total_time_in_seconds * 1e3, "cost": summary.final_cost})

    child = context.Process(target=run)
    gc.freeze()  # a forked process must not free what is on the card
    child.start()
    gc.unfreeze()
    pipe.close()
    try:
        if answers.poll(seconds + GRACE_SECONDS):
            return answers.recv()
        return {"ms": seconds * 1e3, "cost": ceres.initial_cost}
    finally:
        child.kill()
        child.join()


def runs(bundle: Bundle, target: float, seconds: float) -> dict[str, dict[str, float]]:
    """By linear solver."""
    ceres = _Ceres(bundle)
    if abs(ceres.initial_cost / cost_of(bundle) - 1) > 1e-9:
        raise KernelwrightError("Ceres has another cost: it needs pycolmap 3.11")
    solvers = _linear_solvers(len(bundle.cameras))
    return {name: _run_in_child(ceres, name, target, seconds) for name in solvers}
