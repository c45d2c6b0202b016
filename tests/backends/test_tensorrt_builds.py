"""What needs no GPU: real parses and builds with TensorRT-RTX, and build routes against a double."""

import ast
import dataclasses
import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.backends.trt import busy_shapes, knobs, library, named_axes
from pytest_gpt.backends.trt.backend import TrtBackend
from pytest_gpt.backends.trt.layout import Layout
from pytest_gpt.cli import tiny_models
from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Span
from pytest_gpt.core.job import Job
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import Route
from pytest_gpt.guard.expression import check_terms
from pytest_gpt.search.space import Space
from pytest_gpt.store.arrays import write_archive

from support import batch, mlp, model_of, narrow_lacking, parsed, runtime

DATABASE = json.dumps(
    {
        "tuner_options": [
            {"option": "-tile", "allowed_values": "-tile=[0| 1 |2]", "default_value": "1", "help": "Tile mode."},
            {"option": "-gen:pad", "allowed_values": "-gen:pad=int32_t", "default_value": "0", "help": "Padding."},
            {"option": "-depth", "allowed_values": "-depth=[1|...|9]", "default_value": "4", "help": "Depth."},
            {"help": "No option."},
        ]
    }
)
PLATFORM = Platform("tensorrt", "tensorrt-gpu", "tensorrt_rtx 1.7", "GPU")


@pytest.fixture(scope="module")
def rtx():
    if library.installed() != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU, and it is not the installed TensorRT")
    return library.current()


@pytest.fixture
def build(rtx, tmp_path, tmp_path_factory):
    def build(model, route="", samples=None, plugins=(), spans=None):
        folder = tmp_path_factory.mktemp("build")
        onnx.save(model, folder / "source.onnx")
        write_archive(folder / "data.zip", ((str(n), s) for n, s in enumerate(samples or [{"x": batch(0)}])))
        groups, spans = {"first": ["/first/Gemm"]}, spans or {"x": Span([1, 32], [8, 32], [16, 32])}
        job = Job(
            folder / "source.onnx",
            Route.parse(route),
            groups,
            spans,
            [folder / "data.zip"],
            folder,
            tmp_path,
            plugins,
        )
        return runtime("tensorrt").build(job)

    return build


def config_of(rtx):
    return rtx.trt.Builder(rtx.logger).create_builder_config()


def test_each_precision_builds_another_engine(build):
    texts = ["", "-precision=fp16", "-precision=bf16", "-precision=int8", "-precision=bf16 -precision:first=int8"]
    engines = [build(mlp(), text) for text in texts]
    assert len({engine.identity for engine in engines}) == len(texts)
    assert not any(engine.notes for engine in engines)
    assert engines[3].recipe["-int8:mode"] == "static"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_full_tensorrts_builds_share_a_timing_cache_only_with_equal_builder_knobs(
    build, rtx, tmp_path, monkeypatch
):
    """Through the same calls in TensorRT-RTX, which takes them and gains nothing."""
    monkeypatch.setattr(rtx, "is_rtx", False)
    counts = []
    for route in ("", "-precision=fp16 -builder:TF32=true -cuda:graph=on", "-builder:TF32=off"):
        engine = build(mlp(), route)
        counts.append(sum(bool(path.read_bytes()) for path in tmp_path.glob("*.cache")))
    assert counts == [1, 1, 2]
    assert engine.size == engine.paths[0].stat().st_size
    kept = (tmp_path / engine.names[-1]).rename(tmp_path / "kept")
    engine.share_caches(tmp_path)
    assert (tmp_path / engine.names[-1]).read_bytes() == kept.read_bytes()
    (tmp_path / engine.names[-1]).write_bytes(b"of another version")
    assert build(mlp(), route).paths[-1].read_bytes() == kept.read_bytes()


def test_a_dynamic_input_can_be_an_output_too(build):
    assert build(parsed("g (float[n, 32] x) => (float[n, 32] x, float[n, 32] y) { y = Neg (x) }")).size


@pytest.mark.parametrize(
    ("strides", "vectorized", "width", "arranged"),
    [
        ((20, 1, 5, 1), 1, 8, lambda a: np.pad(a, [(0, 0), (0, 5), (0, 0), (0, 0)]).transpose(0, 2, 3, 1)),
        ((40, 20, 5, 1), 1, 2, lambda a: np.moveaxis(np.insert(a, 3, 0, 1).reshape(2, 2, 2, 4, 5), 2, -1)),
        ((60, 1, 15, 3), -1, 1, lambda a: a.transpose(0, 2, 3, 1)),
    ],
    ids=["HWC8", "CHW2", "HWC"],
)
def test_padded_and_transposed_formats(strides, vectorized, width, arranged):
    array = np.arange(1.0, 121).reshape(2, 3, 4, 5)
    layout = Layout(array.shape, strides, vectorized, width)
    assert layout.packed(array).tolist() == arranged(array).ravel().tolist()
    assert layout.unpacked(layout.packed(array)).tolist() == array.tolist()
    assert Layout((0, 3, 4, 5), strides, vectorized, width).packed(array[:0]).size == 0


def test_trtexecs_flags_become_knobs_that_tensorrt_takes(rtx):
    command = """trtexec --onnx=m.onnx --noTF32 --builderOptimizationLevel=5 --avgTiming=4 --maxAuxStreams=0
        --maxTactics=-1 --tilingOptimizationLevel=2 --sparsity=force --memPoolSize=workspace:1.5G,tacticSharedMem:48K
        --vc --noCudaGraph"""
    flags = TrtBackend.tuner_flags(command.split())
    assert str(Route(flags.built)).replace("-builder:", "") == (
        "TF32=off builder_optimization_level=5 avg_timing_iterations=4 max_aux_streams=0 "
        "tiling_optimization_level=MODERATE SPARSE_WEIGHTS=on WORKSPACE=1536"
    )
    assert flags.unknown == ["--sparsity=force", "--memPoolSize=tacticSharedMem:48K", "--vc"]
    assert flags.timed == {"-cuda:graph": "off"}
    routes.check(routes.fixed_terms(flags.built | flags.timed), TrtBackend().knobs(), "tensorrt")


def test_a_cuda_graph_is_another_engine_and_the_plan_stays_a_plain_plan(build):
    assert [path.suffix for path in build(mlp(), "-cuda:graph=on").paths] == [".engine", ".json"]
    assert [path.suffix for path in build(mlp(), "-cuda:graph=off").paths] == [".engine"]


def test_a_shape_tensor_gets_the_range_of_the_samples_values(build):
    model = parsed("g (float[1, 1] v, int64[2] size) => (float[a, b] y) { y = Expand (v, size) }")
    engines = [build(model, samples=[{"size": np.array(size)} for size in ([2, 3], last)]) for last in ([5, 1], [9, 9])]
    assert engines[0].identity != engines[1].identity


@pytest.mark.parametrize(
    ("rows", "count", "busy"),
    [
        ([1, 16, 8, 4], 2, [8, 16]),
        ([2, 2, 2, 4, 1], 1, [2]),
        ([1, 16], 3, [16]),
        ([16], 3, [16]),
        ([1, 16], 0, []),
    ],
    ids=["the usual and the largest", "the most work", "one is left to check the general profile", "one shape", "off"],
)
def test_busy_shapes_are_the_samples_own(tmp_path, rows, count, busy):
    write_archive(tmp_path / "data.zip", ((str(n), {"x": batch(n, size)}) for n, size in enumerate(rows)))
    spans = {"x": Span([1, 32], [8, 32], [16, 32])}
    job = Job(tmp_path, {"-shapes:busy": str(count)}, {}, spans, [tmp_path / "data.zip"], tmp_path, tmp_path)
    assert busy_shapes.spans_of(job, spans) == [{"x": Span(*[[size, 32]] * 3)} for size in busy]
    assert bool(job.notes) == (len(rows) == 1)


def test_shapes_for_one_input_hold_for_another_with_the_same_axis_names(build):
    tiny = tiny_models.AWKWARD["shapes= for one of two inputs"]
    assert build(tiny.proto(), samples=tiny.samples, spans=tiny.spans()).size


@pytest.mark.parametrize("declared", [Span([1, 32], [4, 32], [8, 32]), Span([2, 32], [3, 32], [3, 32])])
def test_a_named_axis_gets_the_declared_range_and_another_keeps_its_own(tmp_path, declared):
    names = {"mask": ["n", ""], "ids": ["n", ""], "other": ["m", ""]}
    write_archive(tmp_path / "data.zip", [("0", dict.fromkeys(names, batch(0, 2)))])
    of_samples = Span([2, 32], [2, 32], [3, 32])
    spans = {"mask": of_samples, "ids": declared, "other": of_samples}
    assert named_axes.fitted(spans, names, [tmp_path / "data.zip"]) == {**spans, "mask": declared}


@pytest.mark.parametrize("takes_fp16_scales", [True, False])
def test_casts_part_a_convolution_from_its_neighbours_only_where_scales_cannot_be_fp16(
    build, rtx, monkeypatch, takes_fp16_scales
):
    monkeypatch.setattr(rtx, "takes_fp16_scales", takes_fp16_scales)
    tiny = tiny_models.NETWORK
    first = tiny.weights["first"].copy()
    first[0] *= 1e-7  # Its scale is below the least fp16.
    model = dataclasses.replace(tiny, weights={**tiny.weights, "first": first}).proto()
    engine = build(model, "-precision=int8 -precision:rest=fp16", tiny.samples, spans=tiny.spans())
    graph = onnx.load(engine.paths[0].with_name("network.onnx")).graph
    casts = sum(node.op_type == "Cast" for node in graph.node)
    assert (casts == 2, engine.notes) == (takes_fp16_scales, [])
    scales = [onnx.numpy_helper.to_array(weight) for weight in graph.initializer if "/scale" in weight.name]
    assert all((scale > 0).all() for scale in scales)


def test_busy_shapes_make_another_plan(build):
    assert build(mlp(), "-shapes:busy=3").size > build(mlp()).size


def test_the_parsers_errors_are_in_the_message(build):
    model = mlp()
    model.graph.node[1].op_type = "NoSuchOperator"
    with pytest.raises(RuntimeError, match=r'cannot parse the model: node "/first/Tanh" \(NoSuchOperator\)'):
        build(model)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_plugin_library_is_loaded_before_the_parse(build, tmp_path):
    source = '#include <stdio.h>\n__attribute__((constructor)) void f(void) { fclose(fopen(PLACE, "w")); }\n'
    command = ["cc", "-shared", "-fPIC", f'-DPLACE="{tmp_path}/loaded"', "-xc", "-", "-o", tmp_path / "plugin.so"]
    subprocess.run(command, input=source, text=True, check=True)
    build(mlp(), plugins=[tmp_path / "plugin.so"])
    assert (tmp_path / "loaded").exists()


def test_every_builder_knob_reaches_a_real_config(rtx):
    offered = TrtBackend().knobs()
    route = Route.parse("""
        -builder:builder_optimization_level=5 -builder:avg_timing_iterations=2 -builder:max_aux_streams=0
        -builder:max_num_tactics=9 -builder:l2_limit_for_tiling=4096 -builder:tiling_optimization_level=FAST
        -builder:profiling_verbosity=DETAILED
        -builder:TF32=0 -builder:SPARSE_WEIGHTS=on -builder:STRICT_NANS=on -builder:WORKSPACE=64""")
    assert route.keys() == {name for name in offered if name.startswith("-builder:")}
    routes.check(routes.fixed_terms(route), offered, "tensorrt")
    config = config_of(rtx)
    knobs.apply(rtx, config, route, offered)
    after = knobs.offered(rtx, config)
    assert all(after[name].default == offered[name].meaning(route[name]) for name in route if "WORKSPACE" not in name)
    assert config.get_memory_pool_limit(rtx.trt.MemoryPoolType.WORKSPACE) == 64 << 20


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("-tile=2", "no database of build routes"),
        ("-int8:mode=dynamic", "does not take"),
        ("-ort:x=1", "belongs to onnxruntime"),
    ],
)
def test_a_knob_that_would_be_ignored_is_an_error(rtx, expression, words):
    with pytest.raises(Problem, match=words):
        check_terms(routes.parse(expression), TrtBackend().knobs(), PLATFORM, by_layer=True)


class TunerConfig:
    """A double for the two attributes that TensorRT 11.1 adds. Like the real setter, it reports no failure."""

    def __init__(self, real, deaf=False):
        self._real, self._deaf, self._route = real, deaf, ""

    def __getattr__(self, name):
        return getattr(self._real, name)

    @property
    def all_build_routes(self) -> str:
        return DATABASE

    @property
    def build_route(self) -> str:
        return self._route

    @build_route.setter
    def build_route(self, text):
        self._route = "" if self._deaf else text


def test_native_knobs_are_checked_defaulted_and_set_on_the_double(rtx):
    config = TunerConfig(config_of(rtx))
    offered = knobs.offered(rtx, config)
    terms = routes.parse("-tile=[0|2] -precision=fp16 -gen:pad=[8|16] -depth=7")
    check_terms(terms, offered, PLATFORM, by_layer=True)
    baseline = Space.of(terms, offered).baseline
    knobs.apply(rtx, config, baseline, offered)
    assert config.build_route == "-tile=1 -gen:pad=0 -depth=7"
    for expression, words in {"-tile=3": "does not take 3", "-tyle=1": "has no knob -tyle"}.items():
        with pytest.raises(Problem, match=words):
            check_terms(routes.parse(expression), offered, PLATFORM, by_layer=True)
    with pytest.raises(RuntimeError, match="did not take the build route"):
        knobs.apply(rtx, TunerConfig(config_of(rtx), deaf=True), baseline, offered)


@given(st.text("[]|. ab=", max_size=12))
def test_any_list_in_the_database_gives_trimmed_values(text):
    (knob,) = knobs.parse_database(json.dumps({"tuner_options": [{"option": "-a", "allowed_values": text}]})).values()
    assert all(value and value == value.strip() and value in text for value in knob.allowed)


@pytest.fixture(scope="module")
def full_bindings():
    """The bytes of NVIDIA's bindings for the full TensorRT, which cannot be imported without its libraries."""
    spec = importlib.util.find_spec("tensorrt_bindings")
    if spec is None:
        pytest.skip("tensorrt-cu13-bindings is not installed")
    return next(Path(spec.origin).parent.glob("tensorrt*.so")).read_bytes()


def test_the_double_has_the_names_and_types_of_nvidias_bindings(full_bindings):
    ours = {name: value for name, value in vars(TunerConfig).items() if isinstance(value, property)}
    assert len(ours) == 2
    for name, attribute in ours.items():
        kind, text = re.search(rb":ivar %b: :class:`(\w+)` (.*)" % name.encode(), full_bindings).groups()
        assert kind.decode() == attribute.fget.__annotations__["return"].__name__
        assert (b"Read-only" in text) == (attribute.fset is None)


def test_every_tensorrt_name_that_we_use_is_in_the_full_bindings_too(rtx, full_bindings):
    classes = [value for value in vars(rtx.trt).values() if isinstance(value, type)]
    theirs = {name for holder in (rtx.trt, *classes) for name in dir(holder) if not name.startswith("_")}
    trees = [ast.parse(path.read_text()) for path in Path(library.__file__).parent.glob("*.py")]
    used = theirs & {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used -= {"ctypes", "itemsize"}  # We use NumPy's.
    assert len(used) > 40
    only_for_rtx = {
        "create_runtime_cache",
        "set_runtime_cache",
        "deserialize",
        "DynamicShapesKernelSpecializationStrategy",
        "dynamic_shapes_kernel_specialization_strategy",
        "EAGER",
    }
    assert {name for name in used if name.encode() + b"\0" not in full_bindings} <= only_for_rtx


@pytest.mark.parametrize(("precision", "count"), [("fp16", "1 node"), ("bf16", "3 nodes")])
def test_an_operator_that_lacks_the_type_stays_with_a_note(build, precision, count):
    (note,) = build(narrow_lacking()[0], f"-precision={precision}").notes
    assert note.startswith(f"{count} not in {precision}")


@pytest.mark.parametrize("route", ["int8 -int8:smooth=0.5", "fp8", "int4"])
def test_few_bits_build_with_the_rest_in_fp16(build, route):
    weights = {"w": batch(1, 64).T.copy(), "v": batch(2, 64)}
    nodes = [onnx.helper.make_node("MatMul", pair, [made]) for pair, made in ((["x", "w"], "h"), (["h", "v"], "y"))]
    kind = (onnx.TensorProto.FLOAT, ["n", 32])
    engine = build(model_of(nodes, {"x": kind}, {"y": kind}, weights), f"-precision={route} -precision:rest=fp16")
    assert not [note for note in engine.notes if "unchanged" in note]


def test_an_attention_builds_where_there_is_no_fused_kernel(build):
    text = "g (float[n, 2, 3, 16] x) => (float[n, 2, 3, 16] y) { k = Tanh (x)  v = Relu (x)  y = Attention (x, k, v) }"
    spans = {"x": Span([1, 2, 3, 16], [1, 2, 3, 16], [8, 2, 3, 16])}
    assert build(parsed(text, opset=23), samples=[{"x": np.ones((1, 2, 3, 16), "f")}], spans=spans).size > 0
