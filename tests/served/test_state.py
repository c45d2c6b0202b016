"""An output that a loop only hands back stays in the worker, on ONNX Runtime."""

import json

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.data.state import State
from pytest_gpt.worker.client import Worker
from pytest_gpt.worker.server import Server

from support import ONE_THREAD, parsed

MODEL = """g (float[1] x, float[n] past) => (float[1] y, float[m] present) {
    present = Concat <axis = 0> (past, x)
    y = ReduceSum (present)
}"""
DATA = [{"x": np.array([number], "f")} for number in (1, 2, 3)]


def looping(between=lambda cache: cache, steps=4):
    def run(engine, sample):
        out = engine(x=sample["x"], past=np.ones(1, "f"))
        for _ in range(steps):
            out = engine(x=out["y"] * 0.5, past=between(out["present"]))
        return {"y": out["y"]}

    return run


def tuned(run, **keywords):
    return tune(
        model=parsed(MODEL),
        run=run,
        data=DATA,
        tolerance=Tolerance("lInf", 1e-4),
        routes=ONE_THREAD,
        backend="onnxruntime",
        **keywords,
    )


def state_in(folder):
    (outline,) = json.loads((folder / "pin.json").read_text())["outlines"].values()
    return outline.get("state", [])


def test_a_cache_does_not_travel_and_is_let_go(monkeypatch, tmp_path):
    ask, travelled, dropped = Worker.ask, [], []

    def watched(worker, request, *arguments):
        answer = ask(worker, request, *arguments)
        if request is Server.serve:
            travelled.append(isinstance(answer[0]["present"], np.ndarray))
            dropped.extend(arguments[1].dropped)
        return answer

    monkeypatch.setattr(Worker, "ask", watched)
    folder = tuned(looping()).export(tmp_path / "out")
    assert set(travelled) == {False}
    assert dropped
    assert state_in(folder) == ["present"]
    with load(folder) as engine:
        assert isinstance(engine(x=[1.0], past=[2.0])["present"], State)
        assert looping()(engine, DATA[0])["y"] == pytest.approx(2 * 1.5**4)


def scaled_in_place(cache):
    cache[:] *= 2
    return cache


def needing_an_array(cache):
    assert isinstance(cache, np.ndarray)
    return cache


@pytest.mark.parametrize("between", [lambda cache: cache[-2:], scaled_in_place, needing_an_array])
def test_an_output_that_the_loop_looks_at_is_no_state(tmp_path, between):
    result = tuned(looping(between))
    assert result.loss == 0
    assert state_in(result.export(tmp_path / "out")) == []


def test_state_that_only_some_samples_look_at_or_use_twice_gives_the_right_results(tmp_path):
    def run(engine, sample):
        first = engine(x=sample["x"], past=np.ones(1, "f"))["present"]
        if sample["x"][0] == 2:  # It is neither the smallest nor the largest, so no spot check sees this.
            first[0] = 7
        left, right = (engine(x=sample["x"] * side, past=first)["y"] for side in (1, 2))
        return {"y": np.concatenate([left, right])}

    data = [{"x": np.array([number], "f"), "size": np.zeros(number)} for number in (1, 2, 3)]
    result = tune(model=parsed(MODEL), run=run, data=data, tolerance=Tolerance("lInf", 1e-4), backend="onnxruntime")
    assert result.loss == 0
    assert state_in(result.export(tmp_path / "out")) == ["present"]


def test_a_plain_check_times_calls_whose_state_stayed_in_the_worker(project):
    project.model(parsed(MODEL))
    project.pinned(
        prelude="from served.test_state import DATA, looping",
        body='assert looping()(trt_engine, DATA[0])["y"] == pytest.approx(2 * 1.5**4)',
        data="DATA",
        run="looping()",
        tolerance='Tolerance("lInf", 1e-4)',
        latency='Latency(1.0, budget_ms=500, when=lambda inputs: inputs["past"].size > 1, name="later")',
    )
    guard = project.run().passes().guard
    assert guard["served_ms"] > 0
    assert guard["budgets"]["later"]["verdict"] == "pass"
