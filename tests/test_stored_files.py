"""What users stored with a released version still opens. Never write the samples again: they stand for those files."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch

import qemu_tidl as qt
from qemu_tidl.nn.recording import record
from tests import stored_models

ARCHIVE = Path(__file__).parent / "samples" / "format_1_models.zip"
with ZipFile(ARCHIVE) as _archive:
    CASES = [name.removesuffix("/checkpoint.pt") for name in _archive.namelist() if name.endswith(".pt")]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_an_export_folder_runs_to_its_own_traces(case, stored):
    folder = stored / case / "export"
    program = qt.load(folder)
    frame = np.fromfile(folder / "input.bin", program.network.input_format(0).dtype).reshape(stored_models.SHAPE)
    trace = program.run(frame)
    assert trace.files() == {path.name: path.read_bytes() for path in (folder / "traces").iterdir()}
    assert np.array_equal(trace.outputs[0].real.ravel(), np.load(stored / case / "outputs.npy")[0].ravel())


def restored(case, stored):
    name, checkpoint = case.split("/")[1], stored / case / "checkpoint.pt"
    if name == "DropIns":
        model = stored_models.DropIns(qt.load(stored / case / "export").network.target)
        model.load_state_dict(torch.load(checkpoint))
        return model
    source = str(stored / "imported.onnx") if name == "imported" else f"{stored_models.__name__}:{name}"
    return qt.load_model(source, checkpoint, [stored_models.SHAPE]).model


@pytest.mark.filterwarnings("ignore:.*without knowing their neighbours")
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_outputs_that_it_gave(case, stored, tmp_path):
    model, frames = restored(case, stored).eval(), torch.from_numpy(np.load(stored / "frames.npy"))
    qt.export(model, frames, tmp_path)
    assert qt.load(tmp_path).network.target == qt.load(stored / case / "export").network.target
    old, new = np.load(stored / case / "outputs.npy"), model(frames).detach().numpy()
    if case.startswith("eve") or case.endswith("DropIns"):
        assert np.array_equal(new, old)
    else:  # TI's compiler refuses the forms that these had, and the new ones round elsewhere
        wanted = record(model, [frames]).result.numpy()
        assert np.linalg.norm(new - wanted) < 2 * np.linalg.norm(old - wanted)


@pytest.mark.parametrize("soc", ["am68a", "tda4vm"])
@pytest.mark.parametrize("buffer", ["keep", "weight_shift"])
def test_corrections_follow_their_weights_into_their_new_form(soc, buffer, stored):
    model, state = restored(f"{soc}/Segmenter", stored), torch.load(stored / soc / "Segmenter/checkpoint.pt")
    old, new = state[f"stem.0.stage.{buffer}"], model.state_dict()[f"stem.0.stage.{buffer}"]
    assert (old.shape[2:], new.shape[2:]) == ((4, 4), (3, 3))
    assert torch.equal(new, old[:, :, 1:, 1:]) and new.any()
