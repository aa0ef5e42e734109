"""A damaged frame file gives frames of the right shape, or raises `TidlError`."""

import io
from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from qemu_tidl.errors import TidlError
from qemu_tidl.runtime.frames import read_samples

PIXELS = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
WRITERS = {
    "npy": lambda file: np.save(file, PIXELS / 2),
    "npz": lambda file: np.savez_compressed(file, PIXELS),
    "png": lambda file: Image.fromarray(PIXELS).save(file, "PNG"),
    "jpg": lambda file: Image.fromarray(PIXELS).save(file, "JPEG"),
    "y": lambda file: file.write(PIXELS.tobytes()),
}


@given(
    suffix=st.sampled_from(sorted(WRITERS)),
    changes=st.lists(st.tuples(st.integers(0, 700), st.binary(max_size=2)), max_size=3),
)
def test_damaged_files(tmp_path_factory, suffix, changes):
    WRITERS[suffix](buffer := io.BytesIO())
    content = bytearray(buffer.getvalue())
    for position, replacement in changes:
        content[position % len(content) : position % len(content) + 1] = replacement
    (path := tmp_path_factory.getbasetemp() / f"fuzzed.{suffix}").write_bytes(content)
    with suppress(TidlError):
        assert {(x.shape, x.dtype.name) for (x,) in read_samples([path], [(3, 4, 4)])} == {((3, 4, 4), "float32")}
