"""Engines and references at an fsspec URL, and this machine's cache of them."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.core.verdicts import Verdict

if TYPE_CHECKING:
    from pytest_gpt.store.pin import Blob

_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "http", "https"}
"""These show a file only once all of it has arrived, and have no folders to make."""

_PACKAGES = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "abfs": "adlfs",
    "az": "adlfs",
    "sftp": "paramiko",
    "ssh": "paramiko",
    "http": "aiohttp requests",
    "https": "aiohttp requests",
}
"""What to install for each protocol."""
_CLIENT_LOGGERS = {
    *("fsspec", "s3fs", "aiobotocore", "botocore", "gcsfs", "google", "adlfs", "azure", "paramiko"),
    *("aiohttp", "urllib3", "requests", "requests_oauthlib", "oauthlib", "msal"),
}
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASS|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_PASSWORD = re.compile(r"://[^/@:]*:.*@|(^|/)/?[^/\\]*:[^/\\]*@|https?://[^/]*@", re.IGNORECASE | re.DOTALL)
"""Finds `user:password@`, even if the scheme is mistyped or missing. Over HTTP a lone `user@` is a token."""
_FOLDER = re.compile(r"/(?!/)|[.~\\]|[A-Za-z]:[/\\]")


class StoreFailure(Problem):
    """The store did not give or take a file. That says nothing against the pin, so no flag accepts it."""

    def __init__(self, headline: str, *steps: str, **details: str) -> None:
        super().__init__(headline, *steps, verdict=Verdict.ERROR, details=details.items())


class BadCopy(StoreFailure):
    """The store answers, and lacks the file or has other bytes under its name."""


def cache_folder() -> Path:
    chosen = os.environ.get("PYTEST_GPT_CACHE")
    if chosen:
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(base), "pytest-gpt")


def cached(blob: Blob, kind: str) -> Path | None:
    """The cache's copy of a file, if it has one with the right hash."""
    path = cache_folder() / kind / blob.file
    if path.is_file() and files.sha256(path) == blob.sha256:
        return path
    return None


def check_url(url: str) -> None:
    """Refuse a URL that holds a secret, or that would not really store files. No message repeats the URL."""
    is_plainly_a_folder = _FOLDER.match(url) and "://" not in url
    if _PASSWORD.search(url) or (("?" in url or "#" in url) and not is_plainly_a_folder):
        raise Problem(
            "the store's URL has a password or a query or a fragment, which would show in logs and in version control",
            "Give the bare URL, and the credentials in the environment, as in AWS_ACCESS_KEY_ID or "
            "FSSPEC_SFTP_PASSWORD. Start a folder that has # or ? in its name with / or ./.",
        )
    if "memory://" in url:
        raise Problem("a store in memory ends with the run", "Give the URL of a bucket, a server or a folder.")
    if "::" in url.partition("://")[0]:
        raise Problem(
            "the store's URL is a chain, whose first link could answer for a file that was never stored",
            "Give only the part after the last ::. Files are cached anyway.",
        )


class Remote:
    """Files lie at `URL/engines/NAME` and `URL/references/NAME`. Nothing is ever deleted there."""

    def __init__(self, url: str, root: Path) -> None:
        self.name = re.sub(r"://[^/]*@", "://***@", url)
        place = url.removeprefix("file://")
        self._folder: Path | None = None
        if "://" in place:
            self._url = place
            self._protocol = place.partition("://")[0]
        else:
            self._folder = root / os.path.expanduser(place)
            self._url = str(self._folder)
            self._protocol = "file"

    def fetch(self, blob: Blob, kind: str) -> Path:
        """The file in the cache, with its hash checked."""
        path = cache_folder() / kind / blob.file
        if not cached(blob, kind):
            with _cache_errors(), files.atomic(path) as file:
                self._download(blob, kind, file.write)
        return path

    def check(self, blob: Blob, kind: str) -> None:
        """Raise `BadCopy` unless the store's own copy is right, whatever the cache has."""
        self._download(blob, kind, len)

    def put(self, blob: Blob, kind: str, source: Path) -> bool:
        """Upload a file and read it back. Return False if the store had it already."""
        try:
            self.check(blob, kind)
            uploaded = False
        except BadCopy:
            self._upload(f"{kind}/{blob.file}", lambda system, path: system.put_file(str(source), path))
            self.check(blob, kind)
            uploaded = True
        if not cached(blob, kind):
            with _cache_errors():
                files.copy(source, cache_folder() / kind / blob.file)
        return uploaded

    def require_writable(self) -> None:
        self._upload("write-test", lambda system, path: system.pipe_file(path, b"pytest-gpt\n"))

    def exists(self) -> bool:
        """Whether there is anything at the URL. An outage raises."""
        system, base = self._opened
        with self._errors("be reached"):
            try:
                system.info(base)
            except FileNotFoundError:
                return False
        return True

    def _upload(self, name: str, send: Callable[[Any, str], object]) -> None:
        system, base = self._opened
        path = f"{base}/{name}"
        with self._errors("be written to"):
            if self._protocol in _OBJECT_STORES:
                send(system, path)
                return
            folder = path.rpartition("/")[0]
            partial = f"{folder}/.{uuid.uuid4().hex}.partial"
            system.makedirs(folder, exist_ok=True)
            send(system, partial)
            system.mv(partial, path)

    def _download(self, blob: Blob, kind: str, take: Callable[[bytes], object]) -> None:
        """Pass a stored file to `take` in chunks, and raise `BadCopy` at the end if it is not the pinned one."""
        total = hashlib.sha256()
        size = 0
        with closing(self._chunks(f"{kind}/{blob.file}")) as chunks:
            for chunk in chunks:
                total.update(chunk)
                size += len(chunk)
                if size > blob.bytes:
                    break
                take(chunk)
        if (size, total.hexdigest()) != (blob.bytes, blob.sha256):
            raise self._bad_copy("has other bytes than the pinned ones", f"{kind}/{blob.file}")

    def _chunks(self, name: str) -> Generator[bytes, None, None]:
        system, base = self._opened
        with self._errors("be read"):
            try:
                with system.open(f"{base}/{name}", "rb") as file:
                    while chunk := file.read(1 << 23):
                        yield chunk
            except FileNotFoundError as error:
                # fsspec's HTTP client calls every failure a missing file, and keeps the real one as the cause.
                cause = error.__cause__
                if cause and self._protocol.startswith("http") and getattr(cause, "status", None) != 404:
                    raise cause from None
                raise self._bad_copy("lacks a file that the pin names", name) from None

    def _bad_copy(self, fault: str, name: str) -> BadCopy:
        return BadCopy(
            f"the store {self.name} {fault}",
            "Check the URL. Or upload the file from a machine that has it:  pytest-gpt push",
            "If every copy is lost, delete the pin and pin again. That shows in pytest-gpt diff.",
            file=name,
        )

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        if self._folder and not self._folder.is_dir():
            # Making it would put the engines on the local disk, under the mount point of an absent share.
            raise StoreFailure(f"the store {self.name} is not a folder", "Mount or create it, or correct trt_store.")
        with self._errors("be opened"):
            try:
                system, base = _without_listings_cache(self._url)
            except ImportError as error:
                advice = _advice_to_install(self._protocol, error)
                raise StoreFailure(f"the store {self.name} needs a package that is not installed", advice) from None
        return system, base.rstrip("/")

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            with _quiet_clients(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except Problem:
            raise
        except Exception as error:  # Each file system has exceptions of its own.
            raise StoreFailure(
                f"the store {self.name} could not {action}",
                "Check the URL, the network and the credentials, then run it again. No pin was changed.",
                reason=without_secrets(reason(error, 100_000))[:500],
            ) from None


def _advice_to_install(protocol: str, error: ImportError) -> str:
    if protocol in _PACKAGES:
        return f"Install it with:  pip install {_PACKAGES[protocol]}"
    if error.name:
        return f"Install it with:  pip install {error.name.partition('.')[0]}"
    return str(error)


def _without_listings_cache(url: str) -> tuple[Any, str]:
    """Open a URL's file system so that it remembers no listing, which would hide what others have stored since."""
    import fsspec

    try:
        system, base = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except Exception as error:
        # Some file systems, such as SFTP's, hand every option on to a client that does not know this one. fsspec does
        # not say which do, and a client may refuse with any exception, so only the option's name in the message tells
        # that from an outage. Trying again after every error would wait out each timeout twice.
        if not isinstance(error, TypeError) and "use_listings_cache" not in str(error):
            raise
        system, base = fsspec.core.url_to_fs(url)
        system.dircache = fsspec.dircache.DirCache(use_listings_cache=False)
    return system, base


@contextmanager
def _quiet_clients() -> Iterator[None]:
    """Silence the loggers of the stores' clients. They log signed headers, which pytest would put in its reports."""
    known = [name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] in _CLIENT_LOGGERS]
    levels = {logger: logger.level for logger in map(logging.getLogger, {*_CLIENT_LOGGERS, *known})}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def without_secrets(text: str) -> str:
    """A client's message, less the users, queries and fragments of its URLs and the values of secret variables."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 6]
    for name, value in os.environ.items():
        if name.startswith("FSSPEC_") and value.startswith("{"):  # All of one file system's options, as JSON.
            secrets += re.findall(r':\s*"([^"]{6,})"', value)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"://[^/\s]*@", "://***@", text)
    text = re.sub(r"(://[^\s'\"?#]*[?#])[^\s'\"]+", r"\1***", text)
    return re.sub(r"\?[\w.-]+=[^\s'\"]*", "?***", text)  # Some clients show a request's path without its host.


@contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFailure(
            f"the cache {cache_folder()} could not be written: {error.strerror}",
            "Free some space, or name another folder in the variable PYTEST_GPT_CACHE.",
        ) from None
