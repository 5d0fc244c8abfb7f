"""A chart in SVG: for each group, a line for the mean and a band for the range over seeds."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from canter.report.groups import Group, Spread
from canter.report.markup import figure, tag

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 18, 8, 24  # margins
_FEW_POINTS = 12  # up to so many, each is marked


class _Axis:
    """Maps values to pixels, and has round ticks."""

    def __init__(self, low: float, high: float, pixels: tuple[int, int], ticks: int) -> None:
        if high - low <= max(1e-6 * abs(high), 1e-100):  # a constant
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        self._low, self._high, self._pixels = low, high, pixels
        rough = (high - low) / ticks
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        self.ticks = [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]

    def __call__(self, values: Any) -> Any:
        return np.round(np.interp(values, (self._low, self._high), self._pixels), 1)


def chart(key: str, lines: Sequence[tuple[Group, Spread]], width: int, height: int) -> Element:
    low = min(spread.low.min() for _, spread in lines)
    high = max(spread.high.max() for _, spread in lines)
    # One loss that diverged would flatten all the others.
    logarithmic = "loss" in key and low > 0 and high > 1000 * low
    scale: Any = np.log10 if logarithmic else np.asarray
    margin = (scale(high) - scale(low)) / 25
    last = max(1, *(spread.steps[-1] for _, spread in lines))
    x = _Axis(0, last, (_LEFT, width - _RIGHT), width // 70)
    y = _Axis(scale(low) - margin, scale(high) + margin, (height - _BOTTOM, _TOP), height // 32)

    svg = tag("svg", viewBox=f"0 0 {width} {height}", role="img", aria_label=f"{key} by steps")
    for tick in y.ticks:
        if not logarithmic or tick == round(tick):
            svg.append(tag("path", d=f"M{_LEFT},{y(tick)}H{width - _RIGHT}", class_="rule"))
            label = _short(10**tick if logarithmic else tick)
            svg.append(tag("text", label, x=_LEFT - 6, y=y(tick), dy=4, text_anchor="end"))
    for tick in x.ticks:
        svg.append(tag("text", _short(tick), x=x(tick), y=height - 6, text_anchor="middle"))
    for group, spread in lines:
        marks = _marks(x(spread.steps), *(y(scale(values)) for values in spread[1:]))
        hint = tag("title", f"{group.number}. {group.label}: ends at {figure(spread.mean[-1])}")
        svg.append(tag("g", hint, *marks, class_=f"series g{group.number}"))
    note = [tag("small", " log scale")] if logarithmic else []
    return tag("figure", tag("figcaption", key, *note), svg)


def _marks(x: Any, mean: Any, low: Any, high: Any) -> Iterator[Element]:
    if (low != high).any():
        outline = f"{_points(x, high)} {_points(x[::-1], low[::-1])}"
        yield tag("polygon", points=outline, class_="band")
    yield tag("polyline", points=_points(x, mean), class_="mean")
    if len(x) <= _FEW_POINTS:
        yield from (tag("circle", cx=across, cy=down, r=2.5) for across, down in zip(x, mean))


def _points(x: Any, y: Any) -> str:
    return " ".join(f"{across:g},{down:g}" for across, down in zip(x, y))


def _short(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
