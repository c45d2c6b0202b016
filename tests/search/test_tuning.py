import dataclasses
import json
import textwrap

import numpy as np
import onnxruntime
import pytest

from pytest_gpt.guard.modes import TUNE
from pytest_gpt.measure.builders import LocalBuilders, Prebuilt
from pytest_gpt.worker import process
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.server import Server

from fake import FakeBackend
from support import ONE_THREAD, batch, mlp, parsed

GROUPS = '{"a": "/first/*", "b": ["/second/Gemm"]}'
BY_GROUP = repr(f"{ONE_THREAD} -precision:a=[fp32|int8] -precision:b=[fp32|int8]")


def variants(project, search="fast", declare=None, **models):
    for name, model in models.items():
        project.model(model, f"{name}.onnx")
    project.declare(
        model=repr({name: f"{name}.onnx" for name in models}),
        routes=repr(f"{ONE_THREAD} -model=[{'|'.join(models)}]"),
        search=repr(search),
        **(declare or {}),
    )


def test_the_fastest_accurate_route_wins(project):
    variants(project, slow=mlp(delay=16), medium=mlp(delay=2), wrong=mlp(seed=1))
    run = project.run("--trt-update", "-v").passes("route 3 of 3", "best so far", "s left", "trials, all with")
    assert run.statuses() == {"-model=slow": "ok", "-model=medium": "ok", "-model=wrong": "inaccurate"}
    assert run.guard["route"].endswith("-model=medium")
    assert run.guard["speedup"] > 2
    replay = project.run("--trt-replay").passes()
    assert replay.guard["speedup"] > 2
    assert list(replay.statuses()) == ["-model=slow", "-model=medium"]


def test_full_keeps_every_engine_and_each_is_plain_onnx(project):
    project.declare(groups=GROUPS, routes=BY_GROUP, search='"full"')
    run = project.run("--trt-tune", "--trt-keep-engines=kept").passes()
    order = [f"-precision:a={a} -precision:b={b}" for a in ("fp32", "int8") for b in ("fp32", "int8")]
    assert list(run.statuses()) == order
    (index,) = project.path.glob("kept/*/routes.json")
    names = json.loads(index.read_text())["routes"].values()
    outputs = [onnxruntime.InferenceSession(index.parent / name).run(None, {"x": batch(0)})[0] for name in names]
    assert len({output.tobytes() for output in outputs}) == 4


def test_a_dry_run_lists_routes_and_builds_nothing(project):
    project.declare("assert False", groups=GROUPS, routes=BY_GROUP)
    run = project.run("--trt-dry-run", "--trt-keep-engines=kept").skips("dry-run", "3 routes listed", "phase 1")
    assert [route.split(" ", 1)[1] for route in run.guard["planned"]] == [
        "-precision:a=fp32 -precision:b=fp32",
        "-precision:a=fp32 -precision:b=int8",
        "-precision:a=int8 -precision:b=fp32",
    ]
    assert not (project.path / "kept").exists()


def test_with_no_accurate_route_the_nearest_miss_is_shown_and_nothing_pinned(project):
    variants(
        project,
        declare={"data": '{"x": support.batch(0), "y": np.full((8, 32), 9.0)}', "tolerance": 'Tolerance("l1", 1)'},
        far=mlp(scale=99),
        near=mlp(),
    )
    project.run("--trt-update").fails("inaccurate", "no route passes, of 2 routes", "-model=near", "2 inaccurate")
    assert project.stored() == {}


def test_the_budget_cuts_a_sweep_and_the_next_one_goes_on(project):
    project.declare(groups=GROUPS, routes=BY_GROUP, search='"full"')
    project.run("--trt-tune", "--trt-budget=0.001").passes("cut the search after 1 of 4 routes")
    run = project.run("--trt-tune").passes("1 route came from its journal")
    assert len(run.guard["trials"]) == 4
    assert not list(project.path.glob(".pytest_cache/**/journal.jsonl"))


def test_an_overflow_is_inaccurate_and_fp16_on_a_cpu_carries_its_caveat(project):
    project.sample(0, x=np.full((1, 2), 300, "f"))
    square = parsed("g (float[1, 2] x) => (float[1, 2] y) { y = Mul (x, x) }")
    narrow = parsed("g (float[1, 2] x) => (float16[1, 2] y) { s = Mul (x, x)  y = Cast <to = 10> (s) }")
    variants(project, declare={"data": '"data/0.npz"'}, square=square, narrow=narrow)
    trial = project.run("--trt-tune").passes().guard["trials"][1]
    assert trial["status"] == "inaccurate"
    assert 'output "y" has an infinity where the reference has 90000 at sample 0' in trial["message"]
    assert "may run fp16 nodes in fp32" in trial["message"]


def test_a_precision_that_changes_nothing_is_reported_as_that(project):
    project.declare(groups='{"g": "*Tanh"}', routes=repr(f"{ONE_THREAD} -precision:g=[fp32|int8]"))
    run = project.run("--trt-tune").passes()
    assert "-precision:g=int8 left the graph unchanged" in run.guard["trials"][1]["message"]
    assert run.guard["route"].endswith("fp32")
    project.declare(groups='{"g": "*Tanh"}', routes='"-precision:g=int8"')
    project.run("--trt-tune").passes("left the graph unchanged")


def test_flattened_columns_never_win_in_silence(project):
    project.sample(0, x=(np.random.default_rng(0).random((16, 8)) * ([640] * 4 + [1] * 4)).astype("f"))
    project.model(parsed("g (float[n, 8] x) => (float[n, 8] y) { y = Identity (x) }"))
    rounded = "g (float[n, 8] x) => (float[n, 8] y) <float s = {2.5}> { a = Div (x, s)  b = Round (a)  y = Mul (b, s) }"
    project.model(parsed(rounded), "rounded.onnx")
    project.declare(
        model='{"exact": "model.onnx", "rounded": "rounded.onnx"}', routes='"-model=rounded"', data='"data/0.npz"'
    )
    project.run("--trt-update").passes('columns 4, 5, 6, 7 of output "y" vary in the reference')


def test_the_pin_records_the_whole_recipe_and_a_replay_uses_it(project):
    project.pinned(routes=repr(f"{ONE_THREAD} -precision=int8 -int8:mode=static"), latency="Latency(3)")
    recipe = project.pin["recipe"]
    assert (recipe["-int8:mode"], recipe["-int8:per_channel"], len(recipe)) == ("static", "on", 9)
    project.run("--trt-replay", "-v").passes("byte for byte")
    project.edit_pin(recipe={**recipe, "-int8:per_channel": "off"})
    assert project.run("--trt-replay").passes().guard["race"]


def test_tolerances_by_function_list_and_output(project):
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] a, float[n, 32] b) { a = Relu (x)  b = Tanh (x) }"))
    prelude = "def largest(output, reference): return abs(output - reference).max()"
    both = '[Tolerance("l0", 0.1, atol=1e-3), Tolerance("l2", 1e-3, on=lambda out, feed: out["a"] * feed["x"])]'
    project.pinned(prelude=prelude, tolerance=f'{{"a": {both}, "b": Tolerance(largest, 0.01)}}')
    project.run().passes()
    project.declare(prelude=prelude.replace("max", "mean"), tolerance=f'{{"a": {both}, "b": Tolerance(largest, 0.01)}}')
    project.run().fails("weaker", "largest() < 0.01 on b gives lower losses")


def test_a_hopeless_route_stops_at_its_first_failing_sample_once_another_passes(project, monkeypatch):
    monkeypatch.setattr("pytest_gpt.measure.bench._WORTH_SAVING", 0)
    project.model(mlp(seed=1), "wrong.onnx")
    models = '{"model": "model.onnx", "wrong": "wrong.onnx"}'
    project.declare(model=models, routes=repr(f"{ONE_THREAD} -model=[model|wrong]"))
    assert "at sample 0 (data/0.npz); stopped there" in project.run("--trt-tune").passes().guard["trials"][1]["message"]
    project.declare(model=models, routes=repr(f"{ONE_THREAD} -model=wrong"))
    project.run("--trt-tune").fails("inaccurate", "4 of 4 samples")


def test_parallel_builds_give_the_same_trials_and_none_runs_during_a_timing(project, monkeypatch):
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = NoSuchOperator (x) }"), "broken.onnx")
    project.declare(
        model='{"model": "model.onnx", "broken": "broken.onnx"}',
        groups=GROUPS,
        routes=repr(f"{ONE_THREAD} -model=[model|broken] -precision:a=[fp32|int8] -precision:b=[fp32|int8]"),
        search='"full"',
    )

    def trials():
        return [(t["route"], t["status"], t["loss"]) for t in project.run("--trt-tune").passes().guard["trials"]]

    alone, building, seen, ask = trials(), set(), [], Worker.ask

    def watched(worker, method, *arguments, **keywords):
        building.update([worker] * (method is Server.build))
        seen.append((method, len(building)))
        try:
            return ask(worker, method, *arguments, **keywords)
        finally:
            building.discard(worker)

    monkeypatch.setattr(Worker, "ask", watched)
    monkeypatch.setattr(LocalBuilders, "_processes", lambda self: 2 if self._bench.builds else 1)
    assert trials() == alone
    assert (Server.build, 2) in seen
    assert {count for method, count in seen if method is Server.time} == {0}


def test_a_route_that_times_kernels_is_not_built_beside_others(lab, monkeypatch):
    device, batches = FakeBackend._device, []
    monkeypatch.setattr(FakeBackend, "_device", lambda self: dataclasses.replace(device(self), timing_knobs=("-fuse",)))
    monkeypatch.setattr(LocalBuilders, "_processes", lambda self: 2 if self._bench.builds else 1)
    monkeypatch.setattr("pytest_gpt.measure.builders._FEWEST_ROUTES", 2)
    monkeypatch.setattr(LocalBuilders, "_build", lambda self, job, _: batches.append(job.route["-fuse"]) or Prebuilt())
    lab.declare(routes="-fuse=[off|on] -tile=[0|1|2]", search="full")
    lab.run(TUNE).passes()
    assert batches == ["off"] * 3
    assert len(lab.script.built) == 6


@pytest.mark.parametrize("fails", [False, True])
def test_builders_hand_their_compiled_kernels_to_the_worker_that_times(project, monkeypatch, fails):
    project.declare(
        groups=GROUPS,
        routes=repr(f"{ONE_THREAD} -precision:a=[fp32|int8] -precision:b=[fp32|int8|fp16]"),
        search='"full"',
    )
    ask, describe, adopted, builds = Worker.ask, Worker.describe, [], []

    def compiling(worker, method, *arguments, **keywords):
        answer = ask(worker, method, *arguments, **keywords)
        builds.extend([method] * (method is Server.build))
        if method is Server.adopt:
            adopted.append(arguments[0].paths[0].name.encode() == arguments[1])
        if method is Server.precompile and fails:
            raise WorkerError("out of memory")
        return arguments[0].paths[0].name.encode() if method is Server.precompile else answer

    def as_compiling(worker):
        found = describe(worker)
        return dataclasses.replace(found, device=dataclasses.replace(found.device, compiles_on_load=True))

    monkeypatch.setattr(Worker, "ask", compiling)
    monkeypatch.setattr(Worker, "describe", as_compiling)
    monkeypatch.setattr(LocalBuilders, "_processes", lambda self: 2 if self._bench.builds else 1)
    assert set(project.run("--trt-tune").passes().statuses().values()) == {"ok"}
    assert adopted == [True] * (0 if fails else 5)
    assert len(builds) == 2 + 6  # The source model is built for its references and for its race.


def test_parallel_builds_calibrate_once_and_a_builder_that_outgrows_its_share_is_replaced(project, monkeypatch):
    counting = f"""
        from pytest_gpt.models.onnx.precision.calibration import Calibration
        collect = Calibration._tensors
        def counted(*arguments):
            print(file=open({str(project.path / "calibrations")!r}, "a"))
            return collect(*arguments)
        Calibration._tensors = counted
    """
    monkeypatch.setattr(process, "_BOOTSTRAP", textwrap.dedent(counting) + process._BOOTSTRAP)
    monkeypatch.setattr(LocalBuilders, "_processes", lambda self: 2 if self._bench.builds else 1)
    monkeypatch.setattr(LocalBuilders, "_bytes_a_process", lambda self: 1)
    ask, builders = Worker.ask, []

    def watched(worker, method, *arguments, **keywords):
        builders.extend([worker._process] * (method is Server.peak_memory))
        return ask(worker, method, *arguments, **keywords)

    monkeypatch.setattr(Worker, "ask", watched)
    routes = f"{ONE_THREAD} -int8:mode=static -precision:a=[fp32|int8] -precision:b=[fp32|int8|fp16]"
    project.declare(groups=GROUPS, routes=repr(routes), search='"full"')
    assert set(project.run("--trt-tune").passes().statuses().values()) == {"ok"}
    assert len(set(builders)) == 5
    assert (project.path / "calibrations").read_text() == "\n"
