"""S3, against a SeaweedFS that the test starts on the loopback address."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import pytest

from store.helpers import command

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed: no `weed` on PATH")

WRITER, READER = ("made-up-writer", "made-up-writer-secret"), ("made-up-reader", "made-up-reader-secret")
PORTS = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture
def sign_in(monkeypatch):
    """No client finds a credential or an endpoint other than those given here."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}
    for name, value in {**settings, "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)

    def as_user(endpoint, key, secret):
        for name, value in {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()

    yield as_user
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def server(tmp_path, sign_in):
    rights = {WRITER: ["Admin", "Read", "List", "Write"], READER: ["Read", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in rights.items()
    ]
    (tmp_path / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.peers=none "
    flags += "-master.telemetry=false -master.volumeSizeLimitMB=16 -volume.max=32 -volume.minFreeSpace=0"
    arguments = ["weed", "server", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
    with (tmp_path / "log").open("wb") as log:
        process = subprocess.Popen(arguments, cwd=tmp_path, stdout=log, stderr=log)
    try:
        process.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        sign_in(process.endpoint, *WRITER)
        for _ in range(600):
            assert process.poll() is None, (tmp_path / "log").read_text()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                break
            time.sleep(0.2)
        s3fs.S3FileSystem(endpoint_url=process.endpoint).mkdir("pins")
        yield process
    finally:
        process.kill()
        process.wait()


def test_a_team_shares_its_engines_through_a_bucket(project, server, sign_in, cache):
    project.ini("trt_store = s3://pins/team", "log_level = DEBUG")
    said = []

    def run(*flags):
        said.append(done := project.run(*flags, "-rA", "--junitxml=junit.xml"))
        done.text += (project.path / "junit.xml").read_text() + json.dumps(done.guards)
        return done

    sign_in(server.endpoint, *READER)
    run("--trt-update").fails("error", "s3://pins/team could not be written to")
    assert project.stored() == {}

    sign_in(server.endpoint, *WRITER)
    run("--trt-update").passes("1 pin written")
    (pin,) = project.stored().values()
    engine = f"pins/team/engines/{project.pin['engine'][0]['file']}"
    bucket = s3fs.S3FileSystem(endpoint_url=server.endpoint)
    assert bucket.size(engine) == project.pin["engine"][0]["bytes"]

    shutil.rmtree(cache)
    sign_in(server.endpoint, *READER)
    run().passes()
    assert "s3://pins/team answers" in command("doctor")

    bucket.pipe(engine, b"rot")
    assert "has other bytes" in command("verify", status=1)
    sign_in(server.endpoint, *WRITER)
    command("push")
    command("verify")

    shutil.rmtree(cache)
    sign_in(server.endpoint, WRITER[0], "made-up-wrong-secret")
    run().fails("error", "could not be read", "PermissionError")

    sign_in(server.endpoint, *WRITER)
    server.kill()
    server.wait()
    run("--trt-update", "--trt-accept").fails("error", "could not be read", "Could not connect")
    assert list(project.stored().values()) == [pin]
    assert not any("made-up" in text for text in [pin.decode(), *(done.text for done in said)])
