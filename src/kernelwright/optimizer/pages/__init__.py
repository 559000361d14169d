"""Reports as single offline pages. Matplotlib is imported only when a plot is drawn."""

from kernelwright.optimizer.pages.benched import bench_page
from kernelwright.optimizer.pages.markup import PAGE_FILE, write_page
from kernelwright.optimizer.pages.optimized import optimize_page
from kernelwright.optimizer.pages.profiled import profile_page

__all__ = ["PAGE_FILE", "bench_page", "optimize_page", "profile_page", "write_page"]
