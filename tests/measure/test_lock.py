import sys
import time

from pytest_gpt.core import files


def test_a_guard_waits_to_be_timed_while_another_process_holds_the_device(project, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    project.declare(
        "open('passed', 'w').close()", prelude="def data(): open('begun', 'w').close(); return 'data'", data="data"
    )
    with files.machine_lock("timing on cpu"):
        process = project.pytester.popen([sys.executable, "-m", "pytest", "--trt-tune"], stdout=None, stderr=None)
        while not (project.path / "begun").exists() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(4)
        assert not (project.path / "passed").exists()
    assert process.wait(120) == 0
