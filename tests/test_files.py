"""Nothing is lost: a fault at any file operation leaves the earlier output whole."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

import qemu_tidl as qt
from qemu_tidl import files
from qemu_tidl.errors import TidlError
from tests.test_import import command
from tests.test_run import export

OLD = {"out/net": b"old net", "out/params": b"old params", "out/stale": b"old trace", "out/notes": b"the user's"}
WRITTEN = {"out/net": b"new net", "out/deep/er/trace": b"new trace", "out/params": b"new params"}
NEW = WRITTEN | {"out/notes": b"the user's"}
OPERATIONS = [(Path, name) for name in ("write_bytes", "mkdir", "hardlink_to", "replace", "unlink")]
OPERATIONS.append((shutil, "copyfile"))

# Runs a command, or else writes WRITTEN, and exits or takes a signal right behind one file operation.
CHILD = f"""
import os, signal, sys
from pathlib import Path
from qemu_tidl import cli, files

left, ending = int(sys.argv.pop(1)), sys.argv.pop(1)

def fatal(operation):
    def run(*args, **options):
        global left
        operation(*args, **options)
        if (left := left - 1) == -1:
            os._exit(9) if ending == "exit" else signal.raise_signal(int(ending))
    return run

for name in "write_bytes", "mkdir", "hardlink_to", "replace", "unlink":
    setattr(Path, name, fatal(getattr(Path, name)))
if sys.argv[1:]:
    cli.main()
files.write_files({{Path(name): content for name, content in {WRITTEN}.items()}}, stale=[Path("out/stale")])
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def visible():
    return {name: content for name, content in contents().items() if Path(name).name[0] != "."}


def start_from(state):
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name, content in state.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def write():
    files.write_files({Path(name): content for name, content in WRITTEN.items()}, stale=[Path("out/stale")])


def killed(step, ending, *arguments):
    return subprocess.run([sys.executable, "-c", CHILD, str(step), str(ending), *arguments], capture_output=True)


@contextmanager
def failing(step, error, afterwards=False):
    """Raise `error` at file operation number `step`. Yields the operations so far."""
    seen = []

    def faulty(operation):
        def run(*args, **options):
            seen.append(operation.__name__)
            if len(seen) != step + 1:
                return operation(*args, **options)
            if afterwards:
                with suppress(OSError):
                    operation(*args, **options)
            elif operation.__name__ in ("write_bytes", "copyfile"):
                args[operation.__name__ == "copyfile"].write_text("ha")
            raise error

        return run

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in OPERATIONS:
            patch.setattr(owner, name, faulty(getattr(owner, name)))
        yield seen


def disk_full():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize(
    ("error", "afterwards"), [(disk_full, False), (KeyboardInterrupt, False), (KeyboardInterrupt, True)]
)
def test_a_fault_at_any_operation_leaves_all_old_or_all_new(error, afterwards, has_links, monkeypatch):
    def hardlink_to(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", hardlink_to)
    undone = 0
    for step in count():
        start_from(OLD)
        with failing(step, error(), afterwards) as seen:
            try:
                write()
                message = ""
            except (TidlError, KeyboardInterrupt) as raised:
                message = str(raised)
        if visible() == NEW:
            assert not message
        else:
            assert contents() == OLD and not Path("out/deep").exists()
            assert error is KeyboardInterrupt or "No space left on device), so nothing was changed" in message
            undone += 1
        if len(seen) <= step:
            break
    assert contents() == NEW and undone >= 9


def test_a_kill_at_any_operation_loses_no_file_and_the_next_write_tidies_up():
    torn = 0
    for step in count():
        start_from(OLD)
        if killed(step, "exit").returncode == 0:
            break
        state, pair = visible(), [Path("out/net"), Path("out/params")]
        assert all(content in (OLD.get(name), NEW.get(name)) for name, content in state.items())
        assert OLD.keys() & NEW.keys() <= state.keys()
        assert state == NEW or set(OLD.values()) <= set(contents().values())
        if state["out/net"][:3] == state["out/params"][:3]:
            files.refuse_torn(pair)
        else:
            torn += 1
            with pytest.raises(TidlError, match=r"was killed .* earlier file, \.net\.qemu_tidl-.*\.old"):
                files.refuse_torn(pair)
            write()  # this process is older than the killed one, so the litter stays, but it misleads no one
            files.refuse_torn(pair)
        assert killed(-1, "exit").returncode == 0
        assert contents() == NEW
    assert step == 16 and torn == 2


def test_a_fault_at_any_operation_of_an_export_leaves_the_earlier_one():
    export("out")
    before = contents()
    with failing(-1, None) as operations:
        export("out", channels=2)
    start_from(before)
    for step, operation in enumerate(operations):
        if operation in ("write_bytes", "replace"):
            with failing(step, disk_full()), pytest.raises(TidlError, match="nothing was changed"):
                export("out", channels=2)
            assert contents() == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_between_two_renames_undoes_the_command_quietly(ending):
    export("out")
    command("run", "out", "--input", "out/input.bin", "--traces", "traces")
    Path("other.y").write_bytes(bytes(3 * 8 * 6))
    before = contents()
    first_rename = 2 * len(list(Path("traces").iterdir()))  # behind the drafts and the backups
    result = killed(first_rename, ending.value, "run", "out", "--input", "other.y", "--traces", "traces")
    assert (result.returncode, result.stderr.strip()) == (130, b"")
    assert contents() == before


def test_half_of_a_killed_export_is_refused_and_exporting_again_mends_it(monkeypatch):
    export("out")
    with monkeypatch.context() as patch, failing(-1, None) as operations:
        export("out")
        step = operations.index("replace")
        for undo in ("_restore", "_remove"):
            patch.setattr(files, undo, lambda *_: None)
        with failing(step, KeyboardInterrupt(), afterwards=True), pytest.raises(KeyboardInterrupt):
            export("out")
    with pytest.raises(TidlError, match=r"net\.bin: it is not the file that manifest\.json describes"):
        qt.load("out")
    with pytest.raises(TidlError, match=r"net\.bin: the command that wrote it was killed"):
        qt.load("out/net.bin", "out/params.bin")
    export("out")
    assert qt.load("out/net.bin", "out/params.bin").graph == qt.load("out").graph


def test_no_input_is_overwritten_or_removed_under_any_name():
    start_from(OLD)
    with pytest.raises(TidlError, match="would overwrite an input"):
        files.write_files({Path("out/new"): b"", Path("out/../out/net"): b""}, inputs=["out/net"])
    files.write_files({}, stale=[Path("out/net")], inputs=[Path("out/net").absolute()])
    assert contents() == OLD


@pytest.mark.parametrize(("name", "message"), [("out", "is a folder"), ("out/net/below", "cannot write it")])
def test_a_bad_path_changes_nothing(name, message):
    start_from(OLD)
    with pytest.raises(TidlError, match=message):
        files.write_files({Path("out/params"): b"", Path(name): b""})
    assert contents() == OLD


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_neither_read_without_end_nor_replaced():
    os.mkfifo("pipe")
    for use in (lambda: files.read_bytes("pipe"), lambda: files.write_files({Path("pipe"): b""})):
        with pytest.raises(TidlError, match="a device or a pipe"):
            use()
    assert Path("pipe").is_fifo()


def test_a_file_over_its_limit_is_not_read():
    start_from(OLD)
    assert files.read_bytes("out/net", 7) == b"old net"
    with pytest.raises(TidlError, match="7 bytes is over the limit of 6"):
        files.read_bytes("out/net", 6)
