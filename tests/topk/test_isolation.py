"""Kernels that crash or hang, each in a process of its own."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import check_topk, infer_topk_options, replay_topk

SMALL = {"k": 4, "max_width": 40, "max_rows": 4}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stable(scores, k):
    return np.argsort(scores, axis=1, kind="stable")[:, -k:]


def crashes_and_hangs(scores, k):
    if scores.shape[1] == 33:
        ctypes.string_at(0)
    if scores.shape[1] == 5 and len(scores) > 3:
        ctypes.PyDLL(None).sleep(60)  # It keeps the GIL.
    return stable(scores, k)


def test_a_crash_and_a_hang_are_named_and_shrunk_and_the_other_cases_run():
    options = {**SMALL, "max_rows": 5, "only": "widths"}
    with pytest.raises(AssertionError) as caught:
        check_topk(crashes_and_hangs, timeout=1, **options)
    text = str(caught.value)
    assert f"failed 2 of {len(check_topk(stable, **options).cases)} top-k cases, in: hang, crash" in text
    assert re.search(r"such as widths-k4-float32-5x5\n.*within timeout=1 seconds\n.*\n  shrunk   to 4 x 5", text)
    assert re.search(r"such as widths-k4-float32-5x33\n.*killed by SIGSEGV\n  shrunk   to 1 x 33", text)
    crash = re.findall(r"replay_topk\(crashes_and_hangs, '(.*)'\)", text)[1]
    with pytest.raises(AssertionError, match="SIGSEGV"):
        replay_topk(crashes_and_hangs, crash)
    assert len(list(Path(".topk_failures").glob("*.npz"))) == 2


def test_a_closure_passes_in_another_process_and_a_lock_cannot_go_there():
    here, lock = os.getpid(), threading.Lock()
    assert check_topk(lambda s, k: stable(s, k) * (os.getpid() != here), isolate=True, only="state", **SMALL).cases
    with pytest.raises(TypeError, match=r"cannot be sent to another process.*top level"):
        check_topk(lambda scores, k: lock, isolate=True, **SMALL)


def test_a_kernel_that_never_survives_is_given_up():
    with pytest.raises(AssertionError, match=r"(?s)failed 12 of 12 .*exited with status 3.*survived none"):
        check_topk(lambda scores, k: os._exit(3), isolate=True, **SMALL)


def test_a_crash_on_misaligned_rows_is_found_to_be_a_contract():
    def aligned(scores, k):
        return os.abort() if scores.ctypes.data % 8 else stable(scores, k)

    found = infer_topk_options(aligned, isolate=True, only="layout", **SMALL)
    assert (found.options["alignment"], found.faults) == (8, [])


def test_a_crash_that_comes_only_once_is_still_a_fault():
    def once(scores, k):
        if (scores == 0).all(1).any() and not Path("crashed").exists():
            Path("crashed").touch()
            os.abort()
        return stable(scores, k)

    (fault,) = infer_topk_options(once, isolate=True, only="constant", save_to=False, **SMALL).faults
    assert fault.startswith("crash: constant-k4-float32-3x9: ")


def test_a_killed_run_leaves_its_case_and_no_process():
    code = """import os, pathlib, time, pytest_gpt
def kernel(scores, k):
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(60)
pytest_gpt.check_topk(kernel, k=4, only="ulp", isolate=True)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as run:
        while run.poll() is None and not (Path("pid").exists() and Path("pid").read_text()):
            time.sleep(0.05)
        run.send_signal(signal.SIGKILL)
        run.communicate(timeout=30)  # The pipe closes once every process that inherited it has ended.
    with pytest.raises(AssertionError, match=r"saved from ulp-k4-float32-7x9\)"):
        replay_topk(lambda scores, k: None, *Path(".topk_failures").glob("running-*.npz"))


MARKED = """
import os, numpy as np, pytest
from pytest_gpt.topk import devices

def kernel(scores, k):
    if scores.shape[1] == 9:
        {fault}
    return np.argsort(scores, axis=1, kind="stable")[:, -k:]

@pytest.mark.trt_topk(k=4, max_width=40, only="widths", {options})
def test_kernel(topk_case):
    topk_case.check(kernel)
"""


def test_the_marker_goes_on_after_a_crash(project):
    (project.path / "test_guard.py").write_text(MARKED.format(fault="os._exit(1)", options="isolate=True"))
    run = project.run("--import-mode=importlib", subprocess=True).says("Failed in: crash", "shrunk   to 1 x 9")
    run.result.assert_outcomes(failed=1, passed=12)


def test_without_isolation_a_lost_gpu_fails_the_later_tests_unchecked(project):
    fault = "devices.is_lost = lambda device: True; raise RuntimeError('illegal access')"
    later = "def test_later():\n    import pytest_gpt; pytest_gpt.check_topk(kernel, k=4)"
    (project.path / "test_guard.py").write_text(MARKED.format(fault=fault, options="") + later)
    run = project.run(subprocess=True).says("crash: raised RuntimeError", "With isolate=True", "left the GPU unusable")
    run.result.assert_outcomes(failed=2, passed=4, errors=8)
