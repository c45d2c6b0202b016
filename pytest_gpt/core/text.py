"""Text from runtimes and users, made fit to print and to store."""

from __future__ import annotations

import re

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text without colour codes, and without the characters that a terminal acts on or XML forbids."""
    return _UNPRINTABLE.sub(" ", _ESCAPES.sub("", text))


def rounded(value: float, digits: int = 3) -> str:
    """A number to so many significant digits, but with thousands written out, as in `12,345`."""
    if 10**digits - 0.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def to_digits(value: float, digits: int = 4) -> float:
    """A number to store, cut to so many significant digits."""
    return float(f"{value:.{digits}g}")


def one_line(text: str) -> str:
    """The text as one printable line, so that no part of it can pass for a line of our report."""
    return " ".join(printable(text).splitlines())
