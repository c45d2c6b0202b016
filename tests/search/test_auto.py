"""routes="auto": its search on engines of known cost and loss, and whole runs on ONNX Runtime."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from pytest_gpt import Tolerance, tune
from pytest_gpt.core.routes import Knob, Route, parse
from pytest_gpt.guard.modes import TUNE, UPDATE
from pytest_gpt.models import layers
from pytest_gpt.models.onnx.precision import knobs as precision
from pytest_gpt.search.sweep import Sweep

from fake import sample
from support import ONE_THREAD, model_of, parsed


def tuned(lab, blocks, loss, slow=(), holdout_factor=1, slower_by=1, mode=TUNE):
    """The layers that stay in fp32, the route, and the reasons.

    Blocks have an up and a down layer. A layer takes 1 ms; in int8 half that, with a loss of 0.001 unless listed.
    """
    names, script = [f"/{block}/{kind}" for block in range(blocks) for kind in ("up", "down")], lab.script

    def low(route):
        def precision_of(layer):
            own = [value for knob, value in route.items() if "@" in knob and layers.covers(knob, layer)]
            return own[-1] if own else route.get("-precision")

        return [layer for layer in names if precision_of(layer) == "int8"]

    def ms(route):
        total = len(names) + sum(slower_by if layer in slow else -0.5 for layer in low(route))
        return total * (3 if route["-int8:mode"] == "static" else 1) * (0.8 if route.get("-fast") == "1" else 1)

    native = Knob("0", ("0", "1"), native=True, promising=("1",))
    script.knobs = {**precision.INT8, "-fast": native, "-idle": native}
    script.recipes = [{"-precision": "int8", "-int8:mode": scales} for scales in ("dynamic", "static")]
    script.label, script.ms = lambda route: str(Route(route)), ms
    script.loss = lambda r: (1 if r["-int8:reduce_range"] == "on" else 5) * sum(loss.get(n, 0.001) for n in low(r))
    script.holdout_loss = lambda route: holdout_factor * script.loss(route)
    lab.model(layers=names)
    lab.declare(routes="auto", data=sample(1), holdout=sample(-1))
    record = lab.run(mode).passes()
    return set(names) - set(low(Route.parse(record.route))), record.route, [n for n in record.notes if " stays " in n]


@pytest.mark.parametrize(
    ("loss", "kept"),
    [
        ({}, set()),
        ({"/2/down": 3}, {"/2/down"}),
        ({"/2/down": math.inf, "/4/up": math.inf}, {"/2/down", "/4/up"}),
        ({"/1/down": 0.7, "/3/down": 0.5, "/5/up": 0.3}, {"/1/down"}),
        ({"/1/down": 0.95}, {"/1/down"}),
    ],
    ids=["all fit", "one is too dear", "two overflow", "the sum is too much", "the margin"],
)
def test_only_what_must_stay_stays(lab, loss, kept):
    found, route, reasons = tuned(lab, 6, loss)
    assert found == kept
    assert {reason.partition(" stays in fp32: alone in int8")[0] for reason in reasons} == kept
    assert ("-fast=1" in route, "-idle" in route) == (True, False)
    assert ("-int8:reduce_range=on" in route) == (bool(loss) and math.inf not in loss.values())
    assert "smooth" not in route


def test_a_family_that_is_slower_in_int8_stays_as_one_knob(lab):
    _, route, reasons = tuned(lab, 6, {}, slow={f"/{block}/up" for block in range(4)})
    assert "-precision:@/#/up=fp32" in route
    assert reasons == ["/#/up (6 layers) stays in fp32: it is slower in int8"]


def test_a_family_that_stays_in_a_draw_has_a_reason_too(lab):
    _, _, reasons = tuned(lab, 6, {}, slow={f"/{block}/up" for block in range(6)}, slower_by=0)
    assert reasons == ["/#/up (6 layers) stays in fp32: no route with it in int8 was clearly faster"]


def test_a_layer_that_stays_as_pinned_has_a_reason_too(lab):
    _, pinned, _ = tuned(lab, 6, {"/2/up": 3}, mode=UPDATE)
    _, route, reasons = tuned(lab, 6, {}, slow={"/2/up"}, slower_by=0)
    assert (route, reasons) == (
        pinned,
        ["/2/up stays in fp32: the pinned route has it so, and no other was clearly faster"],
    )


def test_a_holdout_that_fails_makes_more_layers_stay(lab):
    assert tuned(lab, 6, {"/0/up": 2, "/1/up": 0.6}, holdout_factor=2)[0] == {"/0/up", "/1/up"}


def test_a_holdout_that_fails_splits_more_families_before_it_keeps_them_whole(lab):
    loss = {f"/{block}/{kind}": 0.1 if block < 2 else 0.01 for block in range(6) for kind in ("up", "down")}
    found, _, _ = tuned(lab, 6, loss, holdout_factor=6)
    assert found == {"/0/up", "/0/down", "/1/up", "/1/down"}


@pytest.mark.parametrize("blocks", [8, 32])
def test_builds_grow_with_the_layers_and_not_with_their_mixes(lab, blocks):
    assert len(tuned(lab, blocks, {"/1/down": 2, "/5/down": 2, "/7/up": 2})[0]) == 3
    assert len(set(lab.script.built)) <= 2 * blocks + 24


@given(st.lists(st.text(min_size=1).filter(lambda name: "\ud800" not in name), min_size=1, max_size=4, unique=True))
def test_any_layer_name_fits_in_a_route(names):
    for family, members in layers.families(names).items():
        (term,) = parse(f"{family}=int8")
        assert all(layers.covers(term.knob, name) for name in members)
    assert [name for name in names if layers.covers(layers.knob(names[0]), name)] == names[:1]


def test_a_layer_owns_what_follows_it_and_goes_by_its_output_if_it_has_no_name():
    model = parsed("""g (float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {2}> {
        a = Abs (x)  t = Transpose (w)  b = MatMul (a, t)  c = MatMul (b, b)  d = MatMul (x, w)  y = Add (c, d) }""")
    assert layers.owners(model.graph) == [None, None, "b", "b", "d", "d"]


def stack_with_outliers():
    """Layer 1 reads a column that is 1000 times the others and ignores it, so int8 loses the rest there."""
    rng = np.random.default_rng(0)
    weights = {f"w{index}": rng.normal(0, 512**-0.5, (512, 512)).astype("f") for index in range(6)}
    weights["w0"][:, 0] *= 1000
    weights["w1"][0] = 0
    nodes = [helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"], f"/my block [{i}]/MatMul") for i in range(6)]
    kind = (TensorProto.FLOAT, ["batch", 512])
    return model_of(nodes, {"h0": kind}, {"h6": kind}, weights)


DATA = "[np.random.default_rng(n).normal(size=(8, 512)) for n in range(3)]"


def test_a_real_search_gives_an_ordinary_route_that_replays(project):
    project.model(stack_with_outliers())
    # Without int8 the engine is too large, so a mix wins on any CPU.
    keywords = {"data": DATA, "max_engine_mb": 4}
    project.declare(
        routes=repr(f"auto {ONE_THREAD} -int8:mode=dynamic -int8:smooth=off -precision=[fp32|int8]"), **keywords
    )
    project.run("--trt-dry-run").skips("dry-run", "-precision=int8")
    route = project.run("--trt-update").passes("%5B1%5D/MatMul stays in fp32: alone in int8, it takes").guard["route"]
    assert [knob for knob in Route.parse(route) if "@" in knob] == ["-precision:@/my%20block%20%5B1%5D/MatMul"]
    project.run().passes()
    project.run("--trt-update", "--trt-replay").passes("byte for byte the pinned one")
    (reason,) = project.pin["reasons"]
    assert "MatMul stays in fp32" in reason
    project.declare(routes=repr(route), **keywords)
    project.run("--trt-tune").passes("byte for byte the pinned one")


def test_a_budget_cuts_the_search_and_says_so(project):
    project.declare(routes='"auto"')
    run = project.run("--trt-tune", "--trt-budget=0.001").passes("--trt-budget cut the search after 1 of")
    assert run.guard["route"] == ""


def test_a_group_named_rest_is_refused_beside_auto_as_any_other_is(project):
    project.declare(routes='"auto -precision:rest=fp16"', groups='{"rest": "/first/*"}')
    project.run("--trt-tune").fails("invalid", "auto cannot be combined with -precision:rest=fp16")


@pytest.mark.parametrize(
    ("routes", "words"),
    [("auto -precision=int8", "auto cannot be combined"), ("-precision:@/frist/Gemm=int8", "-precision:@/first/Gemm?")],
)
def test_mistakes(project, routes, words):
    project.declare(routes=repr(routes))
    project.run("--trt-tune").fails("invalid", words)


def test_a_search_that_is_cut_among_its_mixes_still_gains(lab, monkeypatch):
    def is_out_of_time(sweep):
        sweep.cut = any(row.ratio is None and sweep.fits(row) for row in sweep.rows.values())
        return sweep.cut

    monkeypatch.setattr(Sweep, "_is_out_of_time", is_out_of_time)
    kept, _, _ = tuned(lab, 6, {"/2/down": 3})
    assert "/2/down" in kept
    assert len(kept) == 6


def test_a_graph_with_convolutions_tries_static_int8_first():
    recipes = [{"-precision": "fp16"}, {"-int8:mode": "dynamic"}, {"-precision": "int4"}, {"-int8:mode": "static"}]
    assert precision.for_graph(recipes, ["MatMul"]) == precision.for_graph(recipes, None) == recipes
    dynamic = {**recipes[1], "-int8:convolutions": "off"}
    assert precision.for_graph(recipes, ["Conv", "MatMul"]) == [recipes[0], recipes[3], dynamic, recipes[2]]


def test_under_a_size_that_only_int4_meets_the_search_finds_its_exact_arithmetic():
    rng = np.random.default_rng(0)
    weight, data = rng.normal(size=(256, 256)).astype("f"), rng.normal(size=(4, 8, 256)).astype("f")
    weight[::64], data[..., ::64] = 0, 500
    kind = (TensorProto.FLOAT, ["n", 256])
    model = model_of([helper.make_node("MatMul", ["x", "w"], ["y"], "/fc")], {"x": kind}, {"y": kind}, {"w": weight})
    limits = {"tolerance": Tolerance("cos", 0.02), "max_engine_mb": 0.05, "backend": "onnxruntime"}
    assert "-precision=int4" in tune(model=model, data=list(data), routes=f"auto {ONE_THREAD}", **limits).route
