"""What frostline's pages share: escaped templates, and charts as inline SVG."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib.style
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from frostline.run.report.charts import _STYLE, _inline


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
