"""What a service relies on from `load()`: threads, forks, and a quiet output."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.backends.runner import FunctionRunner
from pytest_gpt.serving.loaded import LoadedEngine

from support import ONE_THREAD, batch, install, mlp, parsed

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
ROUTES = {"onnxruntime": "-ort:intra_op_num_threads=2", "openvino": "-openvino:INFERENCE_NUM_THREADS=2"}
BACKENDS = ["onnxruntime", pytest.param("openvino", marks=needs_openvino)]

PRELUDE = """
import os, shutil, signal, sys, threading, warnings
from contextlib import ExitStack
import numpy as np
from pytest_gpt import load
from pytest_gpt.backends.runner import FunctionRunner
from pytest_gpt.serving.loaded import LoadedEngine

warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about a fork with threads.
x = np.ones((256, 32), "f")

def start(work):
    child = os.fork()
    if not child:
        signal.alarm(30)
        work()
        sys.exit(0)
    return child

def status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def engine_of(function, clock="wall"):
    def load_runner(stack):
        runner = FunctionRunner(function, "mine")
        runner.clock = clock
        return runner
    return LoadedEngine(load_runner(None), ExitStack(), None, reload=load_runner)

def print_outcome(engine):
    try:
        print(engine(x=x)["y"].max(), flush=True)
    except RuntimeError as error:
        print(error, flush=True)
"""


def service(script, *arguments, **environment):
    """Run a script, which must end well and write no errors. Return its lines."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, **environment})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def exported(folder, model, backend="onnxruntime", routes=None):
    keywords = {"data": [batch(0), batch(1)], "tolerance": Tolerance("cos", 0.01), "backend": backend}
    return tune(model=model, routes=routes, **keywords).export(folder / "deploy")


@needs_fork
@pytest.mark.parametrize("backend", BACKENDS)
def test_forked_workers_call_close_and_exit_whatever_the_parent_does(tmp_path, backend):
    script = """
        engine = load(sys.argv[1])
        load(sys.argv[1]).close()
        shutil.rmtree(sys.argv[1])
        expected = engine(x=x)["y"]

        def call():
            assert np.allclose(engine(x=x)["y"], expected, atol=1e-5)

        def call_and_close():
            with engine:
                call()

        def fork_again():
            call()
            assert status(start(call)) == 0

        print([status(start(work)) for work in (int, engine.close, call, call_and_close, fork_again)], flush=True)
        call()
        reading, writing = os.pipe()
        late = start(lambda: (os.read(reading, 1), call()))
        engine.close()
        os.write(writing, b"!")
        print(status(late), os.listdir(os.environ["TMPDIR"]))
    """
    folder = exported(tmp_path, mlp(delay=1), backend, ROUTES[backend])
    (tmp_path / "temporary").mkdir()
    assert service(script, folder, TMPDIR=str(tmp_path / "temporary")) == ["[0, 0, 0, 0, 0]", "0 []"]


@needs_fork
def test_a_forked_worker_shares_an_engine_that_has_no_threads(tmp_path):
    script = """
        engine = load(sys.argv[1], threads=1)
        runner = engine._runner
        status(start(lambda: print(engine(x=x)["y"].shape, engine._runner is runner)))
    """
    assert service(script, exported(tmp_path, mlp())) == ["(256, 32) True"]


@needs_fork
def test_a_fork_waits_for_a_gap_between_other_threads_calls():
    script = """
        import time
        of_the_runtime, forked = threading.Lock(), threading.Event()

        def locking(inputs):
            with of_the_runtime:
                time.sleep(0.02)
            return {"y": inputs["x"]}

        def keep_calling():
            while not forked.is_set():
                engine(x=x)

        engine = engine_of(locking)
        threading.Thread(target=keep_calling).start()
        print([status(start(lambda: sys.exit(of_the_runtime.locked()))) for _ in range(3)])
        forked.set()
    """
    assert service(script) == ["[0, 0, 0]"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which threads are awake")
def test_a_fork_waits_for_a_runtimes_own_threads():
    script = """
        import _thread, time
        sys.modules["pytest_gpt.serving.sharing"]._SPIN_WAIT_SECONDS = 20
        engine, work = engine_of(dict), np.ones(1 << 22)
        _thread.start_new_thread(np.sin, (work, work))  # `threading` does not know it, and it runs outside Python.
        while work[0] == 1:
            time.sleep(0.0001)
        print(status(start(lambda: sys.exit(int(work[-1] == 1)))))
    """
    assert service(script) == ["0"]


@needs_fork
def test_a_fork_during_a_call_that_does_not_end():
    script = """
        sys.modules["pytest_gpt.serving.sharing"]._FORK_WAIT_SECONDS = 0.01
        inside, forked = threading.Event(), threading.Event()

        def slow_once(inputs):
            if not inside.is_set():
                inside.set()
                forked.wait()
            return {"y": inputs["x"]}

        engine = engine_of(slow_once)
        threading.Thread(target=engine, kwargs={"x": x}).start()
        inside.wait()
        print(status(start(lambda: (print_outcome(engine), engine.close()))))
        forked.set()
    """
    assert service(script) == ["1.0", "0"]


@needs_fork
def test_what_a_fork_loses_is_an_error_in_the_child():
    script = """
        def echo(inputs):
            return {"y": inputs["x"]}

        with engine_of(echo, clock="gpu") as on_gpu:
            status(start(lambda: print_outcome(on_gpu)))
        echo.reset = int
        with_state = engine_of(echo)
        with_state(x=x)
        status(start(lambda: (print_outcome(with_state), with_state.reset(), print_outcome(with_state))))
    """
    on_gpu, with_state, after_reset = service(script)
    assert "Call load() in each worker" in on_gpu
    assert ("Call its reset()" in with_state, after_reset) == (True, "1.0")


@needs_fork
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")
def test_an_engine_on_pytorchs_threads_runs_in_a_forked_worker():
    script = """
        import torch
        engine = engine_of(lambda inputs: {"y": torch.ones(1 << 20).abs().numpy()})
        print_outcome(engine)
        print(status(start(lambda: print_outcome(engine))))
    """
    assert service(script, OMP_NUM_THREADS="2") == ["1.0", "1.0", "0"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_runtime_logs_nothing_in_a_service(tmp_path, backend):
    model = parsed("g (float[n, 32] x) => (float[16, 16] y) <int64[2] to = {16, 16}> { y = Reshape (x, to) }")
    (line,) = service("print_outcome(load(sys.argv[1]))", exported(tmp_path, model, backend))
    assert line.startswith('engine does not run on "x" of shape (256, 32)')
    assert "Reshape" in line


def test_a_trial_keeps_the_runtimes_log():
    text = "g (float[n, 32] x) => (float[n, 32] y) <int64[2] to = {%d, 32}> { y = Reshape (x, to) }"
    models = {"good": parsed(text % -1), "bad": parsed(text % 3)}
    keywords = {"data": [batch(0)], "tolerance": Tolerance("cos", 0.01), "backend": "onnxruntime"}
    _, bad = tune(model=models, routes="-model=[good|bad]", **keywords).trials
    assert "[E:onnxruntime" in bad.log


def test_threads_override_the_routes_count(tmp_path):
    folder = exported(tmp_path, mlp(), routes=ONE_THREAD)
    with load(folder, threads=np.int64(3)) as engine:
        assert engine._runner.inner._session.get_session_options().intra_op_num_threads == 3
    for count in (0, -1, 1000, 1.5, True, "2"):
        with pytest.raises((ValueError, TypeError), match=r"^threads "):
            load(folder, threads=count)


def test_threads_are_refused_where_they_would_be_ignored(tmp_path, monkeypatch):
    source = "from pytest_gpt.backends.ort.backend import OrtBackend\nclass Fixed(OrtBackend): takes_threads = False"
    install(tmp_path, "fixed_backend", source, fixed="Fixed")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="threads= cannot be applied to an engine of the backend fixed"):
        load(exported(tmp_path, mlp(), "fixed"), threads=2)


def test_calls_under_way_outlive_close_and_the_last_frees_the_engine():
    inside, go_on, events = threading.Barrier(3, timeout=20), threading.Event(), []

    def run(inputs):
        inside.wait()
        go_on.wait(20)
        events.append("ran")
        return {"y": inputs["x"] + 1}

    run.thread_safe = True
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        stack.callback(events.append, "freed")
        engine = LoadedEngine(FunctionRunner(run, "mine"), stack.pop_all(), None)
        calls = [threads.submit(engine, x=number) for number in range(2)]
        inside.wait()
        engine.close()
        with pytest.raises(ValueError, match="is closed"):
            engine(x=0)
        go_on.set()
        assert [call.result()["y"] for call in calls] == [1, 2]
    engine.close()
    assert events == ["ran", "ran", "freed"]
