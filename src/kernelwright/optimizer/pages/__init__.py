"""Reports as single offline pages. Matplotlib is imported only when a plot is drawn."""

from kernelwright.optimizer.pages.profiled import profile_page

__all__ = ["profile_page"]
