"""AOTInductor. A real package takes half a minute on a CPU, so those tests wait for PYTEST_GPT_BUILD_PACKAGES."""

import dataclasses
import importlib.util
import os
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.backends import cpu, machine
from pytest_gpt.backends.inductor import knobs, undocumented
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Span
from pytest_gpt.core.job import Job
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import Route
from pytest_gpt.serving import export
from pytest_gpt.testing import BackendContract

from support import batch, runtime

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
more_packages = pytest.mark.skipif(
    os.environ.get("PYTEST_GPT_BUILD_PACKAGES") != "all", reason="set PYTEST_GPT_BUILD_PACKAGES=all"
)


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="module", params=["inductor-cpu", "inductor-cuda"])
def backend(request):
    if not os.environ.get("PYTEST_GPT_BUILD_PACKAGES"):
        pytest.skip("set PYTEST_GPT_BUILD_PACKAGES=1 to build real packages")
    try:
        return runtime(request.param).device().platform.backend
    except Unavailable as error:
        pytest.skip(f"{request.param} is not available: {error}")


def dense(torch):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(inplace=True), torch.nn.Linear(32, 8)).eval()


def exported(torch):
    """As a guard exports a module."""

    class ByName(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = dense(torch)

        def forward(self, tensors):
            return {"y": self.inner(tensors["x"])}

    rows = {"x": {0: torch.export.Dim.DYNAMIC}}
    return torch.export.export(ByName(), ({"x": torch.from_numpy(batch(0))},), dynamic_shapes=(rows,))


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_knobs_are_the_installed_pytorchs_and_each_marked_value_has_its_type(torch, kind):
    offered = knobs.offered(kind)
    marked = {name: knob for name, knob in offered.items() if knob.native and knob.promising}
    assert len(marked) >= 40
    route = {name: knob.promising[0] for name, knob in marked.items()}
    routes.check(routes.fixed_terms(route), offered, kind)
    configs = knobs.configs(route | {"-inductor:dce": offered["-inductor:dce"].default}, offered)
    assert [f"-inductor:{name}" for name in configs] == list(marked)
    assert (configs["freezing"], configs["pattern_matcher"], configs["max_fusion_size"]) == (True, False, 16)
    for wrong in ("freezing=yes", "max_fusion_size=many", "frozen=on", "aot_inductor.output_path=a"):
        with pytest.raises(routes.BadRoute):
            routes.check(routes.parse(f"-inductor:{wrong}"), offered, kind)


def test_a_module_can_keep_its_precision_and_the_others_weights_shrink(torch):
    from pytest_gpt.backends.inductor import precision

    program, x = exported(torch), torch.from_numpy(batch(1, 3))
    assert precision.convert(program, "bf16", {"0": "fp32", "1": "fp16"}) == {"", "0"}
    program.validate()
    kinds = {name: weight.dtype for name, weight in program.state_dict.items() if name.endswith("weight")}
    assert kinds == {"inner.0.weight": torch.float32, "inner.2.weight": torch.bfloat16}
    y = program.module()({"x": x})["y"]
    assert y.dtype is torch.float32
    assert 1e-5 < (y - dense(torch)(x)).abs().max() < 0.05


def test_a_product_stays_in_fp32_where_the_module_turns_autocast_off(torch):
    from pytest_gpt.backends.inductor import precision

    class Angles(torch.nn.Module):
        @torch.no_grad()
        def forward(self, positions, frequencies):
            with torch.autocast("cpu", enabled=False):
                spared = positions @ frequencies
            return spared, positions @ frequencies

    given = torch.arange(1001.0, 1005)[:, None], torch.ones(1, 2)
    program = torch.export.export(Angles(), given)
    precision.convert(program, "bf16", {})
    spared, lowered = program.module()(*given)
    assert (spared[:, 0].tolist(), lowered[:, 0].tolist()) == ([1001, 1002, 1003, 1004], [1000, 1000, 1004, 1004])


@pytest.mark.parametrize(
    ("architecture", "instructions", "march"),
    [("x86_64", "avx512_vnni", "x86-64-v3"), ("x86_64", "", ""), ("aarch64", "sve", "")],
)
def test_a_package_is_compiled_for_its_target_and_not_for_this_very_cpu(
    torch, monkeypatch, architecture, instructions, march
):
    from torch._inductor import config

    from pytest_gpt.backends.inductor import builder

    if getattr(config.cpp, "march", "") is not None:
        pytest.skip("this PyTorch has no cpp.march, or the environment sets it")
    monkeypatch.setattr(builder, "cpu_architecture", lambda: architecture)
    monkeypatch.setattr(cpu, "instruction_set", lambda: instructions)
    assert builder._portable(None) == {"cpp.march": march}


@pytest.mark.parametrize(
    ("features", "bits", "ending"),
    [("asimddp", 0, "-asimddp"), ("sve", 256, "-sve"), ("sve", 512, "-sve_512"), ("sve sve2", 128, "-sve2_128")],
)
def test_a_target_tells_the_widths_of_sve_apart(monkeypatch, features, bits, ending):
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: {"Features": features})
    monkeypatch.setattr(cpu, "_sve_bits", lambda: bits)
    target = runtime("inductor-cpu").device().platform.target
    assert (target.endswith(ending), machine.has_device_of(target)) == (True, True)


def test_an_export_from_before_the_widths_loads_on_its_own_model_of_cpu_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: {"Features": "sve sve2", "CPU part": "0xd4f"})
    monkeypatch.setattr(cpu, "_sve_bits", lambda: 128)
    here = runtime("inductor-cpu").device().platform
    then = dataclasses.replace(here, target=here.target.replace("sve2_128", "sve"))
    monkeypatch.setattr(export, "ExportRuntime", lambda entry, pin, folder: runtime("inductor-cpu"))

    def start(platform):
        return export._start_runtime(SimpleNamespace(matched=SimpleNamespace(platform=platform)), tmp_path)

    assert start(then).device().platform == here
    with pytest.raises(Problem, match="and this is inductor-cpu"):
        start(dataclasses.replace(then, device="aarch64 part 0xd40 (sve)"))


def test_an_input_is_known_to_be_only_read_unless_the_program_writes_to_it_or_to_a_view_of_it(torch):
    from pytest_gpt.backends.inductor.builder import _only_read

    class Writing(torch.nn.Module):
        def forward(self, tensors):
            tensors["b"][0].relu_()
            return {"y": (tensors["a"] + tensors["b"] + tensors["c"]).relu_()}

    names = ["c", "b", "a"]
    program = torch.export.export(Writing(), ({name: torch.ones(2, 2) for name in names},))
    assert _only_read(program, names) == ["c", "a"]


def test_a_group_that_matches_no_module_is_told_the_modules_names(torch):
    keywords = {"data": {"x": batch(0)}, "tolerance": Tolerance("cos", 0.01), "routes": "-precision:a=[bf16]"}
    with pytest.raises(ValueError, match=r'(?s)"a" matches no module with the glob /0/\*.*modules +0, .*named_modules'):
        tune(model=dense(torch), groups={"a": "/0/*"}, backend="inductor-cpu", **keywords)


def test_a_missing_compiler_is_named(tmp_path, monkeypatch, torch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Problem, match=r"needs a C\+\+ compiler, and \S+ was not found"):
        runtime("inductor-cpu").build(Job(tmp_path / "model.pt2", {}, {}, {}, [], tmp_path, tmp_path))


def test_a_pytorch_that_lacks_what_we_use_is_named(torch, tmp_path, monkeypatch):
    monkeypatch.delattr("torch._inductor.utils.fresh_cache")
    with pytest.raises(Unavailable, match="has no fresh_cache; install a PyTorch from"), ExitStack() as stack:
        stack.enter_context(undocumented.empty_caches(tmp_path, tmp_path))


def test_code_is_equal_whatever_its_folder_and_its_names_for_sizes(tmp_path):
    def code(names=(0, 0), rows=8, folder="/tmp/a", flag="-O1", kernel=b"1", suffix="cpp"):
        lines = [f"    static constexpr int64_t int_array_{name}[] = {{{rows}L, 1L}};" for name in set(names)]
        lines += [f"    view(int_array_{names[0]}, int_array_{names[1]});", f"// g++ {folder}/main.cpp {flag}"]
        with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
            archive.writestr(f"main.{suffix}", "\n".join(lines))
            archive.writestr("kernel.cubin", kernel)
        return undocumented.generated_code(tmp_path / "model.pt2")

    assert code() == code(names=(1, 12), folder="/var/b_2")
    assert code() not in (code(rows=9), code(flag="-O2"), code(kernel=b"2"))
    assert code(suffix="so") == []


def test_a_route_leaves_no_trace_in_the_next_and_equal_code_is_one_engine(backend, torch, tmp_path):
    """The route between the two packages ends in the C++ compiler."""
    # On a GPU each build would time its kernels, and might choose other block sizes.
    fixed = "-inductor:triton.autotune_pointwise=off"
    result = tune(
        model=dense(torch),
        data=[{"input": batch(rows, rows)} for rows in (1, 8, 16)],
        tolerance=Tolerance("lInf", 1e-4),
        backend=backend,
        routes=f"{fixed} -inductor:dce=[off|on] -inductor:aot_inductor.compile_wrapper_opt_level=[O1|no-such-flag]",
        search="fast",
    )
    _, broken, again = result.trials
    assert (broken.status, again.status) == ("crashed", "ok")
    assert "the C++ compiler failed" in broken.message
    assert again.message.startswith("the same engine as")
    result.export(tmp_path / "export")
    with load(tmp_path / "export") as engine:
        (y,) = engine({"input": batch(0, 3)}).values()
        np.testing.assert_allclose(y, dense(torch)(torch.from_numpy(batch(0, 3))).detach().numpy(), atol=1e-4)


@more_packages
def test_a_frozen_package_in_low_precision_takes_each_shape_of_its_range(backend, torch, tmp_path):
    torch.export.save(exported(torch), tmp_path / "model.pt2")
    graph = " -cuda:graph=on" if backend == "inductor-cuda" else ""
    route, started = Route.parse(f"-precision=bf16 -inductor:freezing=on{graph}"), runtime(backend)
    spans = {"x": Span([1, 32], [8, 32], [16, 32])}
    (folder := tmp_path / "job").mkdir()
    engine = started.build(Job(tmp_path / "model.pt2", route, {}, spans, [], folder, tmp_path))
    with ExitStack() as stack:
        runner = started.load(engine, [], stack)
        timer = runner.timer({"x": batch(0)})
        for seed, rows in enumerate((8, 1, 16, 8)):
            expected = dense(torch)(torch.from_numpy(batch(seed, rows))).detach().numpy()
            assert 1e-5 < np.abs(runner({"x": batch(seed, rows)})["y"] - expected).max() < 0.05
            assert timer().ms > 0
        with pytest.raises(ValueError, match="Widen shapes="):
            runner({"x": batch(0, 17)})


@more_packages
def test_a_package_that_the_user_built_is_checked_and_exported(backend, torch, tmp_path):
    class Two(torch.nn.Module):
        def forward(self, a, b, *, scale):
            return a - b, {"scaled": a * scale}

    sample = {name: batch(seed) for seed, name in enumerate(["scale", "b", "a"])}
    a, b, scale = (torch.from_numpy(sample[name]).to(backend.partition("-")[2]) for name in ("a", "b", "scale"))
    path = str(tmp_path / "own.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.export(Two(), (a, b), {"scale": scale}), package_path=path)
    result = tune(model=Two(), engine=path, data=sample, tolerance=Tolerance("lInf", 1e-5), backend=backend)
    result.export(tmp_path / "export")
    with load(tmp_path / "export") as engine:
        assert engine(sample)["output_0"].tolist() == (a - b).tolist()
        with pytest.raises(ValueError, match="shape"):
            engine({name: array[:1] for name, array in sample.items()})


@more_packages
class TestInductorCpu(BackendContract):
    backend = "inductor-cpu"
