"""The geometry of the pages' graph and plots, and their heat maps. The templates turn it into SVG."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import ceil, floor, log10
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

Tone = Literal["good", "warn", "bad", "idle"]

ROW_HEIGHT = 26
PLOT_WIDTH, PLOT_HEIGHT = 1000, 130
_LANE_WIDTH, _MAX_GRAPH_WIDTH, _MARGIN = 14, 168, 12
_MAX_BAR_WIDTH = 22


@dataclass(frozen=True)
class Row:
    """One node of the graph, and its line in the table."""

    name: str
    parents: Sequence[int]
    """The positions of the rows that it reads."""
    tone: Tone
    cells: Sequence[str]


class Rails(NamedTuple):
    width: float
    height: int
    nodes: list[tuple[float, float]]
    edges: list[tuple[str, Tone]]
    """Each SVG path, with the tone of the row that it leaves."""


def rails(rows: Sequence[Row]) -> Rails:
    """The graph beside the table, drawn as commit histories are: a tensor holds a lane until its last reader."""
    last_reader = {parent: position for position, row in enumerate(rows) for parent in row.parents}
    lanes: list[int] = []
    busy_until: dict[int, int] = {}
    for position, row in enumerate(rows):
        freed = [lanes[parent] for parent in row.parents if last_reader[parent] == position]
        lane = min(freed) if freed else next(lane for lane in count() if busy_until.get(lane, -1) < position)
        lanes.append(lane)
        busy_until[lane] = last_reader.get(position, position)
    widest = max(lanes, default=0)
    spacing = min(_LANE_WIDTH, _MAX_GRAPH_WIDTH / (widest + 1))
    nodes = [(round(_MARGIN + lane * spacing, 1), (position + 0.5) * ROW_HEIGHT) for position, lane in enumerate(lanes)]
    edges = [
        (f"M{x0} {y0}V{y - ROW_HEIGHT}C{x0} {bend} {x} {bend} {x} {y}", rows[parent].tone)
        for row, (x, y) in zip(rows, nodes, strict=True)
        for parent in row.parents
        for (x0, y0), bend in [(nodes[parent], y - ROW_HEIGHT / 2)]
    ]
    return Rails(2 * _MARGIN + widest * spacing, len(rows) * ROW_HEIGHT, nodes, edges)


class Point(NamedTuple):
    row: int
    x: float
    y: float
    value: float


class Plot(NamedTuple):
    series: list[list[Point]]
    ticks: list[tuple[float, str]]
    bar_width: float


def plot(*series: Sequence[float | None]) -> Plot:
    """Each series has one value per row, or None. The axis includes zero and ends on round numbers."""
    known = [value for values in series for value in values if value is not None and np.isfinite(value)]
    low, high = min([0.0, *known]), max([0.0, *known])
    rough = (high - low or 1.0) / 4
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10.0 ** floor(log10(rough))) >= rough)
    first, last = floor(low / step), max(ceil(high / step), floor(low / step) + 1)
    pitch = PLOT_WIDTH / max(len(series[0]), 1)

    def height(value: float) -> float:
        return round(PLOT_HEIGHT * (last - value / step) / (last - first), 1)

    points = [
        [
            Point(row, round((row + 0.5) * pitch, 1), height(value), value)
            for row, value in enumerate(values)
            if value is not None and np.isfinite(value)
        ]
        for values in series
    ]
    ticks = [(height(index * step), f"{index * step:g}") for index in range(first, last + 1)]
    return Plot(points, ticks, round(min(pitch * 0.75, _MAX_BAR_WIDTH), 1))


class HeatMap(NamedTuple):
    uri: str
    peak: float
    aspect: float


def heat_map(values: np.ndarray, least: float = 0.0) -> HeatMap:
    """Zero is pale, and any other value is visibly darker however small it is. The scale reaches `least` or more."""
    finite = np.nan_to_num(values.astype(np.float64), nan=0.0, posinf=0.0)
    peak = max(float(finite.max()), least)
    shades = np.where(values == 0, 0, 32 + 223 * np.where(np.isfinite(values), finite / (peak or 1.0), 1.0))
    image = ImageOps.colorize(Image.fromarray(shades.astype(np.uint8)), black="#f4f2ee", mid="#e8923c", white="#6d1424")
    image.save(content := io.BytesIO(), "PNG")
    aspect = float(np.clip(values.shape[1] / values.shape[0], 0.5, 8))
    return HeatMap("data:image/png;base64," + base64.b64encode(content.getvalue()).decode(), peak, aspect)
