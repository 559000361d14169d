"""Linear and logistic models with at most k features, and a certificate that none is better."""

from kernelwright.apps.best_subset.estimators import BestSubsetClassifier, BestSubsetRegressor
from kernelwright.apps.best_subset.rashomon import RashomonSet

__all__ = ["BestSubsetClassifier", "BestSubsetRegressor", "RashomonSet"]
