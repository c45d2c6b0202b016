"""The folder here is a project as version 0.2.0 pinned and exported it. It must never be written again."""

import importlib.util
import platform
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from pytest_gpt import load
from pytest_gpt.cli import main
from pytest_gpt.store import answers, export, pin_json
from pytest_gpt.store.arrays import Archive

RELEASED = Path(__file__).parent / "format_2"
GUARDS = runpy.run_path(RELEASED / "guards.py")
NAMES = ["loop", "score", "own", "int8", "openvino", "module"]
EXTRAS = {"openvino": "openvino", "module": "torch"}
ABSENT = [name for name, extra in EXTRAS.items() if importlib.util.find_spec(extra) is None]
RUNNABLE = [name for name in NAMES if name not in ABSENT]

on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the pins are for x86_64")


@pytest.fixture
def released(project):
    shutil.rmtree(project.path / "data")
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    return project


def run_guards(project, *flags):
    return project.run(*flags, *(f"--deselect=guards.py::test_{name}" for name in ABSENT), subprocess=True)


def by_name(run, field):
    return {guard["test"].removeprefix("guards.py::test_"): guard[field] for guard in run.guards}


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


@on_x86
@pytest.mark.parametrize("flags", [[], ["--trt-update"]])
def test_its_pins_are_fresh_and_pass_unchanged(released, flags):
    before = released.stored()
    run = run_guards(released, *flags)
    run.result.assert_outcomes(passed=len(RUNNABLE) + 4, skipped=1)
    assert run.result.ret == 0
    assert by_name(run, "verdict") == dict.fromkeys(RUNNABLE, "ok")
    assert by_name(run, "from_pin") == dict.fromkeys(RUNNABLE, True)
    assert released.stored() == before


@on_x86
def test_each_pin_still_catches_a_fault(released):
    guards = released.path / "guards.py"
    edit(guards, '{"states": cache}', '{"states": -cache}')
    edit(guards, "clients=2", "clients=1")
    edit(guards, 'Tolerance("cos", 0.05)', 'Tolerance("cos", 0.06)')
    edit(guards, "bias.zero_()", "bias.fill_(1)")
    edit(guards, 'np.argsort(-scores, kind="stable")[:, :k]', 'np.argsort(scores, kind="stable")[:, -k:]')
    own = onnx.load(released.path / "own.onnx")
    weight = own.graph.initializer[-1]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 2, weight.name))
    released.model(own, "own.onnx")
    (openvino_weights,) = released.path.glob("trt_pins/engines/*.bin")
    openvino_weights.write_bytes(openvino_weights.read_bytes()[::-1])

    run = run_guards(released)

    expected = {
        "loop": "stale",
        "score": "weaker",
        "own": "inaccurate",
        "int8": "weaker",
        "openvino": "broken-pin",
        "module": "stale",
    }
    assert by_name(run, "verdict") == {name: expected[name] for name in RUNNABLE}
    assert by_name(run, "outcome") == dict.fromkeys(RUNNABLE, "failed")
    run.says("the kernel breaks ties another way")


def test_the_command_reads_its_pins(released):
    assert main(["verify"]) == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_pin_is_written_back_to_the_byte_and_its_export_is_whole(name):
    (path,) = RELEASED.glob(f"trt_pins/test_{name}-*.json")
    stored = pin_json.load(path, path.name)
    assert pin_json.encode(stored) == path.read_bytes()
    assert export.read(RELEASED / "exports" / name)[0] == stored


def test_its_answers_are_written_back_to_the_byte():
    (path,) = answers.paths(RELEASED / "trt_pins")
    assert answers.encode(answers.load(path, path.name)) == path.read_bytes()


def pinned_references(name):
    """Those of `data`, by the shape of their one output, which differs from sample to sample."""
    file = export.read_pin(RELEASED / "exports" / name).references.file
    with Archive(RELEASED / "trt_pins/references" / file) as archive:
        outputs = [archive[key] for key in archive.entries if key.startswith("data/")]
    return {array.shape: array for one in outputs for array in one.values()}


@on_x86
@pytest.mark.filterwarnings("ignore:The engine in .* was checked with")
@pytest.mark.parametrize(
    ("name", "samples", "most_error"),
    [
        ("loop", "PROMPTS", 0.001),
        ("score", "LABELLED", 0.001),
        ("own", "SAMPLES", 0.01),
        ("int8", "SAMPLES", 0.1),
        ("openvino", "SAMPLES", 0.001),
        ("module", "SEQUENCES", 0.001),
    ],
)
def test_its_exports_load_and_give_the_pinned_references(name, samples, most_error):
    if name == "openvino":
        pytest.importorskip("openvino")
    references = pinned_references(name)
    with load(RELEASED / "exports" / name) as engine:
        for sample in GUARDS[samples]:
            if name == "loop":
                (output,) = GUARDS["generate"](engine, sample).values()
            else:
                (output,) = engine(x=sample["x"]).values()
            np.testing.assert_allclose(output, references[output.shape], atol=most_error)


@on_x86
@pytest.mark.filterwarnings("ignore:The engine in .* was checked with")
def test_a_part_loads_by_itself():
    sample = GUARDS["PROMPTS"][0]
    with load(RELEASED / "exports/loop/encoder") as encoder:
        states = pinned_references("loop")[len(sample["x"]) + sample["steps"], 16]
        np.testing.assert_allclose(encoder(x=sample["x"])["y"], states[: len(sample["x"])], atol=0.001)


@on_x86
@pytest.mark.filterwarnings("ignore:The engine in .* was checked with")
def test_the_export_of_a_module_takes_other_sizes_on_its_free_axes():
    rows = GUARDS["rows"]
    x = rows(8, start=5).reshape(2, 4, 16)
    with load(RELEASED / "exports/module") as engine:
        np.testing.assert_allclose(engine(x=x)["output"], np.tanh(x @ rows(4, start=9).T / 4), atol=0.001)


def test_a_damaged_export_is_refused(tmp_path):
    folder = shutil.copytree(RELEASED / "exports/loop", tmp_path / "loop")
    shutil.copyfile(folder / "encoder/engine.onnx", folder / "decoder/engine.onnx")
    with pytest.raises(ValueError, match=r"is damaged: decoder/engine\.onnx"):
        load(folder)
