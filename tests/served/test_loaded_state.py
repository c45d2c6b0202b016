"""A loop's state, as a service gets it from `load()`."""

import copy
import pickle

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.data.state import State

from support import batch, parsed

X = batch(0, rows=1)
STEP = """g (float[1, 32] x, float[n, 32] past) => (float[1, 32] y, float[m, 32] cache) {
    cache = Concat <axis = 0> (past, x)  y = %s <axes = [0]> (cache) }"""
START = "g (float[1, 32] x) => (float[2, 32] cache) { cache = Concat <axis = 0> (x, x) }"
COMMON = {"data": [{"x": batch(seed, 1)} for seed in range(3)], "tolerance": Tolerance("lInf", 1e-4)}


def steps(engine, sample, past=None):
    outputs = engine(x=sample["x"], past=sample["x"] if past is None else past)
    return {"y": engine(x=sample["x"] * 2, past=outputs["cache"])["y"]}


def start_and_steps(engines, sample):
    return steps(engines["step"], sample, engines["start"](x=sample["x"])["cache"])


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    tune(model=parsed(STEP % "ReduceMean"), run=steps, backend="onnxruntime", **COMMON).export(folder / "mean")
    parts = {"start": parsed(START), "step": parsed(STEP % "ReduceMax")}
    tune(parts=parts, run=start_and_steps, backend="onnxruntime", **COMMON).export(folder / "parts")
    return folder


@pytest.fixture
def engine(exports):
    with load(exports / "mean") as engine:
        yield engine


@pytest.fixture
def state(engine):
    """Two rows of `X`."""
    cache = engine(x=X, past=X)["cache"]
    assert isinstance(cache, State)
    return cache


def test_it_can_be_used_twice_and_by_another_load_without_a_look(exports, engine, state):
    with load(exports / "mean") as other:
        means = [one(x=X * factor, past=state)["y"] for one, factor in ((engine, 4), (engine, 7), (other, 4))]
    np.testing.assert_allclose(means, [X * 2, X * 3, X * 2], rtol=1e-5)
    assert (state.shape, state.dtype, len(state), state.was_looked_at) == ((2, 32), "f4", 2, False)


def test_it_reads_as_an_array_and_an_edit_counts(engine, state):
    assert np.array_equal(state, [X[0], X[0]])
    assert np.array_equal((state * 2).max(axis=0), np.from_dlpack(state)[0] * 2)
    state[0] = 0
    state *= 2
    np.testing.assert_allclose(engine(x=X, past=state)["y"], X, rtol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, np.array, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_is_a_plain_array_of_its_own(engine, state, duplicate):
    copied = duplicate(state)
    assert (type(copied), copied.tolist()) == (np.ndarray, [X[0].tolist()] * 2)
    copied[:] = 0
    np.testing.assert_allclose(engine(x=X, past=state)["y"], X, rtol=1e-5)


def test_it_passes_between_parts_and_not_to_another_model(exports, state):
    with load(exports / "parts") as engines:
        cache = engines["start"](x=X)["cache"]
        assert np.array_equal(engines["step"](x=X * 2, past=cache)["y"], np.maximum(X, X * 2))
        assert not cache.was_looked_at
        with pytest.raises(ValueError, match="from an engine of another model"):
            engines["step"](x=X, past=state)
        assert np.array_equal(engines["step"](x=X, past=np.asarray(state))["y"], X)


def test_it_ends_with_its_engine_unless_it_was_looked_at(exports, engine, state):
    kept = engine(x=X, past=X)["cache"]
    np.asarray(kept)
    engine.close()
    with load(exports / "mean") as other:
        np.testing.assert_allclose(other(x=X, past=kept)["y"], X, rtol=1e-5)
        for use in (np.asarray, pickle.dumps, lambda one: other(x=X, past=one)):
            with pytest.raises(ValueError, match="from an engine that is closed"):
                use(state)
