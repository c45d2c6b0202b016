"""`run=` and `parts=` on the scripted backend."""

import sys
import threading
import time

import numpy as np
import pytest

from pytest_gpt import Latency, Part, Score
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import REPLAY, TUNE, UPDATE, UPDATE_BY_REPLAY
from pytest_gpt.limits.accuracy import broken_outputs
from pytest_gpt.workloads.loop import recording, run_thread

from fake import engine_file, sample

DATA = [{"start": sample(number)["x"][: number + 1], "steps": 10, "name": f"n{number}"} for number in range(1, 5)]


def iterate(engine, sample):
    """One call on all rows, then one on the last row for each step."""
    x = engine(x=sample["start"])["y"][-1:]
    for _ in range(sample["steps"] - 1):
        x = engine(x=x)["y"]
    return {"last": x, "text": sample["name"].upper()}


def pipeline(engines, sample):
    x = engines["encoder"](x=sample["start"])["y"][-1:]
    for _ in range(sample["steps"] - 1):
        x = engines["decoder"]({"x": x})["y"]
    return {"last": x}


@pytest.fixture
def loop(lab):
    lab.declare(run=iterate, data=DATA)
    return lab


@pytest.fixture
def parts(lab):
    for name in ("encoder", "decoder"):
        lab.model(name=name, layers=("a", "b"))
    lab.script.label = lambda route: lab.script.building + route["-tile"]
    lab.declare(model=None, parts={"encoder": "encoder.onnx", "decoder": "decoder.onnx"}, run=pipeline, data=DATA)
    return lab


def test_errors_that_build_up_count(loop):
    loop.script.by_label(ms={"on0": 2, "on2": 5}, loss={"on0": 0.2, "on2": 0.05})
    record = loop.pinned(routes="-tile=[0|1|2]")
    assert (record.route, record.loss, record.latency_ms) == ("-tile=2", pytest.approx(0.5), pytest.approx(50))
    loop.run().passes()
    loop.run(REPLAY).passes("byte for byte")


def test_a_fault_that_shows_only_after_many_steps_is_red(loop):
    loop.model(scale=2)
    loop.pinned()
    loop.script.extra_loss = lambda label, inputs: 9 * (inputs["x"].max() > 30_000)
    loop.run().fails("inaccurate", "sample 3")


def test_an_engine_cannot_win_by_stopping_early(loop):
    def until_large(engine, sample):
        x = sample["start"]
        while x.max() < 1000:
            x = engine(x=x)["y"]
        return {"first": np.sign(x) * sample["start"]}

    loop.model(scale=1.1)
    loop.script.by_label(ms={"on0": 20}, loss={"on0": 500})
    assert loop.pinned(run=until_large, routes="-tile=[0|1]").route == "-tile=1"


def test_a_plain_check_runs_the_source_model_on_two_samples_only(loop):
    runs = []
    loop.pinned(run=lambda engine, sample: runs.append(sample["name"]) or iterate(engine, sample))
    runs.clear()
    loop.run().passes()
    checked = runs[:-2]  # The timed run follows, and its replay.
    assert sorted(checked) == ["n1", "n1", "n2", "n3", "n4", "n4"]


def test_a_loop_is_known_by_what_it_returns(loop):
    loop.model(scale=1.5)
    loop.pinned()
    loop.declare(run=lambda engine, sample: iterate(engine, dict(sample)))
    loop.run().passes()
    loop.declare(run=lambda engine, sample: iterate(engine, {**sample, "steps": 2}))
    loop.run().fails("stale", "lambda() gives other outputs")
    loop.run(UPDATE).fails("moved")


def test_samples_keep_their_types(loop):
    given, seen = {"n": 2, "x": 0.5, "on": True, "none": None, "words": [["a"], ["b", "ü\0"]], "ids": [1, 2]}, []
    given |= {"rows": [np.ones((1, 2), "f"), np.zeros(3, "i")], "by_id": {1: (2.0, np.float32(3))}}
    loop.pinned(run=lambda engine, one: seen.append(one) or iterate(engine, one), data={**DATA[0], **given})
    assert repr({name: seen[-1][name] for name in given}) == repr(given)


def test_parts_share_one_search_and_one_pin_and_build_each_route_once(parts):
    parts.script.by_label(ms={"encoder0": 1, "decoder0": 5}, loss={"encoder0": 0.5, "decoder0": 0.1})
    record = parts.pinned(routes="-tile=[0|1]", search="full")
    assert (record.route, record.speedup) == ("decoder:-tile=0 encoder:-tile=1", pytest.approx(100 / 55))
    assert sorted(parts.script.built) == ["decoder0", "decoder1", "encoder0", "encoder1"]
    parts.declare(parts={"decoder": "decoder.onnx", "encoder": Part("encoder.onnx")})
    parts.run().passes()
    parts.model(name="decoder", scale=1.001, layers=("a", "b"))
    parts.run().fails("stale", 'model part "decoder"')
    parts.run(UPDATE_BY_REPLAY).passes("1 pin written")


def test_auto_spends_the_tolerance_where_it_buys_the_most_time(parts):
    """Each part alone takes 0.7 of the tolerance, and the decoder is called nine times."""

    def low(route):
        return sum(route.get(f"-precision:@{name}", route["-precision"]) == "int8" for name in "ab") / 2

    parts.script.recipes = [{"-precision": "int8"}]
    parts.script.ms = lambda route: 10 - 5 * low(route)
    parts.script.loss = lambda route: low(route) * (0.7 if parts.script.building == "encoder" else 0.7 / 9)
    assert parts.pinned(routes="auto").route == "decoder:-precision=int8"


def test_a_slower_decoder_is_red_and_a_slower_encoder_only_if_it_has_a_limit(parts):
    parts.pinned(latency=Latency(0.2))
    parts.script.by_label(ms={"decoder1": 20})
    parts.run(REPLAY).fails("slower", "a whole run")
    parts.script.by_label(ms={"encoder1": 20})
    parts.run(REPLAY).passes()
    parts.declare(latency=[Latency(0.2), Latency(0.2, part="encoder")])
    parts.run(REPLAY).fails("slower", "encoder: the time over the pinned engine's is 2.00")


def test_a_part_that_the_user_built_stands_beside_a_searched_one(parts):
    own = engine_file(parts.path / "own.fake", ms=1)
    parts.script.by_label(ms={"decoder0": 5})
    declared = {"encoder": Part("encoder.onnx", engine=own), "decoder": "decoder.onnx"}
    assert parts.pinned(parts=declared, routes="-tile=[0|1]").route == "decoder:-tile=0"
    assert parts.run().passes().from_pin
    engine_file(own, ms=1, loss=0.1)
    assert parts.run().passes().ratio == 1
    engine_file(own, ms=1, loss=2)
    parts.run().fails("inaccurate", "given as own.fake")


def test_a_crashing_engine_costs_only_its_route_whatever_run_catches(parts):
    def forgiving(engines, sample):
        try:
            return pipeline(engines, sample)
        except Exception:
            return {"last": sample["start"][-1:]}

    parts.script.extra_loss = lambda label, inputs: 1 / (label != "decoder0") - 1
    parts.model(name="decoder", scale=1.5)
    record = parts.pinned(run=forgiving, routes="-tile=[0|1]", search="fast")
    assert sorted(trial.status for trial in record.trials) == ["crashed", "ok", "ok"]


def test_a_candidate_that_makes_the_loop_run_on_costs_only_its_route(loop):
    def until_small(engine, sample):
        x = sample["start"]
        while x.max() > 1:
            x = engine(x=x)["y"]
        return {"x": x * 100}

    loop.model(scale=0.5)
    loop.script.by_label(ms={"on0": 1}, loss={"on0": 5})
    record = loop.pinned(run=until_small, routes="-tile=[0|1]")
    assert "until_small() does not end: it has made more than 44 calls" in record.trials[1].message
    assert "sample 0" in record.trials[1].message


def forever(engine, sample):
    while True:
        engine(x=sample["start"])


def spinning(engine, sample):
    while True:
        time.sleep(0.001)


def only_for_the_third(result):
    return lambda engine, sample: result(engine) if sample["name"] == "n3" else iterate(engine, sample)


@pytest.mark.parametrize(
    ("run", "verdict", "phrase"),
    [
        (
            only_for_the_third(lambda engine: 1 / 0),
            "invalid",
            "at sample 2 (a list): lambda() raised ZeroDivisionError",
        ),
        (only_for_the_third(lambda engine: {"last": 1}), "invalid", "at sample 2 (a list): lambda() called no engine"),
        (only_for_the_third(lambda engine: None), "invalid", "at sample 2 (a list): lambda() returned nothing"),
        (only_for_the_third(lambda engine: engine(x=[[1.0]])), "invalid", "returned y, and for another sample last"),
        (only_for_the_third(lambda engine: engine(z=1)), "invalid", 'the model has no input or output "z"'),
        (lambda engine, sample: engine(x=sample["start"])["y"], "invalid", "returned a ndarray"),
        (lambda engine, sample: {"y": engine(x=sample["start"])["y"] * np.nan}, "invalid", 'returned NaN in "y"'),
        (lambda engine, s: engine(x=s["start"]) and {"x": s["start"]}, "invalid", "whatever its engines give"),
        (lambda engine, s: engine(x=s["start"] * np.random.rand()), "nondeterministic", "something else each time"),
        (forever, "invalid", "at sample 0 (a list): forever() does not end: it has made more than 50 calls"),
        (spinning, "timeout", "at sample 0 (a list): spinning() does not end within 0.2 s"),
        (lambda engine, sample: sys.exit(), "invalid", "at sample 0 (a list): lambda() called exit()"),
        ("iterate", "invalid", "is not a function"),
    ],
)
def test_a_bad_run_is_named_with_its_sample_and_pins_nothing(loop, monkeypatch, run, verdict, phrase):
    monkeypatch.setattr(run_thread, "MOST_CALLS", 50)
    threads = threading.active_count()
    loop.declare(run=run)
    loop.run(UPDATE, timeout=0.2 if run is spinning else 60).fails(verdict, phrase)
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"run": lambda e, s: e["encoder"](x=s["start"])}, 'never calls the part "decoder", from sample 0'),
        ({"run": lambda e, s: e["encodr"]}, "there is no part 'encodr'. Did you mean encoder?"),
        ({"run": iterate}, "run gets a dict of engines: decoder, encoder"),
        ({"run": None}, "parts= needs run="),
        ({"model": "model.onnx"}, "model= and parts= cannot be combined"),
        ({"groups": {"g": "*"}}, "Write Part(model, groups=...)"),
        ({"parts": {"../up": "encoder.onnx"}}, "cannot name a part"),
        ({"parts": {"encoder": "gone.onnx"}}, 'part "encoder": model: gone.onnx'),
        ({"latency": Latency(part="decodr")}, "Did you mean decoder?"),
        ({"latency": Latency(when=lambda inputs: len(inputs["x"]) > 99)}, '"when lambda" selects no call'),
        ({"determinism": "batch"}, 'Use "repeat" here'),
    ],
)
def test_a_bad_declaration_of_parts_pins_nothing(parts, change, phrase):
    parts.declare(**change)
    parts.run(UPDATE).fails("invalid", phrase)


def test_a_part_whose_outputs_are_dropped_is_refused(parts):
    parts.declare(run=lambda e, s: e["decoder"](x=s["start"]) and e["encoder"](x=s["start"]))
    parts.run(TUNE).fails("invalid", 'nonsense from the part "decoder" would pass')


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nonsense_stays_finite_however_often_it_is_fed_back(dtype):
    outputs, rng = {"cache": np.ones(64, dtype)}, np.random.default_rng(0)
    for _ in range(600):
        outputs = broken_outputs.like(outputs, rng)
    assert np.isfinite(outputs["cache"]).all()


def test_a_part_that_feeds_only_what_no_rule_reads_must_resemble_its_reference(parts):
    def run(engines, sample):
        return {name: engines[name](x=sample["start"])["y"] for name in engines}

    parts.declare(run=run, tolerance=Score(error, on="encoder", max_drop=0.1, lower_is_better=True))
    parts.run(TUNE).passes("no rule reads decoder")
    parts.script.by_label(loss={"decoder1": 500})
    parts.run(TUNE).fails("inaccurate", 'output "decoder" is read by no rule')


def error(truth, predicted):
    return np.mean([np.abs(a - b).mean() for a, b in zip(truth, predicted, strict=True)])


def with_losses(scale=1):
    return lambda engine, sample: {"loss": scale * np.abs(engine(x=sample["start"])["y"] - sample["start"] - 1)[:, 0]}


def mean_loss(scale=1, lower_is_better=True):
    return Score(lambda _, rows: scale * np.mean(rows), on="loss", max_drop=0.1, lower_is_better=lower_is_better)


def test_a_score_of_losses_cannot_be_turned_round_or_scaled_down_unseen(loop):
    loop.model(scale=1.1)
    loop.declare(run=with_losses(), tolerance=mean_loss(lower_is_better=False))
    loop.run(UPDATE).fails("invalid", "add lower_is_better=True")
    loop.pinned(tolerance=mean_loss())
    loop.declare(tolerance=mean_loss(0.01))
    loop.run().fails("weaker", "drops less")
    loop.declare(run=with_losses(0.01), tolerance=mean_loss())
    loop.run(UPDATE).fails("moved", "lambda() moved, not the route")


def test_rows_may_differ_in_length(loop):
    def run(engine, sample):
        y = engine(x=sample["start"])["y"][:, 0]
        return {"rows": [y.tolist(), y[:1]], "spans": [{"end": int(y[0])}], "none": None}

    seen = []
    spans = Score(lambda t, p: seen.append(p) or np.mean(np.equal(t, p)), on="spans", limit=1)
    loop.pinned(run=run, tolerance=[Score(error, on="rows", limit=0.5, lower_is_better=True), spans])
    assert [{"end": 16}, {"end": 32}, {"end": 48}, {"end": 64}] in seen
    loop.script.loss = lambda route: 0.75
    loop.run(REPLAY).fails("inaccurate", "the score error is 0.75")


def test_an_edit_that_the_witnesses_miss_is_stale_and_no_fault_of_the_engine(loop):
    loop.model(scale=1.5)
    loop.pinned()
    loop.declare(run=lambda engine, s: iterate(engine, {**s, "steps": 2} if s["name"] == "n2" else s))
    loop.run().fails("stale", "lambda() gives other outputs")
    loop.run(UPDATE, accept=(Verdict.MOVED,)).passes("1 pin written")


def test_a_when_is_known_by_its_calls_whatever_else_changes(loop):
    loop.pinned(latency=Latency(when=lambda inputs: len(inputs["x"]) < 3, name="few"))
    loop.declare(run=lambda engine, sample: engine(x=sample["start"]) and iterate(engine, sample))
    loop.run(UPDATE, accept=(Verdict.SLOWER,)).passes()
    loop.model(scale=1.0001)
    loop.declare(latency=Latency(when=lambda inputs: len(inputs["x"]) < 2, name="few"))
    loop.run(UPDATE).fails("weaker", "no longer selects all the calls")


def test_a_reported_route_can_be_given_back(parts):
    assert parts.pinned(routes="-fuse=off decoder:-tile=[ 0 | 2 ] encoder:-tile=2").route == (
        "decoder:-fuse=off decoder:-tile=1 encoder:-fuse=off encoder:-tile=2"
    )


def test_the_budget_of_a_whole_run_has_the_loop_s_own_time(loop):
    loop.declare(run=lambda e, s: time.sleep(0.004) or iterate(e, s), latency=Latency(budget_ms=1), data=DATA[:1])
    loop.run(TUNE).fails("over-budget", "sample 0")


def test_a_recording_stays_bounded_and_has_the_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "KEPT_BYTES", 40_000)
    own, one = recording.Recording(tmp_path), recording.Sample("data/0", "sample 0", {})
    for length in range(2, 1000):
        own.add(one, length, {"cache": np.zeros(length)}, frozenset())
    (kind,) = own.kinds
    assert (kind.count, [call.shapes["cache"] for call in kind.ends]) == (998, [(2,), (999,)])
    assert sum(call.bytes for call in own.kept()) <= 40_000
    assert len(list(tmp_path.glob("*/*"))) == len(list(own.kept())) > 4


def with_a_cache(remember, cached=lambda sample: True):
    """`remember(cache, key, compute)` is how it keeps the first call's output."""
    cache = {}

    def serve(engine, sample):
        def first():
            return engine(x=sample["start"])["y"]

        x = (remember(cache, sample["name"], first) if cached(sample) else first())[-1:]
        return {"last": engine(x=x)["y"]}

    return serve


def skip_the_call(cache, key, compute):
    if key not in cache:
        cache[key] = compute().copy()
    return cache[key]


def keep_the_first_answer(cache, key, compute):
    return cache.setdefault(key, compute())


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_a_cache(skip_the_call),
        lambda: with_a_cache(skip_the_call, lambda sample: sample["name"] == "n2"),
        lambda: with_a_cache(keep_the_first_answer),
    ],
)
def test_a_run_that_remembers_outputs_is_refused_and_stays_so_once_its_cache_is_full(loop, make):
    loop.declare(run=make())
    for _ in range(3):
        loop.run(UPDATE).fails("invalid", "serve() remembers an earlier run")


def test_a_run_that_keeps_an_engine_is_refused(loop):
    kept = {}
    loop.declare(run=lambda engine, sample: iterate(kept.setdefault("engine", engine), sample))
    loop.run(UPDATE).fails("invalid", "lambda() calls an engine that it kept from an earlier run")


def test_a_run_may_log_outputs_and_keep_a_cache_for_each_engine(loop):
    log, caches = [], {}

    def run(engine, sample):
        log.append(engine(x=sample["start"]))
        return caches.setdefault(engine, with_a_cache(skip_the_call))(engine, sample)

    loop.pinned(run=run)
    loop.run().passes()


def test_an_engine_may_lead_the_loop_to_other_calls_at_no_cost_to_a_plain_check(loop):
    runs = []

    def until_large(engine, sample):
        x = first = engine(x=sample["start"])["y"]
        if np.allclose(first, sample["start"] * 1.01):  # Only the source model has no loss.
            runs.append(sample["name"])
        while x.max() < 1000:
            x = engine(x=x)["y"]
        return {"first": first}

    loop.model(scale=1.01)
    loop.script.loss = lambda route: 0.5
    loop.pinned(run=until_large)
    runs.clear()
    loop.run().passes()
    assert set(runs) == {"n1", "n4"}


def in_chunks(rows, only=None):
    def chunked(engine, sample):
        x = np.repeat(sample["start"], 16, axis=0)
        step = rows if only in (None, sample["name"]) else len(x)
        return {"y": np.concatenate([engine(x=x[at : at + step])["y"] for at in range(0, len(x), step)])}

    return chunked


@pytest.mark.parametrize(("rows", "only"), [(1, None), (16, None), (1, "n2"), (16, "n2")])
def test_other_calls_with_the_same_results_are_stale_and_an_update_mends_that(loop, rows, only):
    loop.script.ms, loop.script.sample_ms = (lambda route: 0.001), (lambda inputs: len(inputs["x"]))
    loop.pinned(run=in_chunks(999), latency=Latency(0.5))
    loop.declare(run=in_chunks(rows, only))
    loop.run().fails("stale", "chunked() makes other calls")
    loop.run(UPDATE).passes("1 pin written")
    loop.run().passes()


def test_an_edit_to_the_loop_is_stale_beside_a_new_engine_too(loop):
    own = engine_file(loop.path / "own.fake")
    loop.pinned(run=in_chunks(999), engine=own)
    engine_file(own, ms=9)
    loop.declare(run=in_chunks(16, "n2"))
    loop.run().fails("stale", "makes other calls: 3 for sample 1 (a list), not 1")


def with_history(kept_rows):
    def generate(engine, sample):
        x = np.repeat(sample["start"], 10, axis=0)
        for _ in range(8):
            x = np.concatenate([x, engine(x=x[-kept_rows:])["y"][-1:]])
        return {"last": x[-1]}

    return generate


@pytest.mark.parametrize("retrained", [False, True])
def test_a_run_that_loses_its_cache_is_slower_though_the_engine_is_the_same(loop, retrained):
    loop.script.ms, loop.script.sample_ms = (lambda route: 0.1), (lambda inputs: len(inputs["x"]))
    fast = loop.pinned(run=with_history(1)).latency_ms
    loop.declare(run=with_history(999))
    loop.model(scale=1.00001 if retrained else 1)
    loop.run().fails("stale", "slower: the run makes other calls")
    loop.run(REPLAY).fails("slower", "lost a cache")
    loop.run(UPDATE).fails("slower")
    assert loop.run(UPDATE, accept=(Verdict.SLOWER,)).passes("1 pin written").latency_ms > 25 * fast
    loop.declare(run=with_history(1))
    loop.run(UPDATE).passes("1 pin written")


def test_many_more_calls_are_slower(loop):
    loop.pinned(run=in_chunks(999))
    loop.declare(run=in_chunks(2))
    loop.run(UPDATE).fails("slower", "the run makes other calls")
