"""A real Triton, from `nvidia-pytriton` in an environment of its own, since that needs NumPy 1."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = Path(os.environ.get("TRITON_ENVIRONMENT", ROOT / ".venv-triton"))
TYPES = {"float32": "FP32", "int64": "INT64", "bool": "BOOL", "object": "BYTES"}
PARSE = """
import sys
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2
config = text_format.Parse(sys.stdin.read(), model_config_pb2.ModelConfig())
print(json_format.MessageToJson(config, preserving_proto_field_name=True))
"""


@pytest.fixture(scope="session")
def packages():
    found = list(ENVIRONMENT.glob("lib/python*/site-packages/pytriton"))
    if not found:
        pytest.skip(f"nvidia-pytriton is not installed in {ENVIRONMENT}")
    return found[0].parent


@pytest.fixture(scope="session")
def config_of(packages):
    """A model's config as a dict, read with Triton's own schema."""

    def parse(model):
        text = (model / "config.pbtxt").read_bytes()
        done = subprocess.run([ENVIRONMENT / "bin/python", "-c", PARSE], input=text, capture_output=True, check=True)
        return json.loads(done.stdout)

    return parse


class Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/v2"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        content = None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(f"{self._url}/{path}", content, timeout=60) as response:
                return json.loads(response.read() or "{}")
        except urllib.error.HTTPError as error:
            with error:
                raise ValueError(error.read().decode()) from None

    def listens(self):
        try:
            self.ask("health/ready")
        except urllib.error.URLError:
            return False
        return True

    def infer(self, model, inputs):
        tensors = [
            {"name": name, "shape": array.shape, "datatype": TYPES[array.dtype.name], "data": array.ravel().tolist()}
            for name, array in inputs.items()
        ]
        dtypes = {kind: dtype for dtype, kind in TYPES.items()}
        outputs = self.ask(f"models/{model}/infer", {"inputs": tensors})["outputs"]
        return {one["name"]: np.array(one["data"], dtypes[one["datatype"]]).reshape(one["shape"]) for one in outputs}


@pytest.fixture(scope="session")
def serving(packages, tmp_path_factory):
    """Starts a server for a repository, on loopback only."""
    home = packages / "pytriton/tritonserver"
    backends = tmp_path_factory.mktemp("triton") / "backends"
    (backends / "python").mkdir(parents=True)
    for file in (home / "backends/python").iterdir():
        (backends / "python" / file.name).symlink_to(file)
    version = packages.parent.name.removeprefix("python")
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backends / "python")
    settings = dict(line.split(" = ", 1) for line in (ENVIRONMENT / "pyvenv.cfg").read_text().splitlines())
    python_home = Path(settings["home"]).parent
    variables = {
        **os.environ,
        # The backend takes the packages of the first Python on the path, and finds ours in its working folder.
        "PATH": f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{python_home / 'lib'}",
    }

    @contextlib.contextmanager
    def serve(repository):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backends}"]
        command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
        command += ["--allow-sagemaker=false", "--allow-vertex-ai=false", "--exit-timeout-secs=5"]
        log = repository.with_suffix(".log")
        with (
            log.open("wb") as file,
            subprocess.Popen(command, cwd=ROOT, env=variables, stdout=file, stderr=file) as process,
        ):
            try:
                server, end = Server(port), time.monotonic() + 120
                # Before that line the port may be another's, and just after it the server may not listen yet.
                while b"Started HTTPService" not in log.read_bytes() or not server.listens():
                    assert process.poll() is None, log.read_text()
                    assert time.monotonic() < end, log.read_text()
                    time.sleep(0.1)
                yield server
            finally:
                process.terminate()
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    process.kill()

    return serve
