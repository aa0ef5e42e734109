import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)  # the suite runs one process per core

# QEMU_TIDL_FUZZ_CASES makes a longer run of each fuzz test.
settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("QEMU_TIDL_FUZZ_CASES", 150)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
