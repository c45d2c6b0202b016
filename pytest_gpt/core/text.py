"""Text from runtimes and users, made fit to print and to store."""

from __future__ import annotations

import re

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without colour codes, and without the characters that a terminal acts on or XML forbids."""
    return _UNPRINTABLE.sub(" ", _ESCAPES.sub("", text))


def rounded(value: float, digits: int = 3) -> str:
    """Without an exponent for thousands."""
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def one_line(text: str) -> str:
    """Printable, and with no line break that could start a line that reads as ours."""
    return " ".join(printable(text).splitlines())
