"""Nonlinear least squares, from residuals in Python to CUDA."""

from kernelwright.apps.least_squares.evaluation import evaluate
from kernelwright.apps.least_squares.problem import Factor, Variables
from kernelwright.apps.least_squares.solver import Solution, solve
from kernelwright.apps.least_squares.symbolic.expressions import where
from kernelwright.apps.least_squares.symbolic.geometry import Pose, Rotation

__all__ = ["Factor", "Pose", "Rotation", "Solution", "Variables", "evaluate", "solve", "where"]
