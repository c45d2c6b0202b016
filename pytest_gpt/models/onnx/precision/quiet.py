"""Keeping the quantiser's standing advice out of a trial's log."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_advice() -> Iterator[None]:
    """ONNX Runtime suggests pre-processing at every call, which a guard's user cannot act on."""

    def wanted(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Please consider")

    logging.root.addFilter(wanted)
    try:
        yield
    finally:
        logging.root.removeFilter(wanted)
