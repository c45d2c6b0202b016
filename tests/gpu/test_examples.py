import importlib.util
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "example_project" / "gpu"

# Each leaves the fp32 outputs as they were: ReLU passes a power of two through, and the second run is averaged in.
OVERFLOW = {
    "resnet": "up, down = [*model.layer1[0].bn1.parameters()], model.layer1[0].conv2.weight",
    "encoder": "up, down = [*model.layers[0].linear1.parameters()], model.layers[0].linear2.weight",
}
RESCALE = """
    for weight in up:
        weight.data *= 2**17
    down.data /= 2**17
"""
SLOWDOWN = """
    once = model.forward
    model.forward = lambda x: (once(x) + once(x.flip(0)).flip(0)) / 2
"""


@pytest.mark.parametrize("name", OVERFLOW)
def test_update_check_replay_and_two_planted_regressions(project, name):
    if not importlib.util.find_spec("torchvision"):  # Importing it twice in one process fails.
        pytest.skip("torchvision is not installed")
    path = Path(shutil.copy(EXAMPLES / f"test_{name}.py", project.path / "test_guard.py"))
    source = path.read_text()

    def run(*flags, plant=""):
        path.write_text(source.replace("    return model\n", f"{plant}    return model\n"))
        return project.run(*flags, "-v", "--trt-require=tensorrt", subprocess=True)

    assert "16" in run("--trt-update").passes("1 pin written").guard["route"]
    run().passes()
    run("--trt-replay").passes()
    run("--trt-replay", plant=f"    {OVERFLOW[name]}{RESCALE}").fails("inaccurate", "where the reference has")
    run("--trt-replay", plant=SLOWDOWN).fails("slower", "by gpu time")
