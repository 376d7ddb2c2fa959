"""Drawing curves: in the terminal with plotext, and into an image with matplotlib."""

import math
import warnings
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from accel.checkpoint.atomic import replacing
from accel.errors import MisconfigurationException
from accel.notices import printable
from accel.show.runs import Curve

Chart = Mapping[str, Curve]
"""The curves that share a pair of axes, by their labels."""

_COLOURS = (33, 208, 35, 160, 135, 37, 205, 142, 94, 245)
_LARGEST = 1e300
"""Beyond this, the libraries overflow as they lay out an axis."""
_MARKS = "*o+x#@%=~^"
_ASCII_FRAME = str.maketrans("─│┌┐└┘┬┴├┤┼", "-|+++++++++")


def draw(console: Console, title: str, chart: Chart) -> None:
    """Names go around plotext and not through it, since it reads escapes in them."""
    import plotext

    drawn = {label: _finite(curve) for label, curve in chart.items()}
    steps = [step for curve in drawn.values() for step, _ in curve]
    if not steps:
        return
    is_unicode, width = console.encoding.startswith("utf"), min(console.width, 100)
    has_colour = console.color_system is not None and not console.no_color
    figure, legend = plotext.figure, Text()
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.theme("colorless")
    figure.plot_size(max(width, 30), 16)
    for (label, curve), colour, mark in zip(drawn.items(), cycle(_COLOURS), cycle(_MARKS)):
        is_fine = is_unicode and (has_colour or len(drawn) == 1)  # Without colour, only marks tell curves apart.
        if curve:
            marker = plotext.marker("braille" if is_fine else mark, plotext.pixel(colour))
            figure.draw(figure.signal(*map(list, zip(*_outline(curve, 2 * width), strict=True)), marker=marker).lines())
            legend.append(f"  {'━━' if is_fine else mark} ", f"color({colour})").append(printable(label))
    ticks = _round_steps(min(steps), max(steps))
    figure.ruler("x").ticks(ticks, [str(tick) for tick in ticks])
    picture = figure.build().string(not has_colour).rstrip("\n")
    console.print(Text.assemble("\n", (printable(title), "bold"), " by step", legend if len(drawn) > 1 else ""))
    console.print(Text.from_ansi(picture if is_unicode else picture.translate(_ASCII_FRAME)), soft_wrap=True)
    if left_out := sum(map(len, chart.values())) - len(steps):
        console.print(Text(f"NaN or out of range, and not drawn: {left_out:,} of the values."))


def save(path: Path, charts: Mapping[str, Chart], labels: list[str]) -> None:
    """One panel for each chart. A label has the same look in all."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ModuleNotFoundError:
        raise MisconfigurationException("--plot needs matplotlib. Run `pip install matplotlib`.") from None

    columns = min(len(charts), 2 if len(charts) == 4 else 3)
    rows, lines = math.ceil(len(charts) / columns), {}
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        height = 3.4 * rows + 0.25 * math.ceil(len(labels) / columns)
        figure = Figure(figsize=(5.2 * columns, height), layout="constrained")
        for place, (title, chart) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=printable(title), xlabel="step")
            axes.grid(alpha=0.3)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
            for label, curve in chart.items():
                dashes, colour = divmod(labels.index(label), 10)
                look: dict[str, Any] = {
                    "color": f"C{colour}",
                    "linestyle": ("-", "--", ":", "-.")[dashes % 4],
                    "linewidth": 1.3,
                }
                values = [value if abs(value) < _LARGEST else math.nan for _, value in curve]
                (lines[label],) = axes.plot(
                    [step for step, _ in curve], values, marker="." if len(curve) < 30 else "", **look
                )
        shown = [label for label in labels if label in lines]
        legend = figure.legend([lines[x] for x in shown], ["x"] * len(shown), loc="outside lower center", ncols=columns)
        for text, label in zip(legend.get_texts(), shown, strict=True):  # Given at once, `_name` could be left out.
            text.set_text(printable(label))
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _finite(curve: Curve) -> Curve:
    return [point for point in curve if abs(point[1]) < _LARGEST]


def _outline(curve: Curve, columns: int) -> Curve:
    """The lowest and highest point of each column, so that a spike stays in sight."""
    size, kept = math.ceil(len(curve) / columns), {curve[0], curve[-1]}
    for start in range(0, len(curve), size):
        kept |= {pick(curve[start : start + size], key=lambda point: point[1]) for pick in (min, max)}
    return sorted(kept)


def _round_steps(first: int, last: int) -> list[int]:
    gaps = (digit * 10**power for power in range(400) for digit in (1, 2, 5))
    gap = next(gap for gap in gaps if last - first <= 7 * gap)
    return list(range(-(-first // gap) * gap, last + 1, gap))
