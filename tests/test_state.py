"""State carries its meaning, and nothing overwrites it by accident."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, update_bn

import qemu_tidl as qt
from qemu_tidl.cli import main
from qemu_tidl.targets import C7x, Eve
from tests.trainees import TARGETS, batch, chain, fit, outputs, same_state, twins

both_ways = pytest.mark.parametrize("kind", ["prepared", "drop-in"])


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    return request.param


def command(*arguments):
    with pytest.raises(SystemExit) as raised:
        main([str(argument) for argument in arguments])
    return raised.value.code


@both_ways
@pytest.mark.parametrize("other", [C7x("tda4vm"), Eve(weight_bits=5)], ids=str)
def test_a_checkpoint_of_another_target_is_refused_whole(kind, other):
    state, model = dict(twins(kind, Eve())[1].state_dict()), twins(kind, other)[1]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(qt.TidlError, match=r"for Eve\(weight_bits=8.*model for (C7x|Eve).*float_model.load_state_dict"):
        model.load_state_dict(state, strict=False)
    assert same_state(model.state_dict(), before)


def test_a_checkpoint_serves_a_target_with_the_same_arithmetic():
    model, frames = twins("prepared", Eve())[1], batch()[0]
    other = twins("prepared", Eve(layout="A"))[1]
    other.load_state_dict(model.state_dict())
    assert torch.equal(outputs(other, frames), outputs(model, frames))


WIDE = C7x("am68a", bits=16, firmware="10_01_04_00")


@pytest.mark.filterwarnings("ignore::qemu_tidl.TidlWarning")
@pytest.mark.parametrize(
    ("trained", "options", "expected"),
    [
        (WIDE, [], WIDE),
        (WIDE, ["--target", "am68a"], WIDE),
        (WIDE, ["--target", "am69a"], C7x("am69a", 16, firmware="10_01_04_00")),
        (WIDE, ["--bits", "8"], C7x("am68a", firmware="10_01_04_00")),
        (Eve(6, layout="A"), ["--target", "eve"], Eve(6, layout="A")),
        (Eve(6, layout="A"), ["--bits", "7"], Eve(7, layout="A")),
    ],
    ids=str,
)
def test_an_option_changes_only_what_it_names(trained, options, expected, tmp_path, capsys):
    model = qt.calibrate(twins("prepared", trained)[1], [batch(64)[0]], progress=False)
    averaged = {key: (0.3 * x + 0.7 * x).to(x.dtype).cpu() for key, x in model.state_dict().items()}
    torch.save(averaged, tmp_path / "model.pt")
    arguments = "--input-shape", "3x8x8", "--checkpoint", tmp_path / "model.pt", "--out", tmp_path / "out", *options
    assert command("export", "tests.trainees:Residual", *arguments) == 0
    assert str(expected) in capsys.readouterr().out
    assert qt.load(tmp_path / "out").network.target == expected


def test_the_command_refuses_a_checkpoint_of_the_other_family(tmp_path, capsys):
    torch.save(twins("prepared", Eve())[1].state_dict(), tmp_path / "model.pt")
    arguments = "--input-shape", "3x8x8", "--checkpoint", tmp_path / "model.pt", "--out", tmp_path, "--target", "tda4vm"
    assert command("export", "tests.trainees:Residual", *arguments) == 2
    assert "To carry the weights over" in capsys.readouterr().err


def test_drop_ins_load_into_a_fresh_copy_to_the_bit(target):
    frames = batch(64)[0]
    model, fresh = qt.calibrate(chain(qt.nn, target=target), [frames], progress=False), chain(qt.nn, target=target)
    fresh.load_state_dict(dict(model.state_dict()))
    assert torch.equal(outputs(fresh, frames), outputs(model, frames))


def test_part_of_a_checkpoint_cannot_leave_gains_that_do_not_cancel(target):
    model, frames = twins("prepared", target)[1], batch(64)[0]
    state = qt.calibrate(copy.deepcopy(model), [frames], methods=["equalization"], progress=False).state_dict()
    state["fc.stage.input_gain"], state["up.0.stage.output_gain"] = torch.full((8,), 2.0), torch.full((8,), 2.0)
    model.load_state_dict({key: x for key, x in state.items() if not key.startswith("fc.")}, strict=False)
    with pytest.raises(qt.TidlError, match=r"Layer 'fc' was calibrated with other neighbours.*qt\.calibrate"):
        model.train()(frames)


@both_ways
def test_the_float_model_gets_the_pruned_weights(kind, target):
    original, model = twins(kind, target)
    optimizer, frames = torch.optim.Adam(model.parameters(), 1e-2), batch(64)[0]
    fit(model, 3, optimizer)  # whose momentum goes on moving the pruned weights
    names = qt.prune(model, 0.7, frames)
    expected = outputs(fit(model, 30, optimizer), frames)
    original.load_state_dict(model.state_dict(), strict=False)
    assert all((original.get_submodule(name).weight == 0).float().mean() > 0.69 for name in names if "up" not in name)
    assert (outputs(original, frames) - expected).norm() < 0.15 * expected.norm()
    assert torch.equal(outputs(model, frames), expected)


@both_ways
def test_update_bn_refills_frozen_statistics_which_stay_frozen(kind, target):
    model, data = fit(twins(kind, target)[1], 60), batch(64)
    qt.freeze(model)
    average = AveragedModel(model)
    update_bn([data], average)
    assert (outputs(average, data[0]).argmax(1) == data[1]).float().mean() > 0.9
    means = {key: x.clone() for key, x in average.state_dict().items() if "running" in key}
    assert same_state(means, {key: x for key, x in fit(average, 2).state_dict().items() if key in means})


@pytest.fixture
def folder(tmp_path):
    qt.export(twins("prepared")[1], batch()[0], tmp_path / "out")
    return tmp_path / "out"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_of_exports_into_one_folder_one_wins_whole(tmp_path):
    from qemu_tidl.deploy.destination import write_export

    exports = []
    for index, target in enumerate(TARGETS.values()):
        result = qt.export(twins("prepared", target)[1], batch()[0], tmp_path / str(index))
        exports.append({name: (result.folder / name).read_bytes() for name in result.files})
    with ThreadPoolExecutor(3) as pool:
        for _ in range(15):
            list(pool.map(lambda files: write_export(tmp_path / "out", files), exports))
            assert {
                path.relative_to(tmp_path / "out").as_posix(): x for path, x in contents(tmp_path / "out").items()
            } in exports


def test_two_files_are_never_saved_as_one(folder, tmp_path):
    (tmp_path / "net.bin").write_bytes(b"earlier")
    for second in tmp_path / "net.bin", folder / ".." / "net.bin":
        with pytest.raises(qt.TidlError, match="would be one file"):
            qt.load(folder).save(tmp_path / "net.bin", second)
    assert (tmp_path / "net.bin").read_bytes() == b"earlier"


@pytest.mark.parametrize("net", [[""], ["infer_config.txt"], ["net.bin", "params.bin"]])
@pytest.mark.parametrize("output", [("--traces", "traces"), ("--output", "output.bin")])
def test_run_leaves_an_export_as_it_is(net, output, folder, tmp_path):
    (tmp_path / "frame.y").write_bytes(bytes(3 * 8 * 8))
    before = contents(folder)
    assert (
        command("run", *(folder / x for x in net), "--input", tmp_path / "frame.y", output[0], folder / output[1]) == 2
    )
    assert contents(folder) == before


def test_an_export_s_changed_traces_are_nothing_to_compare_with(folder):
    trace = qt.load(folder).run(torch.zeros(3, 8, 8))
    with pytest.raises(qt.TidlError, match="would change the export"):
        trace.save(folder / "traces")
    for name, content in trace.files().items():
        (folder / "traces" / name).write_bytes(content)
    with pytest.raises(qt.TidlError, match=r"not the file that manifest\.json describes"):
        qt.compare(folder, trace)
