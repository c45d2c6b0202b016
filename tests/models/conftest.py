import onnx
import pytest

from pytest_gpt.backends.ort.backend import OrtBackend
from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Route
from pytest_gpt.limits.accuracy import metrics
from pytest_gpt.store.arrays import write_archive

from support import MLP_GROUPS, batch, runtime


@pytest.fixture
def build(tmp_path_factory):
    def build(model, route, inputs=None, groups=MLP_GROUPS):
        """The engine, its graph and its loss against fp32."""
        inputs = inputs or {"x": batch(0)}
        engines = []
        for text in (route, ""):
            folder = tmp_path_factory.mktemp("build")
            onnx.save(model, folder / "source.onnx")
            write_archive(folder / "data.zip", [("0", inputs)])
            engines.append(
                runtime("onnxruntime").build(
                    Job(folder / "source.onnx", Route.parse(text), groups, {}, [folder / "data.zip"], folder, folder)
                )
            )
        built = onnx.load(engines[0].paths[0])
        onnx.checker.check_model(built, full_check=True)
        outputs = [OrtBackend().load(engine.paths)(inputs)["y"] for engine in engines]
        return engines[0], built, metrics.loss("cos", *outputs)

    return build
