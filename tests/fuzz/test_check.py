"""`check` on a net file with damaged settings and scales gives a report or a `TidlError`."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qemu_tidl as qt
from qemu_tidl.reports.html import check_page
from qemu_tidl.targets import Eve
from tests.networks import random_network

HEADER_WORDS, LAYER_WORDS = 8, 473
# A layer's parameter block, its first output's type, scale and range, and its group.
FIELDS = [*range(8, 50), 262, 264, 265, 266, 470]
VALUES = st.sampled_from([0, 1, -1, 2, 255, 2**31 - 1, -(2**31)]) | st.integers(-(2**31), 2**31 - 1)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    model, data = random_network(9, Eve(), depth=8)
    return qt.export(model, data, tmp_path_factory.mktemp("export")).folder


@given(st.lists(st.tuples(st.integers(0, 255), st.sampled_from(FIELDS), VALUES), max_size=4), st.booleans())
def test_damaged_net_files(export, edits, with_params):
    words = np.fromfile(export / "net.bin", "<i4")
    for layer, field, value in edits:
        words[HEADER_WORDS + layer % words[0] * LAYER_WORDS + field] = value
    words.tofile(export / "damaged.bin")
    with contextlib.suppress(qt.TidlError):
        check = qt.check(export / "damaged.bin", export / "params.bin" if with_params else None)
        json.dumps(check.to_dict(), allow_nan=False)
        assert all(finding.problem and finding.fix for finding in check.findings)
        assert check.ok or "cannot run" in check_page(check)
