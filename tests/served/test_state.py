"""An output that a loop only hands back stays in the worker, on ONNX Runtime."""

import json

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.data.state import Keeper, State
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


def test_state_may_be_used_twice(tmp_path):
    def run(engine, sample):
        first = engine(x=sample["x"], past=np.ones(1, "f"))["present"]
        left, right = (engine(x=sample["x"] * side, past=first)["y"] for side in (1, 2))
        return {"y": np.concatenate([left, right])}

    result = tuned(run)
    assert result.loss == 0
    assert state_in(result.export(tmp_path / "out")) == ["present"]


def test_an_output_that_any_sample_needs_as_an_array_is_no_state_and_the_others_still_are(tmp_path):
    def run(engine, sample):
        out = engine(x=sample["x"], past=np.ones(1, "f"))
        if sample["size"].size == 2:  # It is neither the smallest nor the largest, so no spot check sees this.
            needing_an_array(out["y"])
        return {"y": engine(x=out["y"], past=out["present"])["z"]}

    model = parsed(MODEL.replace("present) {", "present, float[1] z) {\n z = Add (x, x)"))
    data = [{"x": np.array([number], "f"), "size": np.zeros(number)} for number in (1, 2, 3)]
    result = tune(model=model, run=run, data=data, tolerance=Tolerance("lInf", 1e-4), backend="onnxruntime")
    assert state_in(result.export(tmp_path / "out")) == ["present"]


def test_a_loop_that_comes_to_need_an_array_is_stale_and_an_update_mends_it(project):
    keywords = {
        "prelude": "from served.test_state import DATA, looping, needing_an_array",
        "data": "DATA",
        "tolerance": 'Tolerance("lInf", 1e-4)',
    }
    project.model(parsed(MODEL))
    project.pinned(run="looping()", **keywords)
    project.declare(run="looping(needing_an_array)", **keywords)
    project.run().fails("stale", 'no longer only hands "present" back')
    project.run("--trt-update").passes("1 pin written")
    project.run().passes()


def test_state_converts_as_an_array_does():
    state = State(np.array(3), (), np.dtype("int64"), Keeper("", np.asarray))
    assert (int(state), float(state), len(range(state)), f"{state:02d}") == (3, 3.0, 3, "03")


def test_a_plain_check_times_calls_whose_state_stayed_in_the_worker(project):
    project.model(parsed(MODEL))
    project.pinned(
        prelude="from served.test_state import DATA, looping, needing_an_array",
        body='assert looping()(trt_engine, DATA[0])["y"] == pytest.approx(2 * 1.5**4)',
        data="DATA",
        run="looping()",
        tolerance='Tolerance("lInf", 1e-4)',
        latency='Latency(1.0, 500, when=lambda inputs: needing_an_array(inputs["past"]).size > 1, name="later")',
    )
    guard = project.run().passes().guard
    assert guard["served_ms"] > 0
    assert guard["budgets"]["later"]["verdict"] == "pass"
