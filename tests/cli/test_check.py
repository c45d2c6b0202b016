"""`pytest-gpt check` holds an export to its own limits, and never passes one whose limits it did not apply."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import pytest_gpt
from pytest_gpt import Latency, Throughput, Tolerance
from pytest_gpt.limits.figures import Footprint
from pytest_gpt.store import export
from pytest_gpt.store.pin_json import encode

from store.helpers import command, with_matched
from support import ONE_THREAD, batch, mlp

RELEASED = Path(__file__).parents[1] / "released"
MODEL = "--model=model.onnx"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder has a release's exports, their models, and other samples than theirs in `traffic`."""
    shutil.copytree(RELEASED / "format_2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "guards", raising=False)
    traffic(*({"x": rows(seed)} for seed in range(3)))


def rows(seed):
    return batch(seed)[:, :16] / 3


def traffic(*samples):
    shutil.rmtree("traffic", ignore_errors=True)
    Path("traffic").mkdir()
    for index, sample in enumerate(samples):
        np.savez(f"traffic/{index}.npz", **sample)


def check(folder, *options, status=0):
    return command("check", folder, "--data=traffic/*.npz", *options, status=status)


def with_limits(folder, **changes):
    """Export it again as `tight`, under other limits."""
    pin, _ = export.read(Path(folder))
    shutil.copytree(folder, "tight")
    Path("tight/pin.json").write_bytes(encode(with_matched(pin, **changes)))
    Path("tight/SHA256SUMS").write_text(f"{export.files.sha256(Path('tight/pin.json'))}  pin.json\n")


def test_an_engine_that_passed_on_its_samples_fails_on_another_kind(released):
    passed = check("exports/int8", MODEL, "--json")
    assert (passed["ok"], passed["unchecked"], passed["guard"]["threshold"]) == (True, [], 0.05)
    assert {gate["name"] for gate in passed["guard"]["gates"] if gate["status"] == "passed"} == {
        "accuracy",
        "determinism",
    }
    outlier = rows(0)
    outlier[0, 0] = 1000  # It takes the whole range of int8, and leaves no steps for the other values.
    traffic({"x": rows(1)}, {"x": outlier})
    failed = check("exports/int8", MODEL, "--json", status=1)
    assert (failed["ok"], failed["guard"]["verdict"]) == (False, "inaccurate")


def test_references_need_no_model_and_a_looser_tolerance_loosens_nothing(released):
    source = onnxruntime.InferenceSession("model.onnx")
    samples = [{"x": rows(seed), "y": source.run(None, {"x": rows(seed)})[0]} for seed in range(3)]
    traffic(*samples)
    check("exports/own")
    traffic(*samples, {"x": rows(4)})
    assert 'has no reference for the output "y"' in check("exports/own", status=2)
    traffic(*samples, {**samples[0], "y": samples[0]["y"] + 0.05})
    assert "limit 0.01" in check("exports/own", "--tolerance=lInf:0.1", status=1)


def test_each_pinned_budget_applies(project):
    traffic({"x": batch(5)}, {"x": batch(6)})
    result = pytest_gpt.tune(
        model=mlp(),
        data="data",
        tolerance={"y": Tolerance("l0", 0.01, atol=0.001)},
        latency=[Latency(budget_ms=60_000), Latency(budget_ms=60_000, percentile=90)],
        throughput=Throughput(clients=2, min_per_second=0.01),
        max_engine_mb=1,
        routes=ONE_THREAD,
        backend="onnxruntime",
    )
    result.export("deploy")
    guard = check("deploy", MODEL, "--json")["guard"]
    passed = {gate["name"] for gate in guard["gates"] if gate["status"] == "passed"}
    assert passed == {"accuracy", "size", "budget", "throughput"}
    assert "p90" in guard["budgets"]
    with_limits("deploy", footprint=Footprint(engine_mb=0.001))
    assert "over-budget" in check("tight", MODEL, status=1)


def test_another_model_is_refused(released):
    model = onnx.load("model.onnx")
    model.doc_string = "retrained"
    onnx.save(model, "model.onnx")
    assert "model.onnx is not the model that exports/int8 was checked against" in check("exports/int8", MODEL, status=2)


@pytest.mark.parametrize(
    ("samples", "phrase"),
    [
        ([], "traffic/*.npz"),
        ([{"ids": rows(0)}], 'no input or output "ids"'),
        ([{"x": rows(0).astype(int)}], 'input "x" is int64'),
        ([{"x": batch(0)}], 'input "x" has shape (8, 32)'),
    ],
)
def test_traffic_that_does_not_fit_is_refused(released, samples, phrase):
    traffic(*samples)
    assert phrase in check("exports/int8", MODEL, status=2)


def test_a_module_is_imported_and_its_export_keeps_to_its_shapes(released):
    pytest.importorskip("torch")
    traffic({"x": rows(0).reshape(2, 4, 16)})
    check("exports/module", "--model=guards:module")
    traffic({"x": rows(0).reshape(1, 8, 16)})
    assert "the engine is valid only where" in check("exports/module", "--model=guards:module", status=2)


def test_a_score_is_named_and_needs_a_tolerance_in_its_place(released):
    traffic(*({"x": rows(seed), "label": np.arange(8)} for seed in range(3)))
    assert "score accuracy on label()" in check("exports/score", MODEL, status=2)
    document = check("exports/score", MODEL, "--tolerance=cos:0.01", "--json")
    assert document["unchecked"] == ["score accuracy on label() against label (max_drop 0.1)"]
    assert document["guard"]["throughput"]["floor"] == 0.01


def test_the_functions_of_the_first_format_are_named_too(released):
    assert "was held to functions" in check(RELEASED / "format_1_all_kinds/exports/onnx", status=2)


def test_a_loop_is_checked_with_its_run_or_call_by_call(released):
    assert "what generate() returns" in check("exports/loop", "--tolerance=cos:0.01", status=2)
    assert "what generate() returns" in check("exports/loop/encoder", MODEL, status=2)
    calls = check("exports/loop/encoder", MODEL, "--tolerance=cos:0.01", "--json")
    assert "tolerance lInf < 0.001 on states" in calls["unchecked"]

    traffic({"x": rows(0), "steps": 2}, {"x": rows(1), "steps": 4})
    loop = ["--run=guards:generate", "--model=encoder=model.onnx"]
    assert "one model for each of its parts" in check("exports/loop", *loop, status=2)
    other = ["--run=guards:generate", "--model=encoder=own.onnx", "--model=decoder=decoder.onnx"]
    assert "own.onnx is not the model" in check("exports/loop", *other, status=2)
    runs = check("exports/loop", *loop, "--model=decoder=decoder.onnx", "--json")
    assert runs["guard"]["threshold"] == 0.001
    assert [text.split(":")[0] for text in runs["unchecked"]] == ["latency first steps of decoder"]


def test_the_budget_of_a_part_travels(released):
    import guards

    result = pytest_gpt.tune(
        parts={"encoder": "model.onnx", "decoder": "decoder.onnx"},
        run=guards.generate,
        data=guards.PROMPTS,
        tolerance=Tolerance("lInf", 0.001),
        latency=Latency(budget_ms=60_000, part="decoder"),
        routes=ONE_THREAD,
        backend="onnxruntime",
    )
    result.export("deploy")
    traffic({"x": rows(0), "steps": 2}, {"x": rows(1), "steps": 4})
    models = ["--model=encoder=model.onnx", "--model=decoder=decoder.onnx"]
    document = check("deploy", "--run=guards:generate", *models, "--json")
    assert (document["unchecked"], document["guard"]["budgets"]["decoder"]["limit_ms"]) == ([], 60_000)


def test_verify_and_show_take_an_export(released):
    assert "-precision=int8" in command("show", "exports/int8")
    assert command("verify", "exports/loop", "--json")["ok"]
    assert "is not an export" in command("verify", "traffic", status=2)
    Path("exports/loop/decoder/pin.json").write_text("{}")
    assert "decoder/pin.json has changed" in command("verify", "exports/loop", status=1)
    Path("exports/int8/engine.onnx").write_text("")
    assert "engine.onnx is truncated" in command("verify", "exports/int8", status=1)
    assert "engine.onnx is truncated" in check("exports/int8", MODEL, status=2)


def test_logged_answers_of_the_engine_are_no_references(released):
    loss = check("exports/int8", MODEL, "--json")["guard"]["loss"]
    with pytest_gpt.load("exports/int8") as engine:
        traffic(*({"x": rows(seed), **engine(x=rows(seed))} for seed in range(3)))
    assert check("exports/int8", MODEL, "--json")["guard"]["loss"] == loss > 0
    assert "this engine's own outputs" in check("exports/int8", status=2)
