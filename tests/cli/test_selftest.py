"""`selftest`, and the tiny engine of `doctor`."""

import pytest

from pytest_gpt.backends import machine
from pytest_gpt.backends.trt.backend import TrtBackend
from pytest_gpt.cli import doctor
from pytest_gpt.worker.client import Worker, WorkerError

from store.helpers import command
from support import install

FAULTY = """
    import shutil

    from pytest_gpt import Backend


    class Faulty(Backend):
        def version(self):
            return "1"

        def knobs(self):
            return {"-fault": Backend.Knob("none", ("none", "wrong"), native=True, promising=("wrong",))}

        def build(self, job):
            if b"NonZero" in job.model.read_bytes():
                raise ValueError("it has no NonZero")
            return [shutil.copy(job.model, job.folder / job.route.get("-fault", "none"))]

        def load(self, files):
            import onnxruntime

            session = onnxruntime.InferenceSession(files[0].read_bytes())
            names = [output.name for output in session.get_outputs()]
            order = -1 if files[0].name == "wrong" else 1
            return lambda x: {name: y[::order] if y.ndim else y for name, y in zip(names, session.run(None, x))}
"""


def statuses(document):
    return {check["subject"]: check["status"] for check in document["checks"]}


def test_everything_holds_on_onnx_runtime():
    found = statuses(command("selftest", "onnxruntime", "--json"))
    assert found.pop("the knob database") == "note"
    assert set(found.values()) == {"ok"}
    assert "-precision=int8 -int8:mode=static -ort:session.enable_quant_qdq_cleanup=on" in found


def test_a_build_route_with_wrong_outputs_fails_and_a_missing_operator_is_a_note(tmp_path, monkeypatch):
    install(tmp_path, "faulty_backend", FAULTY, faulty="Faulty")
    monkeypatch.syspath_prepend(tmp_path)
    found = statuses(command("selftest", "faulty", "--json", status=1))
    assert found["the knob database"] == "ok"
    assert {subject: status for subject, status in found.items() if status != "ok"} == {
        "the build route -fault=wrong": "fail",
        "an output whose shape depends on the data": "note",
    }


def test_an_unknown_backend_is_bad_input():
    assert "tensorrt" in command("selftest", "tensort", status=2)


@pytest.mark.parametrize(
    ("absence", "has_gpu", "status"), [(None, True, "fail"), (None, False, "note"), ("not installed", True, "note")]
)
def test_doctor_fails_a_tensorrt_that_cannot_use_this_machines_gpu(monkeypatch, absence, has_gpu, status):
    def describe(worker):
        raise WorkerError("the driver is too old")

    monkeypatch.setattr(Worker, "describe", describe)
    monkeypatch.setattr(TrtBackend, "absence", lambda: absence)
    monkeypatch.setattr(machine, "has_gpu", lambda: has_gpu)
    check, _ = doctor._backend("tensorrt")
    assert (check.status, check.message) == (status, "the driver is too old")
