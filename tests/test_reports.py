"""The HTML pages, and the terminal reports of `check` and `analyze`."""

import base64
import io
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qemu_tidl as qt
from qemu_tidl.analysis.compare.results import Cause, Comparison, Diagnosis, Difference, Status, TensorComparison
from qemu_tidl.reports import drawing, html
from qemu_tidl.reports.analyzing import show_analysis
from qemu_tidl.reports.checking import show_check
from tests.networks import Function, Join

NAMES = ["<script>alert(1)</script>", "[red]", '"><img src=x>', "{{ 7 * 7 }}", "\x1b[31m"]
SHOWN = [*NAMES[:-1], "\\x1b[31m"]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.attributes = Counter(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


def oddly_named():
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, nn.Conv2d(2, 2, 9, padding=4))
    return model, torch.rand(2, 2, 8, 8)


def comparison_of(names):
    difference = Difference(3, 64, 9.0, 0.2, np.eye(8, dtype=np.float32))
    tensors = [
        TensorComparison(
            index,
            name,
            name,
            (index - 1,) * bool(index),
            (1, 8, 8),
            Status.INHERITED if index % 2 else Status.ORIGIN,
            difference,
            diagnosis=None if index % 2 else Diagnosis(Cause.UNKNOWN, name, name),
            note=name,
        )
        for index, name in enumerate(names)
    ]
    return Comparison(NAMES[0], "dump\udcff", tuple(tensors), assumptions=tuple(names))


PAGES = {
    "check": lambda: html.check_page(qt.check(*oddly_named())),
    "analyze": lambda: html.analysis_page(qt.analyze(*oddly_named(), methods=())),
    "compare": lambda: html.comparison_page(comparison_of(NAMES)),
}


@pytest.mark.parametrize("kind", PAGES)
def test_a_page_stands_alone_and_names_stay_text(kind):
    page = Page(PAGES[kind]().encode().decode())
    assert all(name in page.text for name in SHOWN)
    assert not page.tags["script"] and not page.tags["link"]
    assert all(source.startswith("data:image/png") for source in page.values("src"))
    assert bool(page.tags["img"]) == (kind != "check")
    assert page.values("href") and set(page.values("href")) <= {f"#{anchor}" for anchor in page.values("id")}


def test_names_stay_text_in_the_terminal(capsys):
    model, data = oddly_named()
    show_analysis(qt.analyze(model, [data], methods=()), every_layer=True)
    printed = capsys.readouterr().out
    assert all(name in printed for name in SHOWN)
    show_check(qt.check(model, data))
    printed = capsys.readouterr().out
    assert all(name in printed for name in SHOWN[:3])
    assert "and 2 more" in printed


def test_the_graph_is_coloured_by_status():
    model = Join(nn.Conv2d(2, 2, 9, padding=4), nn.Conv2d(2, 2, 3, padding=3, dilation=3), Function(torch.add))
    source = html.check_page(qt.check(model, torch.ones(1, 2, 8, 8)))
    assert all(f'<tr id="r{row}" class="{tone}">' in source for row, tone in enumerate(["good", "warn", "bad", "good"]))
    assert (Page(source).tags["circle"], Page(source).tags["path"]) == (4, 4)


def test_no_edge_runs_through_a_node_that_it_does_not_feed():
    random = np.random.default_rng(0)
    rows = [drawing.Row("", random.integers(max(0, i - 9), i, 2).tolist() if i else [], "good", []) for i in range(250)]
    nodes = drawing.rails(rows).nodes
    for position, row in enumerate(rows):
        for parent in row.parents:
            assert all(nodes[between][0] != nodes[parent][0] for between in range(parent + 1, position))


def test_a_heat_map_shows_the_smallest_difference():
    uri = drawing.heat_map(np.array([[0, 1, 60000, np.inf, np.nan]], np.float32)).uri
    shades = np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("L"))[0].astype(int)
    assert shades[0] - 10 > shades[1] > shades[2] == shades[3] == shades[4]


@pytest.mark.parametrize("values", [[], [None], [0.0], [-3.0, 41.0], [1e-9], [np.inf, 2.0]])
def test_a_plot_holds_its_points(values):
    plot = drawing.plot(values)
    assert 2 <= len(plot.ticks) <= 7
    assert all(0 <= point.y <= drawing.PLOT_HEIGHT for point in plot.series[0])


def test_a_page_never_reports_a_match_on_no_tensors():
    assert "No tensor could be compared" in html.comparison_page(Comparison("a", "b", ()))
    equal = TensorComparison(0, "", "", (), (1, 1, 1), Status.EQUAL, constant=True)
    text = Page(html.comparison_page(Comparison("a", "b", (equal,)))).text
    assert "match in 1 tensor." in text
    assert "proves little" in text
