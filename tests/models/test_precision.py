import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from pytest_gpt.backends.ort import settings
from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Route
from pytest_gpt.models.onnx.precision import graph
from pytest_gpt.store.arrays import write_archive

from support import MLP_GROUPS, batch, mlp, model_of, operators, parsed, runtime


def convolutions():
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "v"], ["c"], pads=[1] * 4),
        helper.make_node("Add", ["b", "c"], ["y"]),
    ]
    kind = (TensorProto.FLOAT, [1, 4, 8, 8])
    return model_of(nodes, {"x": kind}, {"y": kind}, {n: rng.normal(size=(4, 4, 3, 3)).astype("f") for n in "wv"}, 11)


@pytest.mark.parametrize("route", ["-precision:second=int8", "-precision=int8 -precision:first=fp32"])
def test_a_group_of_one_gemm_is_really_quantised(build, route):
    engine, model, loss = build(mlp(), route)
    assert (operators(model)["MatMulInteger"], engine.notes) == (1, [])
    assert 0 < loss < 0.01


@pytest.mark.parametrize(
    "recipe",
    [
        "-int8:weights=uint8",
        "-int8:per_channel=off",
        "-int8:reduce_range=on",
        "-int8:mode=static",
        "-int8:mode=static -int8:activations=int8",
        "-int8:mode=static -int8:calibration=percentile",
        "-int8:mode=static -int8:calibration=entropy",
    ],
)
def test_each_recipe_gives_another_working_engine(build, recipe):
    engine, _, loss = build(mlp(), f"-precision=int8 {recipe}")
    assert engine.identity != build(mlp(), "-precision=int8")[0].identity
    assert Route.parse(recipe).items() <= engine.recipe.items()
    assert 0 < loss < 0.05


@pytest.mark.parametrize(("mode", "operator"), [("dynamic", "ConvInteger"), ("static", "QuantizeLinear")])
def test_nameless_convolutions_of_an_old_opset(build, mode, operator):
    inputs = {"x": batch(0).reshape(1, 4, 8, 8)}
    _, model, loss = build(convolutions(), f"-precision=int8 -int8:mode={mode} -int8:reduce_range=on", inputs)
    assert operators(model)[operator] >= 2
    assert 0 < loss < 0.01


def test_a_product_of_two_activations_is_not_called_int8(build):
    model = parsed("g (float[n, 32] x) => (float[n, n] y) { t = Transpose (x)  y = MatMul (x, t) }")
    engine = build(model, "-precision=int8")[0]
    assert (engine.identity, engine.recipe) == (build(model, "")[0].identity, {})
    assert "left the graph unchanged" in engine.notes[0]


def test_a_group_left_in_fp32_is_never_narrowed(build):
    _, model, _ = build(mlp(), "-precision=fp16 -precision:first=fp32")
    types = graph.element_types(model)
    made = {node.name: types[node.output[0]] for node in model.graph.node}
    assert (made["/first/Gemm"], made["/first/Tanh"], made["/second/Gemm"]) == (
        TensorProto.FLOAT,
        TensorProto.FLOAT,
        TensorProto.FLOAT16,
    )
    assert operators(model)["Cast"] == 2


def test_int8_beside_fp16(build):
    engine, model, loss = build(mlp(), "-precision=fp16 -precision:first=int8")
    assert operators(model)["MatMulInteger"] == 1
    assert graph.uses_fp16(model)
    assert not any("unchanged" in note for note in engine.notes)
    assert loss < 0.01


def test_fp16_with_casts_resizes_shape_arithmetic_masks_and_branches(build):
    model = parsed("""
        g (uint8[1, 1, 4, 4] image, bool flag) => (float[1, 1, 8, 8] y) <float[4] scales = {1, 1, 2, 2}> {
            x = Cast <to = 1> (image)
            big = Resize <mode = "linear"> (x, , scales)
            mask = Constant <value = float {-3.0e38}> ()
            top = Max (big, mask)
            size = Size (top)
            count = Cast <to = 1> (size)
            mean = Div (top, count)
            y = If (flag) <then_branch = a () => (float[1, 1, 8, 8] p) { p = Sqrt (mean) },
                           else_branch = b () => (float[1, 1, 8, 8] q) { q = Neg (top) }>
        }""")
    inputs = {"image": np.arange(16, dtype="uint8").reshape(1, 1, 4, 4), "flag": np.array(True)}
    _, built, loss = build(model, "-precision=fp16", inputs)
    assert graph.uses_fp16(built)
    assert all(np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in built.graph.initializer)
    assert loss < 1e-5


@pytest.mark.parametrize("name", settings.KNOBS)
def test_every_session_knob_reaches_the_session(build, name):
    knob = settings.KNOBS[name]
    value = next(value for value in knob.allowed or ("2",) if knob.meaning(value) != knob.default)
    engine, _, loss = build(mlp(), f"{name}={value}")
    options, defaults = (settings.session_options(chosen) for chosen in (settings.read(engine.paths[0]), {}))
    key = name.removeprefix("-ort:")
    if "." in key:
        assert options.get_session_config_entry(key) == "1"
    elif key[0].isupper():
        assert options.get_session_config_entry("optimization.disable_specified_optimizers") == key
    else:
        assert getattr(options, key) != getattr(defaults, key)
    assert loss < 1e-6
    assert build(mlp(), f"{name}={knob.default}")[0].identity == build(mlp(), "")[0].identity


def test_one_weight_read_in_two_layouts_and_one_input_read_twice(build):
    nodes = [
        helper.make_node("Gemm", ["x", "w"], ["a"], transB=1),
        helper.make_node("MatMul", ["x", "w"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["y"]),
    ]
    kind = (TensorProto.FLOAT, [8, 32])
    source = model_of(nodes, {"x": kind}, {"y": kind}, {"w": batch(1, 32)})
    _, model, loss = build(source, "-precision=int8 -int8:reduce_range=on")
    assert (operators(model)["MatMulInteger"], operators(model)["DynamicQuantizeLinear"]) == (2, 1)
    assert 0 < loss < 0.01


def test_an_lstm(build):
    weights = {"w": batch(1, 128)[None] / 8, "r": batch(2, 128)[None] / 8}
    node = helper.make_node("LSTM", ["x", "w", "r"], ["", "y"], hidden_size=32)
    source = model_of([node], {"x": (TensorProto.FLOAT, [8, 1, 32])}, {"y": (TensorProto.FLOAT, [1, 1, 32])}, weights)
    _, model, loss = build(source, "-precision=int8 -int8:reduce_range=on", {"x": batch(0)[:, None]})
    assert list(operators(model)) == ["DynamicQuantizeLSTM"]
    assert 0 < loss < 0.01


@pytest.mark.parametrize("mode", ["dynamic", "static", "static -int8:calibration=entropy"])
def test_what_earlier_builds_left_behind_changes_no_byte(tmp_path_factory, mode):
    def last_of(*groups):
        shared = tmp_path_factory.mktemp("shared")
        onnx.save(mlp(), shared / "source.onnx")
        write_archive(shared / "data.zip", [("0", {"x": batch(0)})])
        for group in groups:
            route = Route.parse(f"-precision{group}=int8 -int8:mode={mode}")
            job = Job(
                shared / "source.onnx",
                route,
                MLP_GROUPS,
                {},
                [shared / "data.zip"],
                tmp_path_factory.mktemp("b"),
                shared,
            )
            engine = runtime("onnxruntime").build(job)
        return engine.identity

    assert last_of(":second", "") == last_of("")


def test_denormal_weights_are_named_and_a_knob_makes_them_zero(build):
    weight = np.where(batch(1, 32) > 0, batch(2, 32), np.float32(-1e-40))
    kind = (onnx.TensorProto.FLOAT, ["n", 32])
    source = model_of([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": kind}, {"y": kind}, {"w": weight})
    (note,) = build(source, "", groups={})[0].notes
    assert note.startswith(f"{(batch(1, 32) <= 0).sum()} weights are denormal")
    engine, built, loss = build(source, "-ort:denormal_weights=zero", groups={})
    stored = onnx.numpy_helper.to_array(built.graph.initializer[0])
    assert (engine.notes, loss < 1e-9) == ([], True)
    assert stored.tobytes() == np.where(batch(1, 32) > 0, weight, np.float32(0)).tobytes()
    assert build(mlp(), "-ort:denormal_weights=zero")[0].identity == build(mlp(), "")[0].identity
