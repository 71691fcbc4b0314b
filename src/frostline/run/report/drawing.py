"""What frostline's pages share: escaped templates, and charts as inline SVG."""

import io
import re
from collections.abc import Callable
from typing import Any

import matplotlib.style
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9.5,
    "text.parse_math": False,
    "axes.edgecolor": "#b8c2cc",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e6ebf0",
    "xtick.color": "#b8c2cc",
    "xtick.labelcolor": "#566270",
    "ytick.labelcolor": "#566270",
    "ytick.major.size": 0,
}


def environment(*packages: str) -> Environment:
    """Return the templates of the report and of these packages, which escape every value."""
    return Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, __package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def drawn(
    number: int,
    inches: tuple[float, float],
    box: tuple[float, float, float, float],
    draw: Callable[[Axes], object],
) -> Markup:
    """Return a chart whose axes fill this `box` of it. Each of a page's has its own `number`."""
    style: Any = ["default", _STYLE | {"svg.hashsalt": str(number)}]
    with matplotlib.style.context(style):
        figure, text = Figure(figsize=inches), io.StringIO()
        draw(figure.add_axes(box))
        figure.savefig(text, format="svg", transparent=True)
    return _inline(text.getvalue())


def _inline(document: str) -> Markup:
    """Return the SVG without what a page has no use for, or must not have twice."""
    box = re.findall(r'viewBox="[^"]*"', document)[0]
    body = document[document.index("</defs>") + len("</defs>") :]
    body = re.sub(r'<g id="[^"]*"', "<g", re.sub(r"\s+", " ", body))
    return Markup(f'<svg {box} aria-hidden="true">{body}')
