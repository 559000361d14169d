"""Finds all the sites of a graph."""

from kernelwright.base.settings import Settings
from kernelwright.compiler.graph.capture import AtenGraph
from kernelwright.compiler.graph.regions import Site, find_regions


def find_sites(aten: AtenGraph, settings: Settings) -> tuple[list[Site], list[str]]:
    """The sites, and a line for each anchor that is left to PyTorch."""
    return find_regions(aten, settings)
