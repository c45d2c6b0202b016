"""`plugins=` on ONNX Runtime. The library registers no operator: it only counts the sessions that call it."""

import shutil
import subprocess

import pytest

from pytest_gpt import Tolerance, load, tune

from support import batch, mlp

SOURCE = """#include <stdio.h>
void *RegisterCustomOps(void *options, void *api) {
    FILE *calls = fopen(PLACE, "a");
    fputc('.', calls);
    fclose(calls);
    return 0;
}
"""
KEYWORDS = {"model": mlp(), "data": [batch(0), batch(1)], "tolerance": Tolerance("cos", 0.01)}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_reaches_the_guard_and_the_service_and_one_for_tensorrt_is_passed_over(tmp_path):
    library, calls = tmp_path / "operators.so", tmp_path / "calls"
    command = ["cc", "-shared", "-fPIC", f'-DPLACE="{calls}"', "-xc", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    (tmp_path / "for_a_gpu.so").write_bytes(b"getCreators\0")
    result = tune(**KEYWORDS, backend="onnxruntime", plugins=[library, tmp_path / "for_a_gpu.so"])
    folder = result.export(tmp_path / "export")
    pinned = (folder / "pin.json").read_text()
    assert ("operators.so" in pinned, "for_a_gpu.so" in pinned) == (True, False)
    calls.unlink()
    with load(folder, plugins=[library]):
        assert calls.read_text() == "."


def test_a_missing_library_is_an_error_only_for_a_guard_that_names_onnx_runtime(project):
    with pytest.raises(ValueError, match=r"plugins: .*absent\.so"):
        tune(**KEYWORDS, backend="onnxruntime", plugins=["absent.so"])
    project.declare(backend=None, plugins='["absent.so"]')
    project.run("--trt-dry-run", "--trt-backend=onnxruntime").result.assert_outcomes(skipped=1)
