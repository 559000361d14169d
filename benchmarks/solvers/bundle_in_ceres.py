"""Bundle adjustment by pyceres, with the compiled reprojection error of pycolmap 3.11."""

import gc
import multiprocessing
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from kernelwright.apps.least_squares.bal import Bundle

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
        self.start = records[:, :4], records[:, 4:7], centred, bundle.points
        self.tables = [np.array(each, order="C") for each in self.start]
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

    def run(self, linear_solver: str, target: float, most_seconds: float) -> Any:
        """Gives Ceres's summary."""
        ceres, answers = self.ceres, self.ceres.CallbackReturnType

        class Stop(ceres.IterationCallback):  # type: ignore[name-defined,misc]
            def __call__(self, iteration: Any) -> Any:
                is_done = iteration.cost <= target
                return answers.SOLVER_TERMINATE_SUCCESSFULLY if is_done else answers.SOLVER_CONTINUE

        for table, values in zip(self.tables, self.start, strict=True):
            table[:] = values
        options, summary, stop = ceres.SolverOptions(), ceres.SolverSummary(), Stop()
        options.linear_solver_type = getattr(ceres.LinearSolverType, linear_solver)
        options.preconditioner_type = ceres.PreconditionerType.SCHUR_JACOBI
        options.num_threads, options.max_num_iterations = len(os.sched_getaffinity(0)), 100
        options.max_solver_time_in_seconds, options.function_tolerance = most_seconds, 0
        options.callbacks = [stop]
        ceres.solve(options, self.problem, summary)
        return summary


_problems: list[_Ceres] = []


def _runs(bundle: Bundle, target: float, most_seconds: float) -> dict[str, dict[str, float]]:
    _problems.append(ceres := _Ceres(bundle))
    solvers = _linear_solvers(len(bundle.cameras))
    summaries = {name: ceres.run(name, target, most_seconds) for name in solvers}
    return {
        name: {"ms": s.total_time_in_seconds * 1e3, "start": s.initial_cost, "cost": s.final_cost}
        for name, s in summaries.items()
    }


def runs(bundle: Bundle, target: float, most_seconds: float) -> dict[str, dict[str, float]]:
    """By linear solver. Freeing a problem can hang, so it lives in a process that is killed."""
    gc.freeze()  # a forked process must not free what is on the card
    with multiprocessing.get_context("fork").Pool(1) as pool:
        gc.unfreeze()
        return pool.apply(_runs, (bundle, target, most_seconds))
