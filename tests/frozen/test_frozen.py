"""Scripted guards whose pins, records, messages and reports must stay as `expected/` has them.

After a change of behaviour that is meant, run this file with PYTEST_GPT_FREEZE=1 and review the files' diff.
"""

import itertools
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from frozen.recorder import INT8_KNOBS, Story, Unavailable, route_text

from pytest_gpt import Latency, Part, Score, Throughput, Tolerance

from fake import FakeBackend, engine_file, sample

EXPECTED = Path(__file__).parent / "expected"
STORIES = {}
THREE = [sample(1), sample(2), sample(3)]


def frozen(tell):
    STORIES[tell.__name__] = tell
    return tell


@frozen
def modes(story):
    story.script.by_label({"on0": 5, "on2": 2}, loss={"on0": 0.25, "on2": 3})
    story.lab.declare(routes="-tile=[0|1|2]")
    for mode in ("check", "replay", "dry run", "tune", "update"):
        story.step("no pin", mode)
    story.reports()
    story.show()
    for mode in ("check", "replay", "update", "update by replay", "update by search"):
        story.step("a fresh pin", mode)
    story.step("a stale pin", data=THREE)
    story.step("a stale pin", "replay", data=THREE)
    story.step("data may change", settings={"stale_on": ("model",)}, data=THREE)
    story.step("the pinned route is ruled out", routes="-tile=[0|1] -fuse=off")
    story.step("the pinned route is ruled out", "update by replay", routes="-tile=[0|1] -fuse=off")
    story.script.by_label({"on0": 8})
    story.step("a replay would be slower", data=THREE)
    story.script.by_label({"on0": 5}, loss={"on0": 2})
    story.step("a replay would be inaccurate", data=THREE)
    story.script.ms = lambda route: 1 / 0
    story.step("a replay would crash", data=THREE)
    story.step("no route builds", "tune")


@frozen
def speed_and_drift(story):
    story.step("first", "update")
    story.script.ms = lambda route: 12
    story.step("slower", "replay")
    story.reports()
    story.step("slower", "tune")
    story.step("accepted", "update by replay", "slower")
    story.script.ms = lambda route: 15
    story.step("creep", "update by replay", "slower")
    story.diff()
    story.script.ms = lambda route: 15.001
    noise = itertools.cycle([0.5, 2])
    story.script.timed_ms = lambda label, ms: ms * next(noise) if ms == 15.001 else ms
    story.step("noisy", "replay")
    story.step("noisy, may skip", "replay", settings={"skip_undecided": True})
    story.script.ms = lambda route: 15
    story.lab.model(scale=1.02)
    story.step("the weights moved a little")
    story.step("the weights moved a little", "update by replay")
    story.lab.model(scale=1.04)
    story.step("and again", "update by replay")
    story.lab.model(scale=2)
    story.step("the weights moved far")
    story.step("the weights moved far", "update")
    story.step("accepted", "update", "moved")
    story.diff()


@frozen
def platforms_and_damage(story):
    script = story.script
    story.step("first", "update")
    script.driver = "2"
    story.step("a new driver")
    script.timed_ms = lambda label, ms: ms * 3
    story.step("a new driver, slower")
    script.driver, script.device = "", "B"
    story.step("a new device")
    script.device, script.version = "A", "2.0"
    story.step("a new runtime, slower")
    script.timed_ms = lambda label, ms: ms
    story.step("a new runtime", "update by replay")
    story.diff()
    script.label = lambda route: "new"
    script.on_load = lambda label: {"new": None}[label]
    story.step("the pinned engine does not load")
    story.step("the pinned engine does not load", "update by replay")
    script.on_load = lambda label: None
    whole = story.pin_file.read_text()
    story.pin_file.write_text(json.dumps({**json.loads(whole), "route": "-tile=2"}))
    story.step("edited by hand")
    story.pin_file.write_text("{}")
    story.step("emptied")
    story.pin_file.write_text(whole)
    for engine in story.lab.path.glob("trt_pins/**/*.fake"):
        engine.unlink()
    story.step("the engine is gone")
    story.step("accepted", "update by search", "broken-pin inconclusive")

    def no_device(backend):
        raise Unavailable("there is no device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FakeBackend, "_device", no_device)
        story.step("no device")
        story.step("no device, and it is required", settings={"require": ("fake",)})


def worst_error(output, reference):
    return float(abs(output - reference).max())


def doubled(outputs, inputs):
    return outputs["y"] * 2


@frozen
def tolerances(story):
    story.script.loss = lambda route: 0.25
    story.step("first", "update", holdout=sample(-1))
    story.step("tightened", tolerance=Tolerance("l1", 0.5))
    story.step("loosened", tolerance=Tolerance("l1", 2))
    story.step("less data, no holdout", data=[sample(1)], holdout=None)
    story.script.holdout_loss = lambda route: 4
    story.step("the holdout fails", "tune")
    story.script.holdout_loss = lambda route: 0.25
    story.script.extra_loss = lambda label, inputs: 3
    story.step("inaccurate")
    story.reports()
    story.script.extra_loss = lambda label, inputs: float("nan")
    story.step("not a number")
    story.script.extra_loss = lambda label, inputs: 0
    functions = [Tolerance(worst_error, 1), Tolerance("l1", 2, on=doubled)]
    story.step("functions", "update", "weaker", tolerance=functions)
    story.diff()
    story.show()
    story.step("respelled", tolerance=[Tolerance(lambda a, b: np.max(np.abs(b - a)), 1), functions[1]])
    story.step("a laxer function", tolerance=[Tolerance(lambda a, b: worst_error(a, b) / 9, 1), functions[1]])
    story.step("a laxer view", tolerance=[functions[0], Tolerance("l1", 2, on=lambda out, _: out["y"] / 2)])


@frozen
def thin_and_blind(story):
    story.step("anything passes", "tune", tolerance=Tolerance("l1", 1e9))
    story.step("a function that sees nothing", "tune", tolerance=Tolerance(lambda a, b: 0.0, 1))
    story.step("a view that sees nothing", "tune", tolerance=Tolerance("l1", 1, on=lambda out, given: given["x"]))
    offset = [{"x": one["x"] + 5000} for one in THREE]
    story.step("an offset blinds cos", "tune", tolerance=Tolerance("cos", 0.01), data=offset)
    story.step("one sample, repeated", "tune", data=[sample(1)] * 4)
    story.step("zeros", "tune", data=[{"x": np.zeros((16, 1))}])
    story.step("the holdout is the data", "tune", holdout=sample(1))


def accuracy(truth, predicted):
    return np.mean(np.equal(truth, predicted))


def is_high(outputs, sample):
    return outputs["y"][:, 0] >= 50


@frozen
def scores(story):
    def score(metric=accuracy, **limits):
        return Score(metric, on=is_high, truth="label", **limits)

    data = [{"x": rows[:, None], "label": rows >= 50} for rows in np.split(np.arange(100.0), 2)]
    story.script.by_label({"on0": 2, "on2": 5}, loss={"on0": 4, "on2": 2})
    story.step("a blind metric", "tune", data=data, tolerance=score(lambda a, b: 1.0, max_drop=0.03))
    story.step("a search", "update", data=data, tolerance=score(max_drop=0.03), routes="-tile=[0|1|2]")
    story.reports()
    story.step("tightened", tolerance=score(max_drop=0.01))
    story.step("loosened", tolerance=score(max_drop=0.1))
    story.step("removed", tolerance=Tolerance("l1", 3), data=[{"x": one["x"]} for one in data])
    story.step("a laxer metric", tolerance=score(lambda a, b: accuracy(a, b) ** 0.5, max_drop=0.03))
    story.step("a limit in its place", "update by replay", "weaker", tolerance=score(limit=0.9))
    story.diff()
    story.script.loss = lambda route: 20
    story.step("dropped", "replay")


def one_row(inputs):
    return len(inputs["x"]) == 1


@frozen
def latencies(story):
    def limits(whole=30, small=12, when=lambda inputs: len(inputs["x"]) <= 2):
        return [Latency(budget_ms=whole, percentile=95), Latency(0.1, small, when=when, name="small")]

    story.script.sample_ms = lambda inputs: len(inputs["x"])
    story.script.by_label({"on0": 9, "on1": 11})
    data = [{"x": sample(1)["x"][:rows]} for rows in (1, 2, 16)]
    story.step("a search", "update", data=data, latency=limits(), routes="-tile=[0|1]")
    story.reports()
    story.step("tightened", latency=limits(small=11.5))
    story.step("no route is within it", "tune", latency=limits(small=5))
    story.step("loosened", latency=limits(40, 20))
    story.step("fewer calls", latency=limits(when=one_row))
    story.step("removed", latency=None)
    story.script.timed_ms = lambda label, ms: ms + 9
    story.step("over budget")
    story.script.timed_ms = lambda label, ms: ms
    story.step("accepted", "update by replay", "weaker", latency=[Latency(1.0), Latency(0.1, when=one_row)])
    story.diff()
    story.script.ms = lambda route: 12
    story.step("slower for one row", "replay")


@frozen
def throughput(story):
    busy_ms = {"on0": 2, "on1": 4, "new": 8}

    def work(label, inputs):
        if threading.current_thread() is not threading.main_thread():
            story.machine.spend(busy_ms[label])
        return 0

    story.script.extra_loss = work
    story.script.by_label({"on0": 20})
    story.step("a search", "update", throughput=Throughput(2, 300), routes="-tile=[0|1]")
    story.reports()
    story.step("tightened", throughput=Throughput(2, 400))
    story.step("no route reaches it", "tune", throughput=Throughput(2, 900))
    story.step("loosened", throughput=Throughput(1, 100, 0.5))
    story.step("removed", throughput=None)
    story.step("accepted", "update by replay", "weaker", throughput=Throughput(2))
    story.diff()
    story.script.label, story.script.ms = lambda route: "new", lambda route: 20
    story.step("slower", "replay")
    story.step("under the floor", "replay", throughput=Throughput(2, 300))


@frozen
def resources(story):
    costs = {"on0": (50, 1), "on2": (5, 90), "on1": (5, 1)}

    def load(label):
        ms, mb = costs[label]
        story.machine.spend(ms)
        story.machine.memory_bytes += mb * 10**6

    story.script.on_load = load
    story.script.by_label({"on0": 2, "on2": 5})
    story.step("a search", "update", routes="-tile=[0|1|2]", max_engine_mb=1, max_memory_mb=10, max_load_ms=20)
    story.reports()
    story.show()
    story.step("tightened", max_memory_mb=5)
    story.step("tightened too far", max_load_ms=2)
    story.step("no route is small enough", "tune", max_engine_mb=1e-6)
    story.step("loosened", max_engine_mb=2, max_memory_mb=20, max_load_ms=30)
    story.step("removed", max_engine_mb=None, max_memory_mb=None, max_load_ms=None)
    costs["on1"] = (40, 30)
    story.step("over budget")
    story.step("accepted", "update by replay", "weaker", max_memory_mb=None, max_load_ms=60)
    story.diff()


@frozen
def determinism(story):
    def vary(*labels):
        calls = itertools.count()
        story.script.extra_loss = lambda label, _: 0.001 * (label in labels and next(calls) % 5 == 0)

    story.script.by_label({"on0": 2, "on2": 5})
    story.lab.declare(routes="-tile=[0|1|2]")
    vary("on0")
    story.step("not asked for", "tune")
    story.step("a search", "update", determinism="repeat")
    story.step("removed", determinism=None)
    story.step("tightened", "update by replay", determinism="batch")
    story.step("loosened", determinism="repeat")
    vary("on0", "on1", "on2")
    story.step("it varies")
    story.step("every route varies", "tune")
    story.script.extra_loss = lambda label, inputs: 0.1 * (len(inputs["x"]) > 1)
    story.step("rows leak")
    story.step("accepted", "update by replay", "weaker", determinism=None)
    story.diff()


@frozen
def own_engine(story):
    path = story.lab.path / "own.fake"
    story.lab.declare(engine="own.fake")
    story.step("no file")
    engine_file(path, ms=5)
    for mode in ("check", "dry run", "update", "check"):
        story.step("its own", mode)
    engine_file(path, ms=20)
    story.step("slower")
    engine_file(path, ms=5, loss=2)
    story.step("inaccurate")
    engine_file(path, ms=4, scale=1.001)
    story.lab.model(scale=1.001)
    story.step("a new model")
    story.step("a new model", "update")
    story.diff()


PROMPTS = [{"start": sample(number)["x"][: number + 1], "steps": 4, "name": f"n{number}"} for number in (1, 2, 3)]


def iterate(engine, sample):
    x = engine(x=sample["start"])["y"][-1:]
    for _ in range(sample["steps"] - 1):
        x = engine(x=x)["y"]
    return {"last": x, "text": sample["name"].upper()}


def pipeline(engines, sample):
    x = engines["encoder"](x=sample["start"])["y"][-1:]
    for _ in range(sample["steps"] - 1):
        x = engines["decoder"](x=x)["y"]
    return {"last": x}


@frozen
def loops(story):
    story.lab.model(scale=1.5)
    story.script.by_label({"on0": 2, "on2": 5}, loss={"on0": 0.2, "on2": 0.05})
    latency = [Latency(), Latency(budget_ms=8, when=one_row)]
    story.step("a search", "update", run=iterate, data=PROMPTS, routes="-tile=[0|1|2]", latency=latency)
    story.step("respelled", run=lambda engine, one: iterate(engine, dict(one)))
    for mode in ("check", "update"):
        story.step("edited", mode, run=lambda engine, one: iterate(engine, {**one, "steps": 2}))
    story.step("it calls no engine", "tune", run=lambda engine, one: {"last": one["start"]})
    story.step("it raises", "tune", run=lambda engine, one: one["absent"])
    story.step("it takes too long", "tune", run=lambda engine, one: story.machine.spend(2e6) or iterate(engine, one))
    story.script.extra_loss = lambda label, inputs: 9 * (inputs["x"].max() > 150)
    story.step("a late fault")


@frozen
def parts(story):
    lab = story.lab
    for name in ("encoder", "decoder"):
        lab.model(name=name)
    story.script.label = lambda route: story.script.building + route["-tile"]
    story.script.by_label({"encoder0": 1, "decoder0": 5}, loss={"encoder0": 0.8, "decoder0": 0.1})
    lab.declare(model=None, parts={"encoder": "encoder.onnx", "decoder": "decoder.onnx"}, run=pipeline, data=PROMPTS)
    latency = [Latency(0.5), Latency(0.2, part="encoder")]
    story.step("a search", "update", routes="-tile=[0|1]", search="full", latency=latency)
    story.show()
    lab.model(name="decoder", scale=1.001)
    story.step("a new decoder")
    story.script.by_label({"encoder1": 15, "decoder0": 5})
    story.step("a slower encoder", "replay")
    own = Part("encoder.onnx", engine=engine_file(lab.path / "own.fake", ms=1))
    story.step("its own encoder", "update", parts={"encoder": own, "decoder": "decoder.onnx"})
    story.diff()


@frozen
def searches(story):
    script = story.script

    def slow_build(route):
        story.machine.spend(10_000)
        return 10 - 2 * (route["-tile"] == "0") - (route["-fuse"] == "off")

    script.ms = slow_build
    story.lab.declare(routes="-tile=[0|1|2] -fuse=[on|off]")
    story.step("too many routes", "tune", settings={"max_routes": 2}, search="full")
    story.step("cut", "update", settings={"budget": 15}, search="full")
    story.step("a cut pin")
    story.step("resumed", "update by search")

    def in_int8(route):
        return [name for name in "abc" if route.get(f"-precision:@{name}", route["-precision"]) == "int8"]

    script.knobs, script.recipes, script.label = INT8_KNOBS, [{"-precision": "int8"}], route_text
    script.ms = lambda route: 8 - 2 * len(in_int8(route))
    script.loss = lambda route: sum({"a": 0.125, "b": 3, "c": 0.25}[name] for name in in_int8(route))
    story.lab.model(layers=tuple("abc"))
    story.step("auto", "update", routes="auto", search=None, holdout=sample(-1))


@frozen
def bad_declarations(story):
    for keywords in (
        {"tolerence": 1},
        {"model": "absent.onnx"},
        {"data": None},
        {"data": [{"z": np.ones((2, 1))}]},
        {"tolerance": None},
        {"tolerance": 0.01},
        {"tolerance": {"z": Tolerance("l1", 1)}},
        {"tolerance": Score(accuracy, on="y", truth="absent", max_drop=0.1)},
        {"latency": 5},
        {"latency": Latency(part="decoder")},
        {"latency": [Latency(name="a"), Latency(name="a")]},
        {"latency": Latency(when=one_row)},
        {"throughput": 4},
        {"determinism": "bitwise"},
        {"max_engine_mb": -1},
        {"max_memory_mb": "1"},
        {"max_load_ms": 0},
        {"routes": "-tyle=1"},
        {"routes": "-tile=[0|"},
        {"routes": "-tile=0", "engine": "own.fake"},
        {"search": "best"},
        {"backend": "faker"},
        {"run": 3},
        {"parts": {"a": "model.onnx"}},
    ):
        story.step(" and ".join(keywords), "update", **keywords)


@frozen
def python_and_command(story):
    np.savez("data.npz", **sample(1))
    command = "tune", "model.onnx", "--data=data.npz", "--backend=fake", "--tolerance=l1:1"
    story.script.by_label({"on0": 5})
    story.tune("passes", routes="-tile=[0|1]")
    story.tune("over budget", latency=Latency(budget_ms=1), max_engine_mb=1)
    story.tune("too large", max_engine_mb=1e-6)
    story.tune("no data", data="absent.npz")
    story.command(*command, "--routes=-tile=[0|1]", "--output=export")
    story.command(*command, "--routes=-tile=0", "--engine=own.fake", "--output=unused")
    story.script.loss = lambda route: 2
    story.tune("inaccurate")
    story.command(*command, "--routes=-tile=[0|1]", "--output=unused")
    story.script.on_load = lambda label: {}[label]
    story.tune("crashed")
    story.command(*command, "--routes=-tile=0", "--output=unused")


@pytest.fixture
def story(lab, monkeypatch):
    return Story(lab, monkeypatch)


def assert_as_stored(name, text):
    path = EXPECTED / f"{name}.txt"
    if os.environ.get("PYTEST_GPT_FREEZE") == "1":
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), "If this is meant, run with PYTEST_GPT_FREEZE=1."


@pytest.mark.parametrize("name", STORIES)
def test_a_story_goes_as_it_did(story, name):
    STORIES[name](story)
    assert_as_stored(name, story.text)


def test_pytest_spells_the_advice_as_it_did(story, project, monkeypatch):
    def run(*flags, limit=1, body="pass"):
        marker = f"model='model.onnx', data='data.npz', backend='fake', tolerance=Tolerance('l1', {limit})"
        Path("test_it.py").write_text(
            f"import pytest\nfrom pytest_gpt import Tolerance\n@pytest.mark.trt_tune({marker})\ndef test_it(): {body}"
        )
        result = project.pytester.runpytest_inprocess("--trt-json=run.json", "-p", "no:benchmark", *flags)
        (guard,) = json.loads(Path("run.json").read_text())["guards"]
        said = "\n".join([guard["outcome"], guard["message"], *guard["next_steps"]])
        story.write(f"{' '.join(['pytest', *flags])} -> {guard['verdict']}, exit {int(result.ret)}", said)

    monkeypatch.chdir(story.lab.path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # The test's file changes within a second.
    np.savez("data.npz", **sample(1))
    run()
    run("--trt-update", body="assert False")
    run("--trt-update")
    story.script.ms = lambda route: 20
    run("--trt-replay")
    run("--trt-update", "--trt-replay", "--trt-accept-only=weaker", limit=2)
    story.script.loss = lambda route: 2
    run("--trt-tune")
    assert_as_stored("pytest", story.text)
