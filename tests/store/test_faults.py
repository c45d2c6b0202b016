"""Updates that are killed, run out of space or meet each other, and files made to mislead."""

import dataclasses
import errno
import itertools
import os
import subprocess
import sys
import zipfile

import onnx
import pytest

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.blob import blob_of
from pytest_gpt.store.pins import PinStore

from store.helpers import TEST, command, pinned, save, store_of
from support import mlp

KILLED_AT_EACH_LINE = """
import dataclasses, itertools, os, pathlib, shutil, signal, sys
from pytest_gpt.core import files
from pytest_gpt.store import pins, remote
from pytest_gpt.store.blob import blob_of

root, url = pathlib.Path.cwd(), sys.argv[1] or None
if url:
    import fsspec.implementations.local
first = pins.PinStore(root / "trt_pins", root)
old = first.load(*first.paths())
(root / "new.onnx").write_bytes(b"a new engine")
engine = files.name_by_content(root / "new.onnx", root)
new = dataclasses.replace(old, engine=[blob_of(engine)])
references, seen = first.references(old), set()
for step in itertools.count():
    folder = root / "steps" / str(step)
    shutil.copytree(first.folder, folder / "trt_pins")
    (folder / "shelf").mkdir()
    os.environ["PYTEST_GPT_CACHE"] = str(folder / "cache")
    if not (child := os.fork()):
        def trace(frame, event, _):
            if frame.f_code.co_name in ("write", "atomic", "copy", "put", "_upload"):
                seen.add((frame.f_code, frame.f_lineno, frame.f_back.f_lineno, str(frame.f_locals.get("path"))))
                if len(seen) > step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
        sys.settrace(trace)
        pins.PinStore(folder / "trt_pins", folder, url).write(new, [engine], references, {}, old)
        os._exit(0)
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        sys.exit(bool(status))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize("url", ["", "shelf"])
def test_a_kill_at_any_line_of_a_write_leaves_a_whole_pin(project, url):
    old = pinned(project)
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_LINE, url], check=True)
    found = []
    for folder in (project.path / "steps").iterdir():
        store = PinStore(folder / "trt_pins", folder, url)
        pin = store.read(TEST, old.target)
        for kind, blob in pin.blobs:
            store.remote.check(blob, kind) if pin.in_store else store.beside_pins(blob, kind)
        found.append(pin == old)
    assert len(found) > 30
    assert set(found) == {True, False}


def test_the_next_update_and_prune_recover_from_a_killed_one(project):
    pinned(project)
    before = project.pin_path.read_bytes()
    project.model(mlp(seed=1))
    kill = (
        f"lambda event, args: event == 'os.rename' and str(args[1]).endswith({project.pin_path.name!r}) and os._exit(9)"
    )
    project.declare(f"import os, sys; sys.addaudithook({kill})")
    assert project.run("--trt-update", "--trt-accept", subprocess=True).result.ret == 9
    assert project.pin_path.read_bytes() == before
    project.declare()
    project.run("--trt-update", "--trt-accept").passes("1 pin written")
    assert "an update that was killed left it" in command("prune", "--delete")
    assert len(project.stored()) == 3
    command("verify")


def full_from(monkeypatch, count):
    """Files under trt_pins/ are refused from this one on."""
    replace, calls = os.replace, itertools.count()

    def refuse(source, target):
        if "trt_pins" in str(target) and next(calls) >= count:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)


@pytest.mark.parametrize("count", [0, 2], ids=["engine", "pin"])
def test_a_full_disk_keeps_the_old_pin_whole(project, monkeypatch, count):
    pinned(project)
    before = project.stored()
    project.model(mlp(seed=1))
    full_from(monkeypatch, count)
    project.run("--trt-update", "--trt-accept").fails("error", "No space left", "No pin was written")
    assert before.items() <= project.stored().items()
    assert not list(project.path.glob("trt_pins/**/.*"))


def test_of_two_updates_at_once_one_wins_and_the_other_says_so(project):
    project.declare("""
        import os, pathlib, time
        pathlib.Path(f"{os.getpid()}.ready").touch()
        for _ in range(6000):
            if len(list(pathlib.Path().glob("*.ready"))) == 2:
                return
            time.sleep(0.05)
        assert False
    """)
    arguments = [sys.executable, "-m", "pytest", "--trt-update", "-p", "no:hypothesispytest"]
    runs = [subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (won, winner), (lost, loser) = sorted((text := run.communicate()[0], run.returncode, text)[1:] for run in runs)
    assert (won, lost) == (0, 1)
    assert "1 pin written" in winner
    assert "changed by something else" in loser
    command("verify")


def test_a_pin_that_could_not_be_read_back_is_not_written(project):
    pin, store = pinned(project), store_of(project)
    before = project.stored()
    with pytest.raises(Problem, match='"loss" cannot be None'):
        store.write(
            dataclasses.replace(pin, loss=float("inf")), store.engine(pin).paths, store.references(pin), {}, pin
        )
    assert project.stored() == before


def stored(project, kind, path):
    return blob_of(files.name_by_content(path, project.path / "trt_pins" / kind))


def test_a_pinned_engine_cannot_take_its_weights_from_outside_its_folder(project):
    pin = pinned(project)
    model = onnx.load(project.engine_path)
    weight = model.graph.initializer[0]
    (project.path / "outside.bin").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "../../outside.bin")
    weight.ClearField("raw_data")
    (project.path / "engine.onnx").write_bytes(model.SerializeToString())
    save(project, pin, engine=[stored(project, "engines", project.path / "engine.onnx")])
    project.run().fails("broken-pin", "does not run", "outside.bin")


def test_references_with_the_right_hash_that_are_no_archive(project):
    pin = pinned(project)
    (project.path / "references.zip").write_bytes(b"not a zip")
    save(project, pin, references=stored(project, "references", project.path / "references.zip"))
    project.run().fails("broken-pin", "cannot be read as an archive")


@pytest.mark.parametrize(
    ("index", "compression", "words"),
    [
        ('{"format": 1, "entries": {}}', zipfile.ZIP_DEFLATED, "compressed entry"),
        ('{"format": 2}', zipfile.ZIP_STORED, "from a newer pytest-gpt"),
        ('{"format": 1, "entries": {"a": [[1, 2]]}}', zipfile.ZIP_STORED, "not a name and a type"),
    ],
)
def test_an_archive_that_is_not_ours_is_refused_before_it_is_unpacked(tmp_path, index, compression, words):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", compression) as archive:
        archive.writestr("index.json", index)
    with pytest.raises(Problem, match=words):
        Archive(tmp_path / "a.zip")
