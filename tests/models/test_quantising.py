"""Ordinary graphs in int8, fp8 and int4 on ONNX Runtime, and the grids behind them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import TensorProto, helper

from pytest_gpt.backends.ort import settings
from pytest_gpt.models import layers
from pytest_gpt.models.onnx.precision import blocks, graph, grids
from pytest_gpt.models.onnx.precision.calibration import least_divergent

from support import batch, mlp, model_of, operators, parsed

DYNAMIC, STATIC = "-precision=int8 -int8:reduce_range=on", "-precision=int8 -int8:reduce_range=on -int8:mode=static"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def with_weights(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def optimised(engine, tmp_path):
    """The operators that ONNX Runtime really runs."""
    options = settings.session_options(settings.read(engine.paths[0]))
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(engine.paths[0], options, providers=["CPUExecutionProvider"])
    return operators(onnx.load(tmp_path / "optimised.onnx"))


HEAD = "g (float[32, 32] x) => (float[32, 32] y)"
LAYOUTS = {
    "the weight on the left": f"{HEAD} {{ y = MatMul (w, x) }}",
    "a scaled, transposed Gemm": f"{HEAD} {{ y = Gemm <transA = 1, transB = 1, alpha = 2.0, beta = 0.5> (x, w, b) }}",
    "a matrix as the bias": f"{HEAD} {{ y = Gemm (x, w, w) }}",
    "an input as the bias": f"{HEAD} {{ y = Gemm (x, w, x) }}",
    "a vector": "g (float[32, 32] x) => (float[32] y) { y = MatMul (x, b) }",
    "a batch of weights": "g (float[32, 32] x) => (float[2, 32, 32] y) { y = MatMul (x, many) }",
    "an Einsum": f'{HEAD} {{ y = Einsum <equation = "bi,io->bo"> (x, w) }}',
    "a transposing Einsum": f'{HEAD} {{ y = Einsum <equation = "...i, oi -> ...o"> (x, w) }}',
    "behind nodes": f"{HEAD} {{ t = Transpose (w)  i = Identity (t)  y = MatMul (x, i) }}",
    "unsorted": f"{HEAD} {{ y = MatMul (r, w)  r = Relu (x) }}",
    "in a function": f"""{HEAD} {{ y = own.f (x, w) }}
        <domain: "own", opset_import: ["": 17]> f (a, v) => (c) {{ c = MatMul (a, v) }}""",
    "in a branch": f"""{HEAD} {{ yes = Constant <value = bool {{1}}> ()
        y = If (yes) <then_branch = p () => (float[32, 32] r) {{ r = MatMul (x, w) }},
                      else_branch = q () => (float[32, 32] r) {{ r = Neg (x) }}> }}""",
}


@pytest.mark.parametrize("route", [DYNAMIC, f"{STATIC} -int8:smooth=0.5", "-precision=fp8", "-precision=fp16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_product_converts(build, layout, route):
    source = with_weights(LAYOUTS[layout], w=normal(32, 32), b=normal(32), many=normal(2, 32, 32))
    engine, _, loss = build(source, route, {"x": normal(32, 32, seed=1)})
    assert not [note for note in engine.notes if "overflow" not in note]
    assert loss < 0.005


@pytest.mark.parametrize("route", [DYNAMIC, STATIC])
def test_a_source_in_fp16(build, route):
    source = with_weights(
        "g (float16[8, 32] x) => (float16[8, 32] y) { y = MatMul (x, w) }", w=normal(32, 32).astype("e")
    )
    assert 0 < build(source, route, {"x": batch(0).astype("e")})[2] < 0.005


def test_a_layer_in_fp32_is_exact_beside_an_int8_one_with_the_same_input(build):
    nodes = [helper.make_node("MatMul", ["x", "w"], [name], name) for name in ("z", "y")]
    kind = (TensorProto.FLOAT, [8, 32])
    source = model_of(nodes, {"x": kind}, {"y": kind, "z": kind}, {"w": normal(32, 32)})
    _, model, loss = build(source, f"{STATIC} -precision:@y=fp32")
    assert operators(model)["QuantizeLinear"] == 1
    assert loss < 1e-12


@pytest.mark.parametrize("route", [DYNAMIC, STATIC])
def test_smoothing_takes_an_outlying_channel_out_of_the_activations(build, route):
    x, w = batch(0).copy(), normal(32, 32)
    x[:, 0] *= 300
    w[0] /= 300
    source = with_weights("g (float[8, 32] x) => (float[8, 32] y) { y = MatMul (x, w) }", w=w)
    plain, smoothed = (build(source, f"{route} -int8:smooth={alpha}", {"x": x})[2] for alpha in ("off", "0.8"))
    assert smoothed < plain / 20


@pytest.mark.parametrize("method", ["entropy", "percentile"])
def test_a_histogram_clips_a_lone_outlier_and_minmax_does_not(build, method):
    x = normal(8192, 32)
    x[0, 0] = 100

    def scale(route):
        model = build(mlp(), route, {"x": x})[1]
        name = next(node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear")
        return next(onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == name)

    assert scale(f"{STATIC} -int8:calibration={method}") < scale(STATIC) / 2


def test_residual_convolutions_fuse_into_integer_operators(build, tmp_path):
    source = with_weights(
        """g (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w, b)  r = Relu (a)  c = Conv <pads = [1, 1, 1, 1]> (r, v, b)
            s = Add (c, r)  y = Relu (s) }""",
        w=normal(8, 8, 3, 3),
        v=normal(8, 8, 3, 3, seed=1),
        b=normal(8),
    )
    engine, _, loss = build(source, STATIC, {"x": normal(1, 8, 8, 8)})
    ran = optimised(engine, tmp_path)
    assert (ran["QLinearConv"], ran["QLinearAdd"], ran["QuantizeLinear"], ran["Relu"]) == (2, 1, 1, 0)
    assert 0 < loss < 0.005


@pytest.mark.parametrize("route", [DYNAMIC, STATIC])
@pytest.mark.parametrize("shape", [(8, 32), (1, 8, 32)])
def test_a_product_with_a_bias_really_runs_in_int8(build, tmp_path, route, shape):
    text = f"g (float{list(shape)} x) => (float{list(shape)} y) {{ m = MatMul (x, w)  y = Add (m, b) }}"
    engine, _, _ = build(with_weights(text, w=normal(32, 32), b=normal(32)), route, {"x": normal(*shape)})
    ran = optimised(engine, tmp_path)
    assert ran["MatMulIntegerToFloat"] + ran["DynamicQuantizeMatMul"] == 1


@pytest.mark.parametrize(
    "between", ["Identity", "Relu", "MaxPool <kernel_shape = [1, 1]>", "Transpose <perm = [0, 1, 3, 2]>"]
)
def test_a_convolution_in_fp32_between_int8_ones_stays_so_on_load(build, tmp_path, between):
    text = f"""g (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {{
        a = Conv (x, w)  r = {between} (a)  c = Conv (r, v)  s = Relu (c)  y = Conv (s, w) }}"""
    source = with_weights(text, w=normal(8, 8, 1, 1), v=normal(8, 8, 1, 1, seed=1))
    ran = optimised(build(source, f"{STATIC} -precision:@c=fp32", {"x": normal(1, 8, 8, 8)})[0], tmp_path)
    assert ran["QLinearConv"] == 2


def test_embeddings_take_a_quarter_of_the_room(build):
    source = with_weights("g (int64[3] x) => (float[3, 64] y) { y = Gather (table, x) }", table=normal(500, 64))
    inputs = {"x": np.array([0, 499, -2])}
    wide, (narrow, _, loss) = build(source, DYNAMIC, inputs)[0], build(source, f"{DYNAMIC} -int8:embeddings=on", inputs)
    assert narrow.size < wide.size / 3.5
    assert 0 < loss < 1e-4


@pytest.mark.parametrize(("precision", "least", "most"), [("int4", 1e-3, 0.02), ("block8", 1e-6, 2e-4)])
def test_blocks_take_a_matrix_of_any_height(build, tmp_path, precision, least, most):
    text = "g (float[8, 32] x) => (float[8, 64] y) { h = MatMul (x, w)  y = MatMul (h, v) }"
    engine, _, loss = build(with_weights(text, w=normal(32, 128), v=normal(128, 64)), f"-precision={precision}")
    assert (optimised(engine, tmp_path)["MatMulNBits"], engine.notes) == (2, [])
    assert least < loss < most


def test_only_fp32_arithmetic_leaves_the_activations_of_blocks_as_they_are(build):
    x, w = normal(8, 64), normal(64, 64, seed=1)
    x[:, 0], w[0] = 1000, 0
    source = with_weights("g (float[8, 64] x) => (float[8, 64] y) { y = MatMul (x, w) }", w=w)
    rounded, exact = (
        build(source, f"-precision=int4 -blocks:arithmetic={kind}", {"x": x})[2] for kind in ("int8", "fp32")
    )
    assert exact < 0.02 < 0.5 < rounded


def test_rounding_by_data_loses_less_on_inputs_that_correlate(build):
    x = normal(512, 8) @ normal(8, 64, seed=1) + normal(512, 64, seed=2) / 10
    source = with_weights("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul (x, w) }", w=normal(64, 64, seed=3))
    nearest, by_data = (
        build(source, f"-precision=int4 -blocks:rounding={way}", {"x": x})[2] for way in ("nearest", "data")
    )
    assert by_data < nearest / 3


@pytest.mark.parametrize("route", [DYNAMIC, "-precision=block8", "-precision=int4"])
def test_a_tied_embedding_is_stored_once(build, route):
    text = (
        "g (int64[3] x) => (float[3, 500] y) { e = Gather (table, x)  head = Transpose (table)  y = MatMul (e, head) }"
    )
    source, inputs = with_weights(text, 21, table=normal(500, 64)), {"x": np.array([0, 499, 7])}
    twice, (once, _, loss) = build(source, route, inputs)[0], build(source, f"{route} -graph:tied_embedding=on", inputs)
    assert once.size < twice.size / 4
    assert loss < 0.02


def test_blocks_convert_a_graph_with_the_runtimes_own_operators(build):
    source = with_weights(f"{HEAD} {{ h = com.microsoft.Gelu (x)  y = MatMul (h, w) }}", 14, w=normal(32, 32))
    source.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    engine, built, loss = build(source, "-precision=int4", {"x": normal(32, 32, seed=1)}, {})
    assert (engine.notes, operators(built)["MatMulNBits"]) == ([], 1)
    assert loss < 0.02


def test_a_layer_in_a_branch_can_keep_its_own_precision(build):
    source = with_weights(
        LAYOUTS["in a branch"].replace("r = MatMul (x, w)", "h = MatMul (x, w) r = MatMul (h, w)"), w=normal(32, 32)
    )
    assert layers.names(source.graph) == ["h", "r"]
    built = build(source, f"{DYNAMIC} -precision:@h=fp32", {"x": normal(32, 32, seed=1)}, {})[1]
    kinds = [node.op_type for node in graph.nodes(built.graph)]
    assert (kinds.count("MatMul"), kinds.count("MatMulInteger")) == (1, 1)


def test_the_rest_has_its_own_type_unless_a_group_has_that_name(build):
    def tanh_type(route, **groups):
        model = build(mlp(), route, groups=groups)[1]
        return graph.element_types(model)[next(node.output[0] for node in model.graph.node if node.op_type == "Tanh")]

    assert tanh_type(f"{DYNAMIC} -precision:rest=fp16") == TensorProto.FLOAT16
    assert tanh_type("-precision:rest=fp16") == TensorProto.FLOAT
    assert tanh_type("-precision=fp16", rest=["/first/Tanh"]) == TensorProto.FLOAT16
    assert tanh_type("-precision=fp16 -precision:rest=fp32", rest=["/first/Tanh"]) == TensorProto.FLOAT


def test_an_old_softmax_of_unknown_rank_is_not_wrapped_in_reshapes(build):
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        shape = Shape (x)  h = MatMul (x, w)  r = Reshape (h, shape)  y = Softmax <axis = 1> (r) }"""
    _, model, loss = build(with_weights(text, 11, w=normal(32, 32) / 8), STATIC)
    assert (graph.opset(model), operators(model)["Flatten"]) == (13, 0)
    assert loss < 0.005


def test_a_node_that_the_runtime_lacks_in_bf16_stays_with_a_note(build):
    engine, _, loss = build(mlp(), "-precision=bf16")
    assert any("the runtime has no bf16 for its operator" in note for note in engine.notes)
    assert loss < 1e-4


def test_optimisers_that_are_off_do_not_run(build, tmp_path):
    source = parsed("""g (float[1, 8, 32] x) => (float[1, 8, 32] y) <float[1] one = {1}> {
        s = Constant <value = int64[1] {32}> ()  k = Expand (one, s)
        r = Relu (x)  a = Add (x, r)  y = LayerNormalization (a, k, k) }""")
    inputs, off = {"x": batch(0)[None]}, "-ort:BiasGeluFusion=off -ort:SkipLayerNormFusion=off"
    fused = [optimised(build(source, route, inputs)[0], tmp_path)["SkipLayerNormalization"] for route in ("", off)]
    assert fused == [1, 0]


WEIGHTS = arrays(np.float32, (64, 3), elements=st.integers(-(2**23), 2**23).map(lambda value: value / 1024))


@given(WEIGHTS, st.sampled_from([None, 1]), st.sampled_from(["int8", "uint8"]), st.sampled_from([63, 127]))
def test_an_int8_weight_is_within_half_a_step(weight, axis, dtype, levels):
    values, grid = grids.to_int8(weight, axis, dtype, levels)
    steps = values.astype(int) - grid.zero
    assert abs(steps).max() <= levels
    assert (abs(steps * grid.scale - weight) <= grid.scale * 0.501).all()


@given(WEIGHTS, st.sampled_from([4, 8]), st.sampled_from([32, 128]), st.booleans())
def test_a_weight_in_a_block_is_within_half_a_step(weight, bits, size, with_zero):
    found = blocks.rounded(weight, bits, size, with_zero)
    errors = (found.values - found.zero[:, None].astype("f")) * found.scale[:, None]
    errors = errors.reshape(-1, 3)[:64] - weight
    assert found.values.max() < 2**bits
    assert (abs(errors) <= found.scale.repeat(size, 0)[:64] * 0.501).all()


@given(WEIGHTS)
def test_an_fp8_weight_is_within_its_rounding(weight):
    values, grid = grids.to_fp8(weight, 1)
    assert (abs(values.astype("f") * grid.scale - weight) <= abs(weight) / 15.9 + grid.scale / 512).all()


@given(arrays(np.float64, 256, elements=st.integers(0, 1000).map(float)))
def test_entropy_keeps_at_least_as_many_bins_as_int8_has_levels(counts):
    assert 128 <= least_divergent(counts) <= 256


def test_a_runtime_without_conv_integer_for_int8_weights_gets_uint8_ones(build, monkeypatch):
    monkeypatch.setattr("pytest_gpt.backends.ort.dialect._loads", lambda model: False)
    source = with_weights("g (float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] y) { y = Conv (x, w) }", w=normal(4, 4, 3, 3))
    _, built, loss = build(source, "-precision=int8", {"x": normal(1, 4, 8, 8, seed=1)}, {})
    (convolution,) = [node for node in built.graph.node if node.op_type == "ConvInteger"]
    assert graph.weights(built.graph)[convolution.input[1]].data_type == TensorProto.UINT8
    assert 0 < loss < 1e-3


@pytest.mark.parametrize("route", [DYNAMIC, STATIC])
def test_a_fused_matmul_converts(build, route):
    source = with_weights(
        f"{HEAD} {{ y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, w) }}", w=batch(1, 32)
    )
    source.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    engine, built, _ = build(source, route, {"x": batch(0, 32)}, {})
    assert (engine.notes, operators(built)["MatMulInteger"]) == ([], 1)
    (found,) = onnxruntime.InferenceSession(engine.paths[0]).run(None, {"x": batch(0, 32)})
    np.testing.assert_allclose(found, batch(0, 32) @ batch(1, 32).T / 2, atol=0.3)


@pytest.mark.parametrize(
    ("node", "operator"),
    [
        ('y = Einsum <equation = "sbi,io->bso"> (x, w)', "Einsum"),
        ('y = Einsum <equation = "sbi,bi->sbi"> (x, w)', "Einsum"),
        ("all, y = GRU <hidden_size = 4> (x, gates, gates)", "GRU"),
    ],
)
def test_a_layer_that_cannot_be_quantised_is_named(build, node, operator):
    text = f"g (float[4, 4, 4] x) => (float[a, b, c] y) {{ {node} }}"
    source = with_weights(text, w=normal(4, 4), gates=normal(1, 12, 4))
    engine, _, loss = build(source, DYNAMIC, {"x": normal(4, 4, 4)}, {})
    assert engine.notes[-1] == f"1 node not in int8 ({operator}_0): there is no int8 for this form of {operator}"
    assert loss < 1e-9


def test_dynamic_int8_can_leave_convolutions_alone(build):
    text = "g (float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] y) { c = Conv (x, w)  y = MatMul (c, v) }"
    source = with_weights(text, w=normal(4, 4, 3, 3), v=normal(6, 6))
    engine, built, _ = build(source, f"{DYNAMIC} -int8:convolutions=off", {"x": normal(1, 4, 8, 8, seed=1)}, {})
    assert (engine.notes, operators(built)["Conv"], operators(built)["MatMulInteger"]) == ([], 1, 1)
