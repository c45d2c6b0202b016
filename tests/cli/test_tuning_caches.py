import contextlib
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import cli
from pytest_gpt.backends.trt.backend import TrtBackend
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import Knob
from pytest_gpt.guard.modes import UPDATE
from pytest_gpt.guard.settings import Import
from pytest_gpt.store import tuning_cache

from fake import FakeBackend, engine_file
from support import ONE_THREAD, mlp

HEADER = {
    "accuracy_algorithm": "L1",
    "accuracy_parameter": {"epsilon": 0.25},
    "tuning_expr": "-a=[1|2|3]",
    "files": None,
}


def row(route, ms, message="", crash=False, loss=0.01):
    return {
        "iter": 0,
        "build_route": route,
        "crash": crash,
        "error_message": message,
        "accuracy_loss": {"y": loss},
        "gpu_time": ms,
    }


def lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_show_finds_the_winner_of_a_trtexec_cache(tmp_path, capsys, encoding):
    rows = [
        row("-a=1", 2.4),
        row("-a=2", 1.9, "child exited"),
        row("-a=3", None, crash=True),
        row("-a=1", 2.2),
        row("-a=4", 2.2),
    ]
    (tmp_path / "cache").write_text((lines(HEADER, *rows) + '\n{"iter": 5, "bui').replace("\n", "\r\n"), encoding)
    assert cli.main(["show", str(tmp_path / "cache")]) == 0
    assert "winner    -a=1 at 2.2 ms" in capsys.readouterr().out
    cli.main(["show", str(tmp_path / "cache"), "--json"])
    shown = json.loads(capsys.readouterr().out)["tuning_cache"]["rows"]
    assert [(r["status"], r["winner"]) for r in shown] == [
        ("ok", False),
        ("inaccurate", False),
        ("crashed", False),
        ("ok", True),
        ("ok", False),
    ]


def test_torch_tensorrts_dialect():
    header = {**HEADER, "partition_key": "abc", "accuracy_parameter": {"epsilon": None}}
    cache = tuning_cache.parse(lines(header, row("-a=1", None, loss=float("nan")), row("-a=2", 3)), "cache")
    assert ([r.status for r in cache.rows], cache.threshold, cache.partition) == (["inaccurate", "ok"], None, "abc")


values = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3) | st.just({}) | st.just([])


@given(st.lists(st.dictionaries(st.sampled_from([*HEADER, "argv", *row("", 0)]), values), min_size=1, max_size=3))
def test_any_fields_are_read_or_refused(changes):
    with contextlib.suppress(Problem):
        cache = tuning_cache.parse(
            lines({**HEADER, **changes[0]}, *({**row("-a=1", 1), **c} for c in changes[1:])), "c"
        )
        assert cache.winner is None or cache.winner.ms > 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "line 1 is no header"),
        (lines(HEADER) + "oops\n" + lines(row("-a=1", 1)), "line 2 is not JSON"),
        (lines(HEADER, {}), "line 2 has no"),
    ],
)
def test_a_bad_cache_is_explained(tmp_path, capsys, content, words):
    (tmp_path / "cache").write_text(content)
    assert cli.main(["show", str(tmp_path / "cache")]) == 2
    assert words in capsys.readouterr().err


def test_knobs(capsys):
    assert cli.main(["knobs", "--backend=onnxruntime"]) == 0
    assert "-precision=[fp32|fp16|bf16|int8|fp8|int4|block8]  (default fp32)" in capsys.readouterr().out
    assert cli.main(["knobs", "int8:mode", "--backend=onnxruntime", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["knobs"]["-int8:mode"]["values"] == ["dynamic", "static"]
    assert cli.main(["knobs", "nothing", "--backend=onnxruntime"]) == 2


def test_an_exported_sweep_imports_as_a_pin_only_if_its_engine_passes(project):
    def command(*arguments):
        result = project.pytester.run(sys.executable, "-m", "pytest_gpt", *map(str, arguments))
        text = result.stdout.str() + result.stderr.str()
        assert "Traceback" not in text
        return result.ret, text

    project.model(mlp(delay=8))
    project.model(mlp(), "fast.onnx")
    project.model(mlp(seed=1), "wrong.onnx")
    models = '{name: name + ".onnx" for name in ("model", "fast", "wrong")}'
    project.declare(model=models, routes=repr(f"{ONE_THREAD} -model=[model|fast|wrong]"))
    project.run("--trt-tune", "--trt-keep-engines=kept", "--trt-tuning-cache=caches").passes()
    (cache,) = project.path.glob("caches/*.jsonl")
    header, _, _, wrong = map(json.loads, cache.read_text().splitlines())
    assert (header["accuracy_algorithm"], header["accuracy_parameter"]["epsilon"]) == ("Cosine", 0.01)
    assert (wrong["iter"], wrong["crash"], wrong["accuracy_loss"]["y"] > 0.5, wrong["gpu_time"] > 0) == (
        2,
        False,
        True,
        True,
    )
    _, good, bad = sorted(project.path.glob("kept/*/*.onnx"))

    status, text = command("import", cache, "test_guard.py", "--engine", bad)
    assert (status, "inaccurate" in text, project.stored()) == (1, True, {})
    assert command("import", cache, "test_guard.py", "--engine", good)[0] == 0
    assert (project.engine_path.read_bytes(), len(project.pin["trials"])) == (good.read_bytes(), 3)
    assert "-model=fast" in command("show", project.pin_path)[1]
    project.run().passes()
    project.declare(model=models)
    assert "do not include the winner" in command("import", cache, "test_guard.py", "--engine", good)[1]


@pytest.fixture
def imported(lab, monkeypatch):
    """Imports a cache on the scripted backend, which reads the command line as the TensorRT backend does."""
    for name in ("tuner_flags", "run_settings"):
        monkeypatch.setattr(FakeBackend, name, getattr(TrtBackend, name))
    lab.script.knobs |= {"-builder:TF32": Knob.switch(True, ""), "-cuda:graph": Knob.switch(False, "")}

    def run(routes, *flags):
        header = {**HEADER, "tuning_expr": "-tile=[0|2]", "argv": ["trtexec", *flags]}
        (lab.path / "cache").write_text(lines(header, row("-tile=2", 1)))
        lab.declare(routes=routes)
        return lab.run(UPDATE, imported=Import(lab.path / "cache", engine_file(lab.path / "plan")))

    return run


@pytest.mark.parametrize(
    ("more", "flags", "route", "files"),
    [
        ("", [], "", 1),
        ("-builder:TF32=on", [], "-builder:TF32=on", 1),
        ("-builder:TF32=0", ["--noTF32"], "-builder:TF32=0", 1),
        ("-cuda:graph=on", ["--noCudaGraph"], "-cuda:graph=on", 2),
        ("-cuda:graph=off", [], "-cuda:graph=off", 1),
        ("-cuda:graph=[off|on]", [], "-cuda:graph=on", 2),
        ("-cuda:graph=[off|on]", ["--noCudaGraph"], "-cuda:graph=off", 1),
    ],
)
def test_an_imported_route_has_trtexecs_flags_and_the_markers_cuda_graph(lab, imported, more, flags, route, files):
    imported(f"-tile=[0|2] {more}", *flags).passes()
    assert (lab.pin.route, len(lab.pin.engine)) == (f"-tile=2 {route}".strip(), files)


def test_an_engine_that_cannot_be_captured_is_imported_as_trtexec_ran_it(lab, imported, monkeypatch):
    load = FakeBackend.load

    def load_without_a_graph(self, files):
        if len(files) > 1:
            raise ValueError("an output's shape depends on the data")
        return load(self, files)

    monkeypatch.setattr(FakeBackend, "load", load_without_a_graph)
    imported("-tile=[0|2] -cuda:graph=on").fails("invalid", "depends on the data")
    imported("-tile=[0|2] -cuda:graph=[off|on]").passes()
    assert (lab.pin.route, len(lab.pin.engine)) == ("-tile=2 -cuda:graph=off", 1)


def test_a_flag_that_a_replay_would_lose_is_refused_or_named(imported):
    imported("-tile=[0|2]", "--noTF32").fails("invalid", "routes='-tile=[0|2] -builder:TF32=off'")
    imported("-tile=[0|2] -builder:TF32=off").fails("invalid", "do not include the winner -tile=2,")
    imported("-tile=[0|2]", "--tacticSources=-CUDNN").passes("with --tacticSources=-CUDNN, for which there is no knob")
