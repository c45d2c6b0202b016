import itertools

import numpy as np
import pytest

from pytest_gpt import GuardFailed, Tolerance, tune
from pytest_gpt.guard.modes import REPLAY, TUNE, UPDATE
from pytest_gpt.measure import mixed_batches

from fake import engine_file, sample
from support import ONE_THREAD, batch, parsed


def jitter(lab, which, by=0.001):
    calls = itertools.count()
    lab.script.extra_loss = lambda label, _: by * (next(calls) % 5 == 0) if label == which else 0


@pytest.mark.parametrize(("ms", "winner"), [(5.3, "-tile=2"), (6, "-tile=0")])
def test_an_engine_that_varies_loses_to_a_steady_one_that_is_a_little_slower(lab, ms, winner):
    lab.script.by_label({"on0": 5, "on2": ms})
    jitter(lab, "on0")
    assert lab.pinned(routes="-tile=[0|1|2]").route == winner
    for mode in (UPDATE, REPLAY):
        run = lab.run(mode)
        assert ("vary from call to call, by up to 0.001" in run.text) == (winner == "-tile=0"), run.text


def test_repeat_is_honoured_by_a_search_and_by_a_plain_check_and_cannot_be_dropped(lab):
    lab.script.by_label({"on0": 2, "on2": 5})
    jitter(lab, "on0")
    record = lab.pinned(routes="-tile=[0|1|2]", determinism="repeat")
    assert (record.route, record.trials[1].status) == ("-tile=2", "nondeterministic")
    jitter(lab, "on2")
    lab.run().fails("nondeterministic", "gave other bits, up to 0.001 apart")
    lab.declare(determinism=None)
    lab.run().fails("weaker", "determinism was repeat, and is now gone")


def test_repeat_sees_a_difference_between_loads(lab):
    loads = []
    lab.script.on_load, lab.script.extra_loss = loads.append, lambda label, _: 1e-6 * len(loads)
    lab.declare(determinism="repeat")
    lab.run(TUNE).fails("nondeterministic", "no route is both accurate and deterministic")


@pytest.mark.parametrize("own", [False, True])
def test_a_replay_and_an_own_engine_repeat_their_check(lab, own):
    if own:
        lab.declare(engine=engine_file(lab.path / "own.fake", "on1"))
    else:
        lab.pinned()
    calls = itertools.count()
    lab.script.extra_loss = lambda label, _: 5 * (next(calls) == 30)
    lab.run(TUNE if own else REPLAY).fails("inaccurate", "it passed before")


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(("leak", "verdict"), [(1e-4, "ok"), (0.1, "nondeterministic")])
def test_batch_allows_a_hundredth_of_the_tolerance(lab, rows, leak, verdict):
    lab.script.extra_loss = lambda label, inputs: leak * (len(inputs["x"]) > 1)
    lab.declare(determinism="batch", data=[{"x": sample(n)["x"][:rows]} for n in (1, 2)])
    assert lab.run(TUNE).record.verdict == verdict


def test_batch_that_cannot_be_checked_never_passes(lab):
    lab.declare(determinism="batch", data={"x": sample(1)["x"][:1]})
    lab.run(TUNE).fails("invalid", '"batch" cannot be checked')
    lab.declare(determinism="bitwise")
    lab.run(TUNE).fails("invalid", "Use one of: repeat, batch")


def batched(graph, **shapes):
    rng = np.random.default_rng(0)
    data = [{name: rng.uniform(1, 2, shape).astype("f") for name, shape in shapes.items()} for _ in range(6)]
    tolerance = Tolerance("lInf", 0.001)
    return tune(model=parsed(graph), data=data, tolerance=tolerance, determinism="batch", backend="onnxruntime")


@pytest.mark.parametrize(
    ("inputs", "shapes"),
    [
        ("float[1] t, float[n, 4] x", {"t": 1, "x": (4, 4)}),
        ("float[n, 4] x, float[1] t", {"t": 1, "x": (1, 4)}),
        ("float[n, 4] x, float[4] t", {"t": 4, "x": (4, 4)}),
    ],
)
def test_batch_leaves_an_input_that_serves_all_rows_whole(inputs, shapes):
    result = batched(f"g ({inputs}) => (float[n, 4] y) {{ y = Div (x, t) }}", **shapes)
    assert any("thin data" in warning for warning in result.warnings) == (shapes["x"][0] == 1)


def test_batch_finds_rows_on_any_axis_and_names_an_output_that_has_none():
    graph = "g (float[n, 4] x, float[1, n, 4] h) => (float[n, 4] y, {}) {{ y = Relu (x)  z = {} }}"
    with pytest.raises(GuardFailed, match="a row alone and in a batch differs"):
        batched(graph.format("float[1, n, 4] z", "Softmax <axis = 1> (h)"), x=(3, 4), h=(1, 3, 4))
    result = batched(graph.format("float[1, 1, 1] z", "ReduceSum (h)"), x=(3, 4), h=(1, 3, 4))
    assert any('"batch" did not check z' in warning for warning in result.warnings)


def test_dynamic_int8_depends_on_its_batch_and_static_does_not(project):
    data = [batch(seed) * np.arange(1, 9, dtype="f")[:, None] for seed in range(2)]
    keywords = {"data": data, "tolerance": Tolerance("cos", 0.02), "determinism": "batch", "backend": "onnxruntime"}
    routes = f"{ONE_THREAD} -precision=int8 -int8:reduce_range=on -int8:mode=[dynamic|static]"
    assert [t.status for t in tune(model="model.onnx", routes=routes, **keywords).trials] == ["nondeterministic", "ok"]


def test_a_random_node_is_named_and_no_precision_is_advised():
    model = parsed("g (float[n, 32] x) => (float[n, 32] y) { noise = RandomNormalLike (x)  y = Add (x, noise) }")
    with pytest.raises(GuardFailed, match=r"the node noise \(RandomNormalLike\) draws random numbers") as caught:
        tune(model=model, data=batch(0), tolerance=Tolerance("cos", 0.01), backend="onnxruntime")
    assert (caught.value.verdict, "precision" in str(caught.value)) == ("nondeterministic", False)


@pytest.mark.parametrize(("samples", "rows", "place"), [(200, 1, "data"), (40, 100, "data"), (30, 1, "holdout")])
def test_batch_finds_one_outlier_among_all_rows(lab, monkeypatch, samples, rows, place):
    monkeypatch.setattr(mixed_batches, "_DRAWN", 8)
    x = np.random.default_rng(0).uniform(1, 2, (samples, rows, *sample(1)["x"].shape[1:])).astype("f")
    x[-2, -1] *= 50
    lab.script.extra_loss = lambda label, inputs: 0.1 * (len(inputs["x"]) > 1 and inputs["x"].max() > 10)
    sets = {"data": list(x)} if place == "data" else {"data": list(x[:-4]), "holdout": list(x[-4:])}
    lab.declare(determinism="batch", **sets)
    assert lab.run(TUNE).record.verdict == "nondeterministic"


def test_batch_draws_ordinary_rows_from_all_samples(lab):
    x = np.random.default_rng(0).uniform(1, 2, (40, 8, *sample(1)["x"].shape[1:])).astype("f")
    x[-1, 3, 0] = 1.5
    lab.script.extra_loss = lambda label, inputs: 0.1 * (len(inputs["x"]) == 1 and inputs["x"][0, 0] == 1.5)
    lab.declare(determinism="batch", data=list(x))
    assert lab.run(TUNE).record.verdict == "nondeterministic"
