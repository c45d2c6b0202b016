"""SFTP, against a server that the test starts on the loopback address."""

import asyncio
import hashlib
import logging
import threading

import pytest

from pytest_gpt.store.blob import Blob
from pytest_gpt.store.remote import BadCopy, Remote, StoreFailure

fsspec = pytest.importorskip("fsspec")

PASSWORD = "made-up-password"
CONTENT = bytes(range(256)) * 400
BLOB = Blob(hashlib.sha256(CONTENT).hexdigest() + ".onnx", len(CONTENT))


@pytest.fixture
def sign_in(tmp_path, monkeypatch):
    """Gives the store in `served/pins`, by a password. The client offers none of this machine's keys."""
    asyncssh = pytest.importorskip("asyncssh")
    pytest.importorskip("paramiko")
    (tmp_path / "served" / "pins").mkdir(parents=True)
    connections = []

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == ("ci", PASSWORD)

    async def start():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            config=None,
            gss_host=None,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(tmp_path / "served")),
        )

    async def stop():
        for each in (*connections, server):
            each.close()
            await each.wait_closed()

    def with_password(password):
        variables = {"FSSPEC_SFTP": '{"allow_agent": false, "look_for_keys": false}', "FSSPEC_SFTP_PASSWORD": password}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "sftp", {})
        fsspec.config.set_conf_env(fsspec.config.conf, variables)
        return Remote(f"sftp://ci@127.0.0.1:{server.get_port()}/pins", tmp_path)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield with_password
    asyncio.run_coroutine_threadsafe(stop(), loop).result(10)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    fsspec.get_filesystem_class("sftp").clear_instance_cache()


def test_a_file_is_missed_put_mended_and_fetched(sign_in, tmp_path, cache):
    store, source, stored = sign_in(PASSWORD), tmp_path / "engine", tmp_path / "served/pins/engines" / BLOB.file
    source.write_bytes(CONTENT)
    assert store.exists()
    store.require_writable()
    with pytest.raises(BadCopy, match="lacks a file"):
        store.fetch(BLOB, "engines")
    assert [store.put(BLOB, "engines", source) for _ in range(2)] == [True, False]
    stored.write_bytes(b"damaged")
    assert store.put(BLOB, "engines", source)
    assert list(stored.parent.iterdir()) == [stored]
    (cache / "engines" / BLOB.file).unlink()
    assert store.fetch(BLOB, "engines").read_bytes() == CONTENT


def test_a_wrong_password_is_reported_and_not_shown(sign_in, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(StoreFailure, match="could not be opened") as caught:
        sign_in("made-up-mistake").fetch(BLOB, "engines")
    assert "Authentication failed" in dict(caught.value.details)["reason"]
    assert "made-up" not in f"{vars(caught.value)} {caplog.text}"


def test_a_file_system_that_takes_no_options_still_remembers_no_listing(tmp_path, monkeypatch):
    names = []

    class Strict(fsspec.AbstractFileSystem):
        protocol = "strict"

        def __init__(self):
            super().__init__()

        def ls(self, path, detail=True, **_):
            listed = self.dircache.get(path, [{"name": name, "type": "directory"} for name in names])
            self.dircache[path] = listed
            return listed

    monkeypatch.setattr(fsspec.core, "get_filesystem_class", lambda protocol: Strict)
    monkeypatch.setattr(fsspec.core, "filesystem", lambda protocol, **options: Strict(**options))
    store = Remote("strict://bucket/pins", tmp_path)
    assert not store.exists()
    names.append("bucket/pins")
    assert store.exists()
