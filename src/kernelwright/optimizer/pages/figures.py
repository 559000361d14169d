"""Matplotlib figures as inline SVG, whatever the user's own settings are."""

import io
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# As in the style sheet.
INK, MUTED, RULE = "#1c2430", "#5d6878", "#e3e7ed"
OURS, PEER, FLOOR, WARM = "#2458d3", "#98a3b3", "#12805c", "#d9822b"
_INCHES = 5.0, 3.5  # its text is then legible on a phone, and not too large in half a window
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "kernelwright",  # the same figures give the same file
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 9,
    "axes.edgecolor": PEER,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.2,
}
_STYLED = threading.Lock()  # two styles that overlap would restore each other's settings


def svg(draw: "Callable[[Axes], None]") -> Markup:
    from matplotlib import style
    from matplotlib.figure import Figure

    with _STYLED, style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(_INCHES)
        axes = figure.add_axes((0.135, 0.125, 0.84, 0.785))  # a fitted layout would draw twice
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=4, borderaxespad=0.2)
        file, unsigned = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=unsigned)
    document = file.getvalue()
    return Markup(document[document.index("<svg") :])


def logarithmic(axis: Any, low: float, high: float, label: Callable[[float], str]) -> None:
    """With plain labels, since Matplotlib's own are mathtext."""
    from matplotlib.ticker import LogLocator, NullLocator

    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (low, high)})
    axis.set_major_locator(LogLocator(subs=(1,) if high > 200 * low else (1, 2, 5), numticks=8))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: label(value))
