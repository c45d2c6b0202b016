"""The speed gates and budgets on real engines, with gaps of 2x or more."""

import json

import onnx
import pytest

from support import ONE_THREAD, batch, mlp, parsed


def sometimes_looping(share):
    """The input, after a long detour in this share of the calls."""
    return parsed(f"""
        g (float[n, 32] x) => (float[n, 32] y)
        <float[1] share = {{{share}}}, int64 steps = {{1000}}, bool go = {{1}}> {{
            chance = RandomUniform <shape = [1]> ()
            slow = Less (chance, share)
            y = If (slow) <
                then_branch = long () => (float[n, 32] a) {{
                    a = Loop (steps, go, x) <body = step (int64 i, bool c, float[n, 32] p)
                        => (bool d, float[n, 32] q) {{ d = Identity (c)  r = Neg (p)  q = Neg (r) }}>
                }},
                else_branch = short () => (float[n, 32] b) {{ b = Identity (x) }}>
        }}""")


def test_the_tail_is_raced_where_a_percentile_is_asked_for(project):
    project.model(sometimes_looping(0.0))
    project.pinned(latency="Latency(1.0, percentile=95)")
    project.model(sometimes_looping(0.2))
    project.run("--trt-replay").fails("slower", "at p95, limit 2.00")
    project.declare()
    project.run("--trt-replay").fails("weaker", "the percentile fell from 95 to 50")


def test_a_slowdown_at_the_small_shape_alone_fails(project):
    def detour(steps):
        return parsed(f"""
            g (float[n, 32] x) => (float[n, 32] y) <int64 steps = {{{steps}}}, bool go = {{1}}, float zero = {{0}}> {{
                z = Loop (steps, go, zero) <body = step (int64 i, bool c, float p) => (bool d, float q) {{
                    d = Identity (c)  q = Abs (p) }}>
                s = Sin (x)
                y = Add (s, z)
            }}""")

    project.model(detour(1))
    project.pinned(data="[support.batch(0, 1), support.batch(0, 20000)]")
    project.model(detour(100))
    assert project.run("--trt-replay").fails("slower").guard["race"]["shape"] == "1x32"


def test_the_size_budget_admits_routes_and_cannot_be_loosened_quietly(project):
    project.model(mlp(delay=1))
    routes = repr(f"{ONE_THREAD} -int8:reduce_range=on -precision=[fp32|int8]")
    project.declare(routes=routes, max_engine_mb=0.01)
    project.run("--trt-update", "--trt-accept").fails("over-budget", "every accurate route is over", "limit 0.01 MB")
    run = project.pinned(routes=routes, max_engine_mb=0.6)
    assert "int8" in run.says("the default route fails: over budget", "limits: engine 0.6 MB").guard["route"]
    project.declare(routes=routes)
    project.run().fails("weaker", "max_engine_mb was 0.6, and is now gone")


def test_the_memory_budget_sees_activations(project):
    def wide(copies):
        return parsed(f"""
            g (float[8, 32] x) => (float[8, 32] y) <int64[3] size = {{{copies}, 8, 32}}> {{
                many = Expand (x, size)
                y = ReduceMax <axes = [0], keepdims = 0> (many)
            }}""")

    project.model(wide(2))
    assert project.pinned(max_memory_mb=60).guard["footprint"]["memory_mb"] < 30
    project.model(wide(200_000))
    project.run("--trt-replay").fails("over-budget", "it runs in", "limit 60 MB")


@pytest.mark.parametrize("flags", [[], ["-n", "2"]])
def test_pytest_benchmark_gets_a_row_for_each_shape(project, flags):
    project.sample(4, x=batch(0, 2))
    project.pinned()
    run = project.run("--benchmark-json=b.json", "--benchmark-save=one", *flags, subprocess=bool(flags))
    run.passes("pytest-gpt, wall time", "test_model @ 8x32")
    for path in (project.path / "b.json", *project.path.glob(".benchmarks/*/*_one.json")):
        small, large = json.loads(path.read_text())["benchmarks"]
        assert (small["extra_info"]["shape"], large["extra_info"]["route"]) == ("2x32", ONE_THREAD)
        assert large["extra_info"]["loss"] == run.guard["loss"]
        assert large["stats"]["min"] == pytest.approx(min(run.guard["times_ms"]["8x32"]) / 1e3)
    project.run("--benchmark-compare").passes("(0001_one)", "(NOW)")


def test_benchmark_flags_switch_no_gate_off_unseen(project):
    project.model(mlp(delay=1))
    project.pinned()
    onnx.save(mlp(delay=16), project.path / "model.onnx")
    for flag in ("--benchmark-disable", "--benchmark-skip", "-pno:benchmark"):
        project.run("--trt-replay", flag).fails("slower")
    project.run("--benchmark-only").skips("skipped", "--benchmark-only active", "nothing was checked")
    project.declare(arguments="benchmark")
    project.run("--benchmark-skip").skips("skipped", "--benchmark-skip active", "nothing was checked")


def test_a_slowdown_is_red_in_junit_and_the_exit_status_under_xdist(project):
    project.model(mlp(delay=1))
    project.pinned()
    project.model(mlp(delay=16))
    run = project.run("--trt-replay", "-n", "2", "--junitxml=junit.xml", subprocess=True).fails("slower")
    assert run.result.ret == 1
    assert 'failures="1"' in (project.path / "junit.xml").read_text()
