"""One ONNX Runtime worker, handed from each in-process run to the next, as a real run hands it from guard to guard.

Starting one takes longer than most tests. A run that sets up its workers in any other way gets a new one.
"""

import atexit
import contextlib
import os
import sys

import pytest

from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.worker import client, process

_idle = {}


def _setup(python, variables, project):
    path = tuple(entry for entry in sys.path if entry != str(project))
    given = tuple(map(os.environ.get, ("PYTHONPATH", "TMPDIR", "CUDA_VISIBLE_DEVICES")))
    return python, tuple(variables), path, given, process._BOOTSTRAP


@contextlib.contextmanager
def worker_kept(project):
    close, setups = Runtimes.close, {}

    def start(python, variables):
        setup = _setup(python, variables, project)
        started = _idle.pop(setup, None) or process.Process(python, variables)
        setups[started] = setup
        return started

    def keep_one(runtimes):
        worker = runtimes._workers.get(("onnxruntime", sys.executable))
        if worker and worker._is_alive() and not (worker._kept or worker._starting):
            _end()
            worker.take_log()
            _idle[setups[worker._process]], worker._process = worker._process, None
        close(runtimes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "Process", start)
        patch.setattr(Runtimes, "close", keep_one)
        yield


@atexit.register
def _end():
    while _idle:
        _idle.popitem()[1].kill()
