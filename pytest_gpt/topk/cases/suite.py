"""The options of `check_topk` and of the `trt_topk` marker: what a kernel promises, and what it takes."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pytest_gpt.core.problem import nearest
from pytest_gpt.topk import devices
from pytest_gpt.topk.oracle.arrays import FORMATS, format_of
from pytest_gpt.topk.oracle.rules import Rules, integer, one_of, several, whole, wholes

LEVELS = ("valid", "values", "set", "order", "batch", "context")
_RULES = tuple(field.name for field in dataclasses.fields(Rules))
_DEFAULTS: dict[str, Any] = {
    "determinism": "set",
    "dtypes": "float32",
    "device": None,
    "min_width": 1,
    "max_width": None,
    "width_multiple": 1,
    "max_rows": None,
    "contiguous": False,
    "alignment": 1,
    "index_dtype": "int32",
    "min_length": 0,
    "page_size": 1,
    "scale": "default",
    "isolate": False,
    "timeout": None,
    "boundaries": (),
    "repeats": 5,
    "seed": 0,
    "only": None,
    "skip": (),
    "save_to": ".topk_failures",
}
_WIDTHS = {"default": 65_536, "serving": 1 << 20}
_ROWS = {"default": 1024, "serving": 1 << 17}
_TIMEOUT = 60.0
KEYWORDS = ("k", *_RULES, *_DEFAULTS)


@dataclass(frozen=True)
class Suite:
    k: tuple[int, ...]
    rules: Rules
    determinism: tuple[str, ...]
    dtypes: tuple[str, ...]
    device: str | None
    min_width: int
    declared_width: int | None
    width_multiple: int
    declared_rows: int | None
    contiguous: bool | str
    alignment: int
    index_dtype: str
    min_length: int
    page_size: int
    scale: str
    timeout: float | None
    """For one launch. Only an isolated kernel has one."""
    boundaries: tuple[int, ...]
    repeats: int
    seed: int
    only: tuple[str, ...] | None
    skip: tuple[str, ...]
    save_to: str | None

    @property
    def max_width(self) -> int:
        """Of the cases that every scale has."""
        return self.declared_width or _WIDTHS["default"]

    @property
    def max_rows(self) -> int:
        return self.declared_rows or _ROWS["default"]

    @property
    def at_scale(self) -> Suite:
        """With the limits that no case passes, at this scale."""
        width, rows = self.declared_width or _WIDTHS[self.scale], self.declared_rows or _ROWS[self.scale]
        return dataclasses.replace(self, declared_width=width, declared_rows=rows)

    @property
    def compared(self) -> str | None:
        """What must be the same in two answers to one question: order, set, values or nothing."""
        levels = set(self.determinism)
        if "order" in levels:
            return "order"
        if levels & {"set", "batch", "context"}:
            return "set"
        return "values" if "values" in levels else None

    def widths(self, k: int, dtype: str) -> range:
        """Every width that the kernel takes."""
        step = math.lcm(self.width_multiple, max(self.alignment * 8 // FORMATS[dtype].bits, 1))
        return range(math.ceil(max(k, self.min_width, self.min_length) / step) * step, self.max_width + 1, step)

    def options(self) -> dict[str, Any]:
        """What `declare` makes this suite from."""
        plain = dataclasses.asdict(self)
        plain |= {"max_width": plain.pop("declared_width"), "max_rows": plain.pop("declared_rows")}
        return {**plain.pop("rules"), **plain, "save_to": self.save_to or False}

    def but(self, **options: Any) -> Suite:
        return declare(self.options() | options)


def declare(options: Mapping[str, Any]) -> Suite:
    for name in options:
        if name not in KEYWORDS:
            raise TypeError(f"{name}= is not an option of the top-k checker. {nearest(name, KEYWORDS)}")
    if "k" not in options:
        raise TypeError("k= is missing. Give the k to test, or a list of them.")
    given = {**_DEFAULTS, **options}
    one_of("contiguous", given["contiguous"], (False, True, "rows"))
    one_of("scale", given["scale"], tuple(_WIDTHS))
    index_dtype = format_of(given["index_dtype"], "index_dtype").name
    one_of("index_dtype", index_dtype, ("int32", "int64"))
    suite = Suite(
        k=wholes("k", given["k"], 1),
        rules=Rules(**{name: given[name] for name in _RULES if name in given}),
        determinism=choices("determinism", given["determinism"], LEVELS),
        dtypes=several([format_of(dtype, "dtypes").name for dtype in _some("dtypes", given["dtypes"])]),
        device=devices.named(given["device"]),
        min_width=whole("min_width", given["min_width"], 1),
        declared_width=None if given["max_width"] is None else whole("max_width", given["max_width"], 1),
        width_multiple=whole("width_multiple", given["width_multiple"], 1),
        declared_rows=None if given["max_rows"] is None else whole("max_rows", given["max_rows"], 1),
        contiguous=given["contiguous"],
        alignment=whole("alignment", given["alignment"], 1),
        index_dtype=index_dtype,
        min_length=integer("min_length", given["min_length"]),
        page_size=whole("page_size", given["page_size"], 1),
        scale=given["scale"],
        timeout=_timeout(given["isolate"], given["timeout"], "isolate" in options),
        boundaries=wholes("boundaries", given["boundaries"], 1, needed=False),
        repeats=whole("repeats", given["repeats"], 5),
        seed=whole("seed", given["seed"], 0),
        only=None if given["only"] is None else _names("only", _some("only", given["only"])),
        skip=_names("skip", several(given["skip"])),
        save_to=_folder(given["save_to"]),
    )
    _check_limits(suite)
    return suite


def _timeout(isolate: Any, seconds: Any, explicit: bool) -> float | None:
    one_of("isolate", isolate, (False, True))
    if seconds is None:
        return _TIMEOUT if isolate else None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= 86_400:
        raise ValueError(f"timeout takes seconds, above 0 and up to a day, not {seconds!r}.")
    if explicit and not isolate:
        raise ValueError("timeout= needs isolation, since only a process can be stopped. Leave isolate=False out.")
    return float(seconds)


def _check_limits(suite: Suite) -> None:
    if suite.page_size > 1 << 16:
        raise ValueError(f"page_size={suite.page_size} is over the limit of 65,536.")
    if suite.min_length > suite.max_width:
        raise ValueError(f"min_length={suite.min_length} is past max_width={suite.max_width}. Raise max_width.")
    one_of("alignment", suite.alignment, [1 << power for power in range(9)])
    for k in suite.k:
        if not any(width > k for dtype in suite.dtypes for width in suite.widths(k, dtype)[-1:]):
            raise ValueError(
                f"No width above k={k} fits min_width={suite.min_width}, max_width={suite.max_width}, "
                f"width_multiple={suite.width_multiple} and alignment={suite.alignment}. Raise max_width."
            )
        for dtype in suite.dtypes:
            if not suite.widths(k, dtype):
                raise ValueError(f"No row of {dtype} fits alignment={suite.alignment}. Raise max_width.")
    for boundary in suite.boundaries:
        if boundary > suite.max_width:
            raise ValueError(f"boundaries: {boundary} is past max_width={suite.max_width}. Raise max_width.")


def choices(name: str, given: Any, allowed: tuple[str, ...]) -> tuple[str, ...]:
    for choice in _some(name, given):
        one_of(name, choice, allowed)
    return several(given)


def _some(name: str, given: Any) -> tuple[Any, ...]:
    if not several(given):
        raise ValueError(f"{name} is empty, so nothing would be checked. Name at least one.")
    return several(given)


def _names(name: str, given: tuple[Any, ...]) -> tuple[str, ...]:
    for item in given:
        if not isinstance(item, str):
            raise TypeError(f"{name} takes names, not {item!r}.")
    return given


def _folder(given: Any) -> str | None:
    if given is False:
        return None
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"save_to takes a folder, or False to save nothing, not {given!r}.")
    return str(os.fspath(given))
