"""In pytest's cache: which engine a test passed on when it last ran, where a function builds that anew each time."""

from __future__ import annotations

import pytest

from pytest_gpt.hooks.naming import pin_id
from pytest_gpt.store.names import stem


def read(item: pytest.Item) -> str:
    cache = getattr(item.config, "cache", None)
    if not cache:
        return ""
    return str(cache.get(_key(item), ""))


def write(item: pytest.Item, receipt: str) -> None:
    cache = getattr(item.config, "cache", None)
    if cache and receipt != read(item):
        cache.set(_key(item), receipt)


def _key(item: pytest.Item) -> str:
    return f"pytest-gpt/receipts/{stem(pin_id(item))}"
