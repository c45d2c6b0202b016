"""routes="auto" among recipes, smoothing and 16-bit floats, and after a retraining, on engines of known cost."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.core.routes import Knob, Route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import TUNE, UPDATE
from pytest_gpt.limits.accuracy.findings import Finding
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.models import layers
from pytest_gpt.models.onnx.precision import knobs as precision

from fake import FakeBackend, sample

NAMES = [f"/{block}/{kind}" for block in range(6) for kind in ("up", "down")]
MS = {"fp32": 1, "fp16": 0.5, "int8": 0.2, "int4": 3}


def types(route):
    def of(layer):
        own = [value for knob, value in route.items() if "@" in knob and layers.covers(knob, layer)]
        return own[-1] if own else route.get("-precision", "fp32")

    return {layer: of(layer) for layer in NAMES}


def arrange(lab, loss, ms=MS, recipes=("int8",), scale=1.0, **keywords):
    """`loss` takes a layer, its type and the route."""
    script = lab.script
    script.knobs = precision.INT8
    script.recipes = [recipe if isinstance(recipe, dict) else {"-precision": recipe} for recipe in recipes]
    script.label = lambda route: str(Route(route))
    script.ms = lambda route: sum(ms[kind] for kind in types(route).values())
    script.loss = lambda route: sum(loss(layer, kind, route) for layer, kind in types(route).items() if kind != "fp32")
    lab.model(scale, layers=NAMES)
    lab.declare(**{"routes": "auto", "data": sample(1), **keywords})


def winner(lab, mode=TUNE):
    lab.script.built.clear()
    return dict(Route.parse(lab.run(mode).passes().route))


def test_the_best_alpha_is_found_and_no_layer_has_to_stay(lab):
    by_alpha = {"off": 0.3, "0.5": 0.2, "0.65": 0.1, "0.8": 0.03, "0.9": 0.05}
    arrange(lab, lambda layer, kind, route: by_alpha[route["-int8:smooth"]])
    assert winner(lab) == {"-precision": "int8", "-int8:smooth": "0.8"}


def test_saturation_is_found_once_the_outliers_are_gone(lab):
    def loss(layer, kind, route):
        return 2 * (route["-int8:smooth"] != "0.8") + 0.2 * (route["-int8:reduce_range"] == "off")

    arrange(lab, loss)
    assert winner(lab) == {"-precision": "int8", "-int8:smooth": "0.8", "-int8:reduce_range": "on"}


def test_a_draw_goes_to_the_simpler_recipe_and_no_remedy_is_built(lab):
    recipes = [{"-precision": "int8", "-int8:mode": mode} for mode in ("dynamic", "static")]
    arrange(lab, lambda layer, kind, route: 0.01 - 0.0005 * (route["-int8:mode"] == "static"), recipes=recipes)
    assert winner(lab) == recipes[0]
    assert not [route for route in lab.script.built if "reduce_range=on" in route or "smooth=0" in route]


def test_each_layer_gets_the_cheapest_type_that_it_can_bear(lab):
    dear = {("/1/up", "int8"): 5, ("/3/down", "int8"): 5, ("/3/down", "fp16"): np.inf}
    arrange(lab, lambda layer, kind, route: dear.get((layer, kind), 0.001), recipes=("fp16", "int8"))
    route = winner(lab)
    assert types(route) == dict.fromkeys(NAMES, "int8") | {"/1/up": "fp16", "/3/down": "fp32"}
    assert route["-precision:rest"] == "fp16"


def test_a_group_named_rest_is_left_alone(lab):
    arrange(lab, lambda *_: 0.001, recipes=("fp16", "int8"), groups={"rest": "/0/*"})
    assert winner(lab) == {"-precision": "int8"}
    assert not [route for route in lab.script.built if "rest" in route]


def test_few_bits_that_are_slower_get_no_search_of_their_layers(lab):
    arrange(
        lab, lambda layer, kind, route: 0.001 if kind == "fp16" else 0.5, {**MS, "int8": 1}, ("fp16", "int8", "int4")
    )
    assert winner(lab) == {"-precision": "fp16"}
    assert not [route for route in lab.script.built if "@" in route and "-precision=fp16" not in route]


def test_losses_that_differ_by_sample_need_a_wider_margin(lab):
    arrange(lab, lambda *_: 0, data=[sample(value) for value in range(1, 9)])
    lab.script.extra_loss = lambda label, inputs: (
        inputs["x"].max() / 180 if "=int8" in label and "@" not in label else 0
    )
    assert winner(lab) != {"-precision": "int8"}
    lab.script.extra_loss = lambda label, inputs: 0.8 if "=int8" in label else 0
    assert winner(lab) == {"-precision": "int8"}


def test_the_holdout_needs_room_too(lab):
    arrange(lab, lambda *_: 0, holdout=[sample(-value) for value in range(1, 9)])
    lab.script.extra_loss = lambda label, inputs: max(-inputs["x"].min(), 0) / 180 if "=int8" in label else 0
    record = lab.run(TUNE).passes()
    assert record.route == ""
    assert record.trials[1].message.startswith("too little room is left for other samples")


@pytest.mark.parametrize(
    ("after", "kept"),
    [
        ({}, {"/0/down", "/1/down"}),
        ({"/2/down": 0.8}, {"/0/down", "/1/down", "/2/down"}),
        ({"/1/down": 0.1}, {"/0/down"}),
    ],
    ids=["it still fits", "a narrow miss", "a layer got easier"],
)
def test_a_retraining_takes_a_third_of_the_builds(lab, after, kept):
    before = {"/0/down": 2, "/1/down": 1, "/2/down": 0.4, "/3/down": 0.2}
    ms = {**MS, "int8": 0.5}
    arrange(lab, lambda layer, kind, route: before.get(layer, 0.001), ms)
    winner(lab, UPDATE)
    first = len(set(lab.script.built))
    arrange(lab, lambda layer, kind, route: (before | after).get(layer, 0.001), ms, scale=1.001)
    lab.script.built.clear()
    record = lab.run(UPDATE, accept={Verdict.SLOWER}).passes()
    assert {layer for layer, kind in types(Route.parse(record.route)).items() if kind == "fp32"} == kept
    assert len(set(lab.script.built)) <= first / 3
    assert "/0/down stays in fp32: with earlier weights it took 200% of the tolerance" in record.notes


def test_a_retraining_that_moves_the_loss_elsewhere_gets_a_whole_search(lab):
    arrange(lab, lambda layer, kind, route: {"/0/down": 2, "/1/down": 0.5}.get(layer, 0.001))
    winner(lab, UPDATE)
    arrange(lab, lambda layer, kind, route: 2 if layer == "/4/up" else 0.001, scale=1.001)
    assert [knob for knob in winner(lab, UPDATE) if "@" in knob] == ["-precision:@/4/up"]


@given(st.lists(st.floats(0, 1e6) | st.just(np.inf), min_size=1, max_size=30))
def test_the_projected_share_is_never_below_the_worst_or_the_typical_one(losses):
    summary = AccuracySummary()
    for index, loss in enumerate(losses):
        summary.add(str(index), [Finding("y", "cos", loss, 2.0)])
    assert summary.typical * (1 - 1e-9) <= max(losses) / 2 <= summary.projected * (1 + 1e-9) + 1e-300


@pytest.mark.parametrize(
    ("seven_bit_ms", "seven_bit_loss", "is_portable"), [(1.04, 0.02, True), (1.5, 0.02, False), (1, 0.5, False)]
)
def test_a_portable_route_wins_if_it_is_accurate_and_about_as_fast(
    lab, monkeypatch, seven_bit_ms, seven_bit_loss, is_portable
):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    arrange(lab, lambda layer, kind, route: {"off": 0.01, "on": seven_bit_loss}[route["-int8:reduce_range"]])
    full_range_ms = lab.script.ms
    lab.script.ms = lambda route: full_range_ms(route) * {"off": 1, "on": seven_bit_ms}[route["-int8:reduce_range"]]
    lab.script.needs_vnni = lambda label: "-precision=int8" in label and "reduce_range=off" in label
    route = Route.parse(lab.run(TUNE).passes("load() refuses its engine on an x86 CPU without VNNI").route)
    assert (route["-precision"], "-int8:reduce_range" in route) == ("int8", is_portable)


def test_a_cure_that_the_default_engine_advises_comes_first_and_stays(lab, monkeypatch):
    arrange(lab, lambda *_: 0)
    lab.script.knobs = {**precision.INT8, "-cure": Knob("off", ("off", "on"), promising=("on",))}
    of_types, build = lab.script.ms, FakeBackend.build
    lab.script.ms = lambda route: of_types(route) + 100 * (route["-cure"] == "off")
    monkeypatch.setattr(FakeBackend, "build", lambda self, job: job.notes.append("try -cure=on") or build(self, job))
    assert winner(lab) == {"-precision": "int8", "-cure": "on"}
    assert all("-cure=on" in label for label in lab.script.built[1:3])
