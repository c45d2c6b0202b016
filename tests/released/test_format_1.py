"""The folders here are projects as version 0.1.0 pinned and exported them. They must never be written again."""

import json
import platform
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import load, replay_topk
from pytest_gpt.cli import main
from pytest_gpt.core.problem import Problem
from pytest_gpt.store import pin_json
from pytest_gpt.store.arrays import Archive

try:
    import torch  # Now, since pytester forgets what a run imports, and PyTorch cannot be imported twice.
except ImportError:
    torch = None

RELEASED = Path(__file__).parent / "format_1"
ALL_KINDS = Path(__file__).parent / "format_1_all_kinds"

on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the pins are for x86_64")


@pytest.fixture
def released(project):
    shutil.rmtree(project.path / "data")
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    return project


@on_x86
@pytest.mark.parametrize("flags", [[], ["--trt-update"]])
def test_its_pins_are_fresh_and_pass_unchanged(released, flags):
    before = released.stored()
    run = released.run(*flags, subprocess=True)
    run.result.assert_outcomes(passed=5, skipped=1)
    assert (run.guard["verdict"], run.guard["from_pin"]) == ("ok", True)
    assert released.stored() == before


def test_the_command_reads_its_pins(released):
    assert main(["verify"]) == 0


def test_its_saved_failure_replays():
    replay_topk(runpy.run_path(RELEASED / "guards.py")["stable"], RELEASED / "failure.npz")
    with pytest.raises(AssertionError, match="selection"):
        replay_topk(lambda scores, k: np.argsort(scores)[:, :k], RELEASED / "failure.npz")


@pytest.fixture
def all_kinds(project):
    if torch is None:
        pytest.skip("PyTorch is not installed")
    shutil.rmtree(project.path / "data")
    shutil.copytree(ALL_KINDS, project.path, dirs_exist_ok=True)
    return project


@on_x86
def test_a_module_custom_metrics_and_top_k_answers_pass_unchanged(all_kinds):
    before = all_kinds.stored()
    run = all_kinds.run("--trt-update", subprocess=True)
    run.result.assert_outcomes(passed=6, skipped=1)
    assert [guard["from_pin"] for guard in run.guards] == [True, True]
    assert all_kinds.stored() == before


@pytest.mark.parametrize("path", sorted(ALL_KINDS.glob("trt_pins/*.json")), ids=lambda path: path.name[:12])
def test_a_pin_is_written_back_to_the_byte(path):
    assert pin_json.encode(pin_json.load(path, path.name)) == path.read_bytes()


@on_x86
@pytest.mark.filterwarnings("ignore:The engine in .* was checked with")
@pytest.mark.parametrize("name", ["onnx", "module"])
def test_its_exports_load_and_give_the_pinned_references(name):
    folder = ALL_KINDS / "exports" / name
    references = ALL_KINDS / "trt_pins/references" / pin_json.load(folder / "pin.json", name).references.file
    with load(folder) as engine, Archive(references) as archive:
        for key, sample in zip(archive.entries, ("1.npz", "2.npz"), strict=True):
            outputs = engine(np.load(ALL_KINDS / "data" / sample))
            for output, reference in archive[key].items():
                np.testing.assert_allclose(outputs[output], reference, atol=1e-5)


def edited(**matched):
    document = json.loads((ALL_KINDS / "exports/onnx/pin.json").read_text())
    document |= {"format": 2, "later": "kept"}
    document["trials"][0]["later"] = "kept too"
    document["matched"]["latency"] |= matched
    return json.dumps({**document, "seal": pin_json._seal(document)}).encode()


def test_from_format_2_on_an_unknown_note_is_kept_and_an_unknown_limit_refused():
    renamed = json.loads(pin_json.encode(pin_json.decode(edited(), "p").renamed("new")))
    assert (renamed["format"], renamed["later"], renamed["trials"][0]["later"]) == (2, "kept", "kept too")
    with pytest.raises(Problem, match=r"'matched.latency.max_load_ms', which this pytest-gpt does not know"):
        pin_json.decode(edited(max_load_ms=5), "p")
