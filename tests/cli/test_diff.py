import dataclasses
import shutil

import pytest

from pytest_gpt.core.creep import Creep
from pytest_gpt.limits.latency import LatencySpec
from pytest_gpt.topk.harness.pins import Pins

from store.helpers import TEST, command, commit, git, pinned, save, with_matched
from support import batch, mlp


@pytest.fixture
def pin(project):
    found = pinned(project)
    commit()
    return found


def only(*flags, status):
    (found,) = command("diff", "HEAD", "--json", *flags, status=status)["pins"]
    return found


def with_threshold(pin, threshold):
    return with_matched(pin, tolerance=[dataclasses.replace(pin.matched.accuracy.tolerance[0], threshold=threshold)])


def test_a_looser_guard_fails_the_gate_and_a_stricter_one_does_not(project, pin):
    shutil.copy(project.pin_path, "old.json")
    save(project, with_threshold(pin, 0.001))
    assert only(status=0)["changes"] == ["tolerance cos < 0.01 on y -> cos < 0.001 on y"]
    assert "the tolerance was cos < 0.001" in command("diff", project.pin_path, "old.json", status=1)
    save(project, with_matched(pin, latency=LatencySpec(2, None, 50)))
    assert only(status=1)["weaker"] == ["max_regression grew from 1 to 2"]


def test_a_deleted_pin_fails_and_a_new_or_renamed_one_does_not(project, pin):
    original = project.pin_path
    added = save(project, pin, test="test_guard.py::test_new")
    assert "1 added, 1 same" in command("diff", "HEAD")
    original.unlink()
    assert only(status=0)["renamed_from"] == TEST
    save(project, with_threshold(pin, 0.5), test="test_guard.py::test_new")
    assert only(status=1)["status"] == "weaker"
    shutil.rmtree(added.parent)
    assert only(status=1)["status"] == "deleted"


def test_one_of_two_equal_pins_is_deleted_and_not_renamed(project, pin):
    twin = save(project, pin, test="test_guard.py::test_twin")
    commit()
    twin.unlink()
    assert "deleted: test_guard.py::test_twin" in command("diff", "HEAD", status=1)


def test_deleting_the_pins_does_not_hide_a_swapped_sample(project, pin):
    shutil.copy(project.pin_path, "old.json")
    project.sample(4, x=batch(4))
    project.run("--trt-update").passes()
    assert "data (data, 4 -> 5 samples)" in only(status=0)["changes"]
    shutil.rmtree(project.path / "trt_pins")
    project.sample(0, x=batch(9))
    project.run("--trt-update").passes()
    assert only(status=1)["weaker"] == ["1 pinned sample changed or left the data"]
    assert "unknown if a sample left" in command("diff", "old.json", project.pin_path, status=1)


def test_what_was_accepted_and_the_creep_are_told(project, pin):
    save(project, pin, route="-precision=int8", accepted=["slower: 1.2x"], creep=Creep({"8x32": 1.2}, 3))
    text = command("diff", "HEAD")
    assert all(words in text for words in ("accepted  slower: 1.2x", "-> -precision=int8", "creep: 20% slower"))
    assert only("--strict", status=1)["status"] == "accepted"
    assert "20% slower than the fastest earlier pin at shape 8x32, in 3 steps" in command("show", "test_model")
    commit()
    assert only("--strict", status=0)["status"] == "same"


def test_a_second_update_does_not_hide_what_the_first_accepted(project, pin):
    project.model(mlp(seed=1))
    project.run("--trt-update", "--trt-accept").passes()
    project.sample(4, x=batch(4))
    project.run("--trt-update").passes("1 pin written")
    assert [text.partition(":")[0] for text in only("--strict", status=1)["accepted"]] == ["moved"]
    commit()
    project.sample(5, x=batch(5))
    project.run("--trt-update").passes("1 pin written")
    assert only("--strict", status=0)["status"] == "changed"


def test_top_k_answers(project):
    pins = Pins.of(project.path / "trt_pins", project.path, "test_guard.py::test_kernel", None)
    pins.write({"ties": "aa bb", "ramp": "cc dd"})
    commit()
    pins.write({"ties": "aa xx", "ramp": "yy dd", "new": "ee ff"})
    found = only(status=0)
    assert found["accepted"] == ["1 top-k case with another answer to the same inputs: ties"]
    assert found["changes"] == ["1 top-k case with other inputs or options: ramp", "1 top-k case added: new"]
    pins.path.unlink()
    assert only(status=1)["status"] == "deleted"
    pins.write({"ties": "aa bb"})
    assert only(status=1)["weaker"] == ["1 top-k case lost the pinned answer: ramp"]


def test_a_project_below_the_top_of_its_checkout_whose_pins_moved(project, monkeypatch):
    pin = pinned(project)
    (project.path / "sub é").mkdir()
    for name in ("trt_pins", "tox.ini"):
        shutil.move(name, "sub é")
    commit()
    monkeypatch.chdir("sub é")
    assert only(status=0)["status"] == "same"
    git("mv", "trt_pins", "pins")
    assert only("--trt-pins=pins", status=0)["status"] == "same"
    next((project.path / "sub é").glob(f"pins/*.{pin.target}.json")).unlink()
    assert only("--trt-pins=pins", status=1)["status"] == "deleted"


def test_a_pins_text_stays_text_in_markdown(project, pin):
    save(project, pin, route="```\n# Approved <img> @all\x1b[31m ````")
    head, block, tail = command("diff", "HEAD", "--markdown").split("`````")
    assert (head.splitlines()[0], tail) == ("### Pins", "\n")
    assert "``` # Approved <img> @all ````" in block
    save(project, pin, accepted=[f"reason {index}" for index in range(9000)])
    text = command("diff", "HEAD", "--markdown")
    assert (len(text) < 65_536, text.count("```"), "cut short" in text) == (True, 2, True)


def test_nothing_to_compare_is_never_a_pass(project):
    assert "not a git checkout" in command("diff", "HEAD", status=2)
    commit()
    assert "there are no pins" in command("diff", "HEAD", "--json", status=2)["error"]
    assert "no revision 'origin/main'" in command("diff", "origin/main", status=2)
    assert "no revision '--output=x'" in command("diff", "--", "--output=x", status=2)
    assert "b.json is not a file" in command("diff", "model.onnx", "b.json", status=2)
