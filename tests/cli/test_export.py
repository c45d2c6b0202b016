"""`pytest-gpt export` ships only a pin that still stands for its guard."""

import pytest

from pytest_gpt.store.names import folder_name

from store.helpers import command
from support import batch, mlp

FIXTURE = """
@pytest.fixture
def trt_tolerance(): return Tolerance("cos", {limit})
"""


def refused(project, *phrases):
    text = command("export", "test_model", "out", status=1)
    for phrase in ("nothing was exported", "--allow-stale", *phrases):
        assert phrase in text
    assert not (project.path / "out").exists()


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda project: project.model(mlp(seed=1)), "is stale: model (model.onnx) changed"),
        (lambda project: project.sample(9, x=batch(9)), "4 -> 5 samples"),
        (lambda project: project.declare(tolerance=None, prelude=FIXTURE.format(limit=0.001)), "cos < 0.001"),
        (lambda project: project.source("def test_model(): pass"), "lost the marker"),
        (lambda project: project.source(""), "pytest does not collect it"),
        (lambda project: project.source("import not_installed"), "No module named 'not_installed'"),
    ],
)
def test_a_stale_pin_ships_only_on_request(project, edit, phrase):
    project.pinned()
    edit(project)
    refused(project, phrase)
    assert "Warning" in command("export", "test_model", "out", "--allow-stale")


def test_older_bytes_than_today_s_engine_do_not_ship(project):
    project.model(mlp(), "built.onnx")
    project.pinned(engine='lambda: "built.onnx"', routes=None, latency="Latency(9)")
    project.model(mlp(scale=1.0001), "built.onnx")
    project.run().passes()
    refused(project, "engine= now gives other bytes")
    project.run("--trt-update").passes("1 pin written")
    command("export", "test_model", "out")
    assert (project.path / "out/engine.onnx").read_bytes() == (project.path / "built.onnx").read_bytes()


def test_a_pin_of_another_machine_is_held_to_today_s_model_and_samples(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.pinned()
    project.edit_pin({"backend": "tensorrt", "target": "tensorrt-some-gpu", "runtime": "tensorrt 10"})
    project.pin_path.rename(project.path / "trt_pins" / f"{folder_name(project.pin['test'], 'tensorrt-some-gpu')}.json")
    project.declare(backend='"tensorrt"', routes='"-cuda:graph=on"')
    command("export", "test_model", "fresh")
    project.model(mlp(seed=1))
    refused(project, "model (model.onnx) changed")


def test_an_export_runs_no_body_and_touches_no_report_whatever_addopts_say(project):
    project.pinned()
    project.declare("open('body ran', 'w')")
    project.ini("addopts = -n 2 -m gpu --junitxml=junit.xml --trt-update")
    (project.path / "junit.xml").write_text("earlier")
    command("export", "test_model", "out")
    assert (project.path / "junit.xml").read_text() == "earlier"
    assert not (project.path / "body ran").exists()


def test_a_function_that_builds_other_bytes_each_time_ships_only_what_was_checked_last(project):
    prelude = """
        import onnx, uuid
        def build():
            model = support.mlp()
            model.doc_string = str(uuid.uuid4())
            onnx.save(model, "built.onnx")
            return "built.onnx"
    """
    keywords = {"engine": "build", "routes": None, "latency": "Latency(9)"}
    project.pinned(prelude=prelude, **keywords)
    command("export", "test_model", "first")
    project.declare(prelude=prelude.replace("mlp()", "mlp(scale=1.0001)"), **keywords)
    refused(project, "engine= now gives other bytes")
    project.declare(prelude=prelude, **keywords)
    project.run().passes()
    refused(project, "engine= now gives other bytes")
