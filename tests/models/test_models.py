import numpy as np
import onnx
import onnxruntime
import pytest

from pytest_gpt.models.onnx import onnx_files

from support import ONE_THREAD, batch, mlp


def test_a_model_proto_is_the_same_model_as_its_file(project):
    project.pinned()
    for model in ("support.mlp()", "support.mlp"):
        project.declare(model=model)
        project.run().passes()


def test_an_engine_from_external_weights_stands_alone(project):
    project.model(mlp(), save_as_external_data=True, location="weights.bin")
    project.declare(routes=repr(f"{ONE_THREAD} -precision=[fp32|fp16|int8]"), search='"fast"')
    assert set(project.run("--trt-update").passes().statuses().values()) == {"ok"}
    (project.path / "weights.bin").write_bytes(b"short")
    project.run().fails("invalid", "weights.bin, the weights of model.onnx, is cut short")
    (project.path / "weights.bin").unlink()
    project.run().fails("invalid", "weights.bin does not exist")
    assert onnxruntime.InferenceSession(project.engine_path).run(None, {"x": batch(0)})[0].shape == (8, 32)


def test_linked_files_as_in_a_model_cache(project):
    project.model(mlp(), save_as_external_data=True, location="weights.bin")
    for name in ("model.onnx", "weights.bin"):
        (project.path / name).symlink_to((project.path / name).rename(project.path / "data" / f".blob-{name}"))
    project.pinned()


@pytest.mark.parametrize("location", ["../secret", "/secret", "a\\..\\..\\secret", "C:secret"])
def test_weights_outside_the_models_folder_are_refused(project, location):
    model = mlp()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    (project.path / "model.onnx").write_bytes(model.SerializeToString())
    project.run("--trt-update").fails("invalid", "outside its folder")


def test_a_model_too_large_for_one_file_is_saved_the_same_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 100)
    assert onnx_files.save(mlp(), tmp_path / "a.onnx") == onnx_files.save(mlp(), tmp_path / "b.onnx") != []
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert onnx_files.load(tmp_path / "a.onnx") == mlp()
    sessions = [onnxruntime.InferenceSession(source) for source in (tmp_path / "a.onnx", mlp().SerializeToString())]
    np.testing.assert_array_equal(*(session.run(None, {"x": batch(0)})[0] for session in sessions))
