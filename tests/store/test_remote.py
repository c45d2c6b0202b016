"""A store in a folder and one over HTTP, both through fsspec."""

import functools
import http.server
import shutil
import sys
import threading

import pytest

from pytest_gpt.core.problem import Problem
from pytest_gpt.store.remote import without_secrets

from store.helpers import command, pinned, store_of
from support import mlp

# Imported here, since pytester forgets the modules that a test imports, and fsspec remembers their classes.
local = pytest.importorskip("fsspec.implementations.local")
try:
    import fsspec.implementations.http as http_client
except ImportError:
    http_client = None


@pytest.fixture
def shelf(project, cache):
    """A project whose files are only in its store."""
    (project.path / "my shelf").mkdir()
    pinned(project)
    project.ini("trt_store = my shelf")
    assert len(command("push", "--json")["uploaded"]) == 2
    command("prune", "--delete")
    shutil.rmtree(cache)
    assert list(project.stored()) == [project.pin_path.relative_to(project.path)]
    return project.path / "my shelf"


def test_a_fresh_clone_fetches_once_and_a_damaged_cache_is_fetched_again(project, shelf, cache):
    project.run().passes()
    (engine,) = cache.glob("engines/*")
    engine.write_bytes(b"damaged")
    assert store_of(project, "my shelf").engine(pinned_in(project)).paths[0].stat().st_size > 1000
    shelf.rename(project.path / "away")
    project.run().passes()
    assert "is not a folder" in command("verify", status=1)
    assert "shelf" not in project.pin_path.read_text()


def pinned_in(project):
    return store_of(project).load(project.pin_path)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda project, file: file.unlink(), "lacks a file that the pin names"),
        (lambda project, file: file.write_bytes(file.read_bytes()[::-1]), "has other bytes"),
        (lambda project, file: file.write_bytes(file.read_bytes() + b"more"), "has other bytes"),
        (lambda project, file: shutil.rmtree(file.parents[1]), "is not a folder"),
        (lambda project, file: project.ini(), "this run was given none"),
    ],
    ids=["missing", "changed", "longer", "unmounted", "not-set"],
)
def test_a_store_that_fails_is_no_missing_pin_and_cannot_be_accepted(project, shelf, cache, harm, words):
    harm(project, *shelf.glob("engines/*"))
    before = project.stored()
    run = project.run("--trt-update", "--trt-accept").fails("error", words)
    assert "no pin" not in run.guard["message"]
    assert (project.stored(), list(cache.glob("engines/*"))) == (before, [])
    assert words in command("verify", status=1)


def test_push_repairs_the_store_from_the_cache(project, shelf, cache):
    command("export", "test_model", "out")
    (engine,) = shelf.glob("engines/*")
    engine.write_bytes(b"rot")
    command("verify", status=1)
    assert command("push", "--json")["uploaded"] == [f"engines/{engine.name}"]
    command("verify")
    engine.unlink()
    shutil.rmtree(cache)
    assert "Push from a machine that has it" in command("push", status=1)


def test_no_pin_is_written_unless_the_store_gives_the_engine_back(project, shelf, monkeypatch):
    before = project.stored()
    project.model(mlp(seed=1))
    monkeypatch.setattr(local.LocalFileSystem, "put_file", lambda self, source, path: self.pipe_file(path, b"torn"))
    project.run("--trt-update", "--trt-accept").fails("error", "has other bytes")
    assert project.stored() == before


def test_a_store_can_be_tried_before_a_search(project):
    (project.path / "shelf").mkdir()
    store_of(project, "shelf").require_writable()
    assert [path.name for path in project.path.glob("shelf/*")] == ["write-test"]
    with pytest.raises(Problem, match="is not a folder"):
        store_of(project, "absent").require_writable()


def test_an_update_tries_the_store_before_it_builds(project):
    assert project.run("--trt-update", "--trt-store=absent").fails("error", "is not a folder").guard["trials"] == []
    project.run("--trt-store=absent").fails("no-pin", "--trt-update --trt-store=absent")
    assert "hunter22" not in project.run("--trt-store=none://me:hunter22@place").says("has a password").text


def test_prune_keeps_a_local_copy_that_the_store_has_lost(project):
    pinned(project)
    (project.path / "shelf").mkdir()
    command("push", "--trt-store=shelf")
    shutil.rmtree(project.path / "shelf" / "engines")
    assert "the store has no good copy" in command("prune", "--delete", "--trt-store=shelf")
    assert project.engine_path.exists()
    assert not list(project.path.glob("trt_pins/references/*"))


def test_files_that_were_moved_to_the_store_by_hand_are_found(project):
    pin = pinned(project)
    (project.path / "shelf").mkdir()
    (project.path / "trt_pins" / "engines").rename(project.path / "shelf" / "engines")
    assert store_of(project, f"file://{project.path}/shelf").engine(pin).paths[0].is_file()


@pytest.mark.skipif(http_client is None, reason="aiohttp is not installed")
def test_over_http_an_outage_is_not_a_missing_file(project, shelf):
    answer = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(answer[0]) if answer else super().send_head()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=shelf)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        flag = f"--trt-store=http://127.0.0.1:{server.server_port}"
        try:
            command("verify", flag)
            answer[:] = [503]
            assert "could not be read" in command("verify", flag, status=1)
            answer[:] = [404]
            assert "lacks a file" in command("verify", flag, status=1)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "url",
    [
        "none://me:hunter22@place",
        "none://me:hun/ter22@place",
        "none://me@firm:hunter22@place",
        "none://place?sig=hunter22",
        "none://place/folder#hunter22",
        "file:///folder#hunter22",
        "none:/place#hunter22",
        "place/folder?hunter22",
        "me:hunter22@place/folder",
    ],
)
def test_a_url_with_a_credential_is_refused_and_not_repeated(project, url):
    with pytest.raises(Problem, match="has a password or a query") as raised:
        store_of(project, url)
    assert "ter22" not in str(vars(raised.value))
    assert "ter22" not in str(command("verify", f"--trt-store={url}", "--json", status=2))
    assert "ter22" not in project.run(f"--trt-store={url}").says("has a password or a query").text


def test_a_folder_may_have_any_name(project):
    assert store_of(project, "./C#/store?").remote.name == "./C#/store?"


def test_a_clients_message_loses_its_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "one-secret")
    monkeypatch.setenv("FSSPEC_SFTP", '{"password": "two-secret"}')
    text = without_secrets("one-secret, two-secret at x://me:3-secret@place/file?Signature=4-secret failed")
    assert text == "***, *** at x://***@place/file?*** failed"
    assert without_secrets("'x://place/a#5-secret' and x://place?6-secret") == "'x://place/a#***' and x://place?***"


def test_a_missing_package_or_an_unfit_protocol_is_named(project, monkeypatch):
    pinned(project)
    assert "ends with the run" in command("push", "--trt-store=memory://pins", status=2)
    assert "is a chain" in command("push", "--trt-store=simplecache::file://shelf", status=2)
    assert "Protocol not known" in command("push", "--trt-store=none://pins", status=1)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "pip install fsspec" in command("push", "--trt-store=.", status=1)
    assert "pip install s3fs" in command("push", "--trt-store=s3://pins", status=1)
