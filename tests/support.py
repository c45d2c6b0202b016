"""Tiny models, and a user's project to run them in."""

import collections
import json
import textwrap

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.store.pin_json import _seal

import warm

ONE_THREAD = "-ort:intra_op_num_threads=1"
WIDTH = 32


def model_of(nodes, inputs, outputs, weights=None, opset=17):
    """`inputs` and `outputs` map names to (type, shape)."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_tensor_value_info(name, *kind) for name, kind in outputs.items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def parsed(text, opset=17):
    """A model from ONNX's text syntax. Its nodes have no names."""
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]>\n{text}')


def mlp(seed=0, scale=1.0, delay=0):
    """Two Gemms, named /first/Gemm and /second/Gemm. Each unit of `delay` adds about 0.1 ms and changes no output."""
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.2, (WIDTH, WIDTH)).astype("f") for name in ("w1", "w2")}
    weights["w2"] *= np.float32(scale)
    weights["b"] = np.zeros(WIDTH, "f")
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b"], ["h"], "/first/Gemm", transB=1),
        helper.make_node("Tanh", ["h"], ["t0"], "/first/Tanh"),
    ]
    if delay:
        weights |= {
            "up": np.eye(WIDTH, 512, dtype="f"),
            "same": np.eye(512, dtype="f"),
            "down": np.eye(512, WIDTH, dtype="f"),
        }
        for index, weight in enumerate(["up", *["same"] * delay, "down"]):
            nodes.append(helper.make_node("MatMul", [f"t{index}", weight], [f"t{index + 1}"], f"/delay/MatMul_{index}"))
    nodes.append(helper.make_node("Gemm", [nodes[-1].output[0], "w2", "b"], ["y"], "/second/Gemm"))
    kind = (TensorProto.FLOAT, ["batch", WIDTH])
    return model_of(nodes, {"x": kind}, {"y": kind}, weights)


def endless():
    """The signature of `mlp`, and a loop that does not end."""
    return parsed(f"""
        endless (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) <int64 n = {{9000000000000}}, bool go = {{1}}> {{
            y = Loop (n, go, x) <body = step (int64 i, bool c, float[batch, {WIDTH}] a)
                => (bool d, float[batch, {WIDTH}] b) {{ d = Identity (c)  b = Tanh (a) }}>
        }}""")


def runtime(name):
    """A backend in this process."""
    return Runtime(registry.find(name))


def batch(seed, rows=8):
    return np.random.default_rng(seed).normal(size=(rows, WIDTH)).astype("f")


class Run:
    """One run of pytest, with what --trt-json wrote."""

    def __init__(self, result, guards):
        self.result = result
        self.guards = guards
        self.text = "\n".join([*result.outlines, *result.errlines])

    @property
    def guard(self):
        (only,) = self.guards
        return only

    def says(self, *phrases):
        for phrase in phrases:
            assert phrase in self.text
        assert "Traceback" not in self.text
        assert "INTERNALERROR" not in self.text
        return self

    def passes(self, *phrases, count=1):
        self.result.assert_outcomes(passed=count)
        assert [guard["verdict"] for guard in self.guards] == ["ok"] * count
        return self.says(*phrases)

    def fails(self, verdict, *phrases):
        self.result.assert_outcomes(failed=1)
        assert (self.guard["verdict"], self.guard["outcome"]) == (verdict, "failed")
        assert "pytest_gpt/" not in self.text
        return self.says(*phrases)

    def skips(self, verdict, *phrases):
        self.result.assert_outcomes(skipped=1)
        assert (self.guard["verdict"], self.guard["outcome"]) == (verdict, "skipped")
        return self.says(*phrases)

    def statuses(self):
        return {trial["route"].replace(ONE_THREAD, "").strip(): trial["status"] for trial in self.guard["trials"]}


class Project:
    HEADER = "import numpy as np, pytest, support\nfrom pytest_gpt import Latency, Tolerance\n"

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        self.ini()
        self.model(mlp())
        (self.path / "data").mkdir()
        for index in range(4):
            self.sample(index, x=batch(index))
        self.declare()

    def ini(self, *lines):
        here = __file__.rpartition("support.py")[0]
        self.pytester.makeini("\n".join(["[pytest]", f"pythonpath = '{here}'", *lines]))

    def model(self, model, name="model.onnx", **options):
        onnx.save(model, self.path / name, **options)

    def sample(self, index, **arrays):
        np.savez(self.path / "data" / f"{index}.npz", **arrays)

    def marker(self, **keywords):
        """Each keyword is Python source; None leaves it out. Equal engines cannot miss this wide margin."""
        defaults = {
            "model": '"model.onnx"',
            "data": '"data"',
            "tolerance": 'Tolerance("cos", 0.01)',
            "latency": "Latency(max_regression=1.0)",
            "routes": repr(ONE_THREAD),
            "backend": '"onnxruntime"',
        }
        arguments = ", ".join(f"{key}={value}" for key, value in {**defaults, **keywords}.items() if value is not None)
        return f"pytest.mark.trt_tune({arguments})"

    def declare(self, body="pass", prelude="", arguments="trt_engine, trt_result", **keywords):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        self.source(f"{textwrap.dedent(prelude)}\n@{self.marker(**keywords)}\ndef test_model({arguments}):\n{body}\n")

    def source(self, text):
        (self.path / "test_guard.py").write_text(self.HEADER + textwrap.dedent(text), encoding="utf-8")

    def run(self, *flags, subprocess=False):
        record = self.path / "record.json"
        record.unlink(missing_ok=True)
        runner = self.pytester.runpytest_subprocess if subprocess else self.pytester.runpytest_inprocess
        with warm.worker_kept(self.path):
            result = runner(*flags, f"--trt-json={record}", "-p", "no:hypothesispytest", "--assert=plain")
        return Run(result, json.loads(record.read_text())["guards"] if record.exists() else [])

    def pinned(self, **keywords):
        self.declare(**keywords)
        return self.run("--trt-update").passes("1 pin written")

    @property
    def pin_path(self):
        (path,) = self.path.glob("trt_pins/*.json")
        return path

    @property
    def pin(self):
        return json.loads(self.pin_path.read_text(encoding="utf-8"))

    @property
    def engine_path(self):
        return self.path / "trt_pins" / "engines" / self.pin["engine"][0]["file"]

    def edit_pin(self, platform=None, **fields):
        pin = {**self.pin, **fields}
        pin["matched"]["platform"].update(platform or {})
        self.pin_path.write_text(json.dumps({**pin, "seal": _seal(pin)}))

    def stored(self):
        """Every byte under trt_pins/."""
        return {
            path.relative_to(self.path): path.read_bytes() for path in self.path.glob("trt_pins/**/*") if path.is_file()
        }


def install(folder, package, source, **backends):
    """Lay out a package in `folder` as pip would, with these entry points. Put the folder on the path to use it."""
    (folder / f"{package}-1.0.dist-info").mkdir(parents=True, exist_ok=True)
    (folder / f"{package}.py").write_text(textwrap.dedent(source))
    (folder / f"{package}-1.0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    points = "".join(f"{name} = {package}:{kind}\n" for name, kind in backends.items())
    (folder / f"{package}-1.0.dist-info/entry_points.txt").write_text(f"[pytest_gpt.backends]\n{points}")


MLP_GROUPS = {"first": ["/first/Gemm", "/first/Tanh"], "second": ["/second/Gemm"]}


def operators(model):
    return collections.Counter(node.op_type for node in model.graph.node)


def narrow_lacking():
    """A graph with operators that TensorRT cannot build in bf16 or in fp16, and a sample."""
    model = parsed("""g (float[1, 1, 4, 4] image) => (float[1, 1, 5, 5] y) <float[1, 1, 2, 2] w = {1, 2, -1, 1}> {
        a = HardSwish (image)  b = MeanVarianceNormalization (a)
        c = ConvTranspose (b, w)  y = Tanh (c) }""")
    return model, {"image": batch(0)[:4, :4].reshape(1, 1, 4, 4)}
