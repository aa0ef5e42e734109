import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)  # the suite runs one process per core


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("QEMU_TIDL_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "ti-vectors").is_dir():
        pytest.skip(f"no test vectors in {folder}; set QEMU_TIDL_SHARED to their folder")
    return folder


@pytest.fixture(scope="session")
def ti(shared):
    return shared / "ti-vectors"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
