"""Which cases a suite has. Values, widths, batch sizes and windows are crossed by design, and no seed changes that."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from pytest_gpt.core.problem import nearest
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import hints, schedules
from pytest_gpt.topk.cases.families import FLOATS_ONLY, MASKED, VALUES, overflow
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.oracle.arrays import FORMATS

ARGUMENTS = ("lengths", "starts", "hint", "out", "ks", "page_table")
CUDA_PROBES = ("graph", "stream", "busy")
_LEVEL_OF = {"batch": "batch", "any_hint": "context"} | dict.fromkeys(CUDA_PROBES, "context")
ADDED = ("schedules", "queued", "other_k")
"""The default families that a file of pinned answers may be older than."""
TENTATIVE = ("other_k", "unlimited_k")
"""The families of inputs that the kernel did not say it takes. It may refuse them."""
FAMILIES = (
    *VALUES,
    *("overflow", "widths", "rows", "padding", "ragged", "poison", "origin", "hints", "layout"),
    *("state", "dirty_out", "repeat", *_LEVEL_OF),
    *(*ADDED, "masked", "negative", "unlimited_k", "serving"),
)
_COLUMN_STRIDES = ("strided", "transposed", "reversed")
LAYOUTS = ("contiguous", "offset", "padded", *_COLUMN_STRIDES, "far", "aliased")
_TALL = 65_601
_SERVING_BYTES = 1_700_000_000
"""For the arrays of one call. The rest of 2 GB is for Python, its libraries and the oracle."""
_TIERS = (6144, 12_288, 20_480, 24_576)
_NEEDS = {"full": (), "starts": ("starts",), "windows": ("lengths", "starts"), "short_windows": ("lengths", "starts")}


@dataclass(frozen=True)
class Case:
    family: str
    k: int
    dtype: str
    rows: int
    width: int
    values: str = "mixed"
    """A family of values, or: mixed (all of them), ties, edges, overflow, masked, pool."""
    window: str = "full"
    hint: str | None = "stale"
    layout: str = "contiguous"
    probe: str = "once"
    capacity: int = 0

    @property
    def name(self) -> str:
        parts = [self.family, f"k{self.k}", self.dtype, f"{self.rows}x{self.width}"]
        parts += [f"ties{self.capacity}"] if self.capacity else []
        parts += [self.window] if self.window != "full" else []
        parts += [str(self.hint)] if self.family == "hints" else []
        parts += [self.layout] if self.layout != "contiguous" else []
        parts += ["alone"] if self.probe == "alone" else []
        return "-".join(parts)

    @property
    def needs(self) -> tuple[str, ...]:
        """The arguments that a kernel must take for this case to mean anything."""
        extra = {"hints": ("hint",), "any_hint": ("hint",), "dirty_out": ("out",), "unlimited_k": ("ks",)}
        return (*_NEEDS.get(self.window, ("lengths",)), *extra.get(self.family, ()))


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    left_out: dict[str, str]
    """What the options leave out, and why."""


def plan(suite: Suite) -> Plan:
    crossed = (case for k, dtype in product(suite.k, suite.dtypes) for case in Crossing(suite, k, dtype).all())
    # What may take the GPU down for no fault of the kernel's comes last.
    every = {case.name: case for case in sorted(crossed, key=lambda case: case.family in TENTATIVE)}
    _check_names("skip", suite.skip, [*FAMILIES, *ARGUMENTS], every)
    _check_names("only", suite.only or (), FAMILIES, every)
    cases: list[Case] = []
    left_out: dict[str, str] = {}
    for case in every.values():
        if omission := omitted(case, suite):
            left_out.setdefault(*omission)
        elif suite.only is None or {case.family, case.name} & set(suite.only):
            cases.append(case)
    for what in {case.family for case in cases}:
        left_out.pop(what, None)
    for name in suite.only or ():
        if not any(name in (case.family, case.name) for case in cases):
            raise ValueError(f"only: {name} has no case under these options ({left_out.get(name, 'see the limits')}).")
    if not cases:
        raise ValueError("skip leaves no case, so nothing would be checked.")
    return Plan(cases, left_out | _limits(suite))


def cannot_run(case: Case, suite: Suite) -> str | None:
    """Why a probe that was asked for cannot run."""
    if case.layout in ("far", "aliased") and devices.is_cuda(suite.device) and not devices.has_cuda_bindings():
        return "offsets past 2^31 need cuda-bindings"
    if case.probe in CUDA_PROBES and not devices.is_cuda(suite.device):
        return 'it needs device="cuda"'
    return "it needs max_rows of 2 or more" if case.probe == "batch" and suite.max_rows < 2 else None


def too_large(case: Case, suite: Suite, arguments: Collection[str]) -> bool:
    """Whether one call with these arguments would break the bound on memory of scale="serving"."""
    score, index = FORMATS[case.dtype].bits // 8, FORMATS[suite.index_dtype].bits // 8
    row = 0.0 if case.layout == "aliased" else case.width * score
    if suite.rules.output == "mask":
        row += case.width * (score + 2)
    else:
        row += case.k * (index if "out" in arguments else 8)
    row += case.k * index * ("hint" in arguments)
    row += (case.width * index / suite.page_size + case.k * 4) * ("page_table" in arguments)
    return suite.scale == "serving" and case.rows * row > _SERVING_BYTES


def value_families(suite: Suite, dtype: str) -> list[str]:
    """The families that may appear in any row, of their own cases or of mixed ones."""
    return [name for name in VALUES if name not in suite.skip and not _unfit(name, suite, dtype)]


def edges(suite: Suite) -> list[int]:
    """The sizes at which kernels change their ways."""
    powers = (1 << power for power in range(1, suite.max_width.bit_length()))
    return sorted({*powers, *(tier for tier in _TIERS if tier <= suite.max_width), *suite.boundaries})


def _check_names(option: str, names: Iterable[str], known: Iterable[str], cases: dict[str, Case]) -> None:
    for name in names:
        if name not in known and name not in cases:
            raise ValueError(
                f"{option}: {name!r} is no family or case. {nearest(name, cases if '-' in name else known)}"
            )


def _unfit(family: str, suite: Suite, dtype: str) -> str | None:
    if family in (*FLOATS_ONLY, "masked") and not FORMATS[dtype].floating:
        return "the scores are integers"
    return 'nan="forbid"' if family == "nans" and suite.rules.nan == "forbid" else None


def omitted(case: Case, suite: Suite) -> tuple[str, str] | None:
    for name in (case.family, case.name, *case.needs):
        if name in suite.skip:
            return (f"cases with {name}=" if name in ARGUMENTS else name), "skip="
    if why := _unfit(case.family, suite, case.dtype):
        return case.family, why
    level = _LEVEL_OF.get(case.family)
    if level and level not in suite.determinism:
        return case.family, f'determinism does not list "{level}"'
    if case.family == "repeat" and not suite.compared:
        return case.family, 'determinism="valid"'
    if case.family == "masked" and suite.rules.masked is None:
        return case.family, "masked=None"
    if case.family == "negative" and suite.min_length >= 0:
        return f"lengths under {suite.min_length:,}", "min_length"
    if case.family == "dirty_out" and suite.rules.output == "mask":
        return case.family, 'output="mask"'
    if case.layout in ("padded", *_COLUMN_STRIDES) and suite.contiguous is True:
        return "strided views", "contiguous=True"
    if case.layout in _COLUMN_STRIDES and suite.contiguous:
        return "views with a column stride", 'contiguous="rows"'
    if case.layout in _COLUMN_STRIDES and suite.alignment * 8 > FORMATS[case.dtype].bits:
        return "views with a column stride", f"alignment={suite.alignment}"
    return None


def within_limits(case: Case, suite: Suite) -> bool:
    """Whether a kernel with this suite's options takes the case, which may be another suite's."""
    whole = suite.at_scale
    fits = case.width in whole.widths(case.k, case.dtype) and (case.rows <= whole.max_rows or case.probe == "alone")
    return fits and not omitted(case, suite) and not (case.layout == "far" and suite.contiguous is True)


def _far_layout(suite: Suite, widths: range) -> tuple[str, int, int] | None:
    """How to reach offsets past 2^31, and past 2^32 if the limits allow it: a layout, the rows and the width."""
    if suite.contiguous is not True:
        return ("far", 5, 0) if suite.max_rows >= 3 else None
    width = 1 << widths[-1].bit_length() - 1
    rows = [count for bits in (32, 31) if (count := (1 << bits) // width + 7) <= suite.max_rows]
    return ("aliased", rows[0], width) if devices.is_cuda(suite.device) and rows and width in widths else None


def _limits(suite: Suite) -> dict[str, str]:
    whole = suite.at_scale
    limits = {f"widths over {whole.max_width:,}": "max_width", f"batches over {whole.max_rows:,}": "max_rows"}
    if suite.scale != "serving":
        limits["offsets past 2^31"] = 'scale is not "serving"'
    elif not _far_layout(whole, whole.widths(suite.k[0], suite.dtypes[0])):
        limits["offsets past 2^31"] = "they need a row stride, or on a GPU limits that allow so many scores"
    limits[f"k other than {', '.join(map(str, suite.k))} and those beside it"] = "k"
    if suite.min_width > min(suite.k):
        limits[f"widths under {suite.min_width:,}"] = "min_width"
    if suite.width_multiple > 1:
        limits[f"widths that {suite.width_multiple} does not divide"] = "width_multiple"
    if suite.alignment > 1:
        limits["misaligned rows"] = f"alignment={suite.alignment}"
    limits[f"dtypes other than {', '.join(suite.dtypes)}"] = "dtypes"
    if suite.only is not None:
        limits[f"all but {', '.join(suite.only)}"] = "only="
    return limits


class Crossing:
    """The cases for one k and one dtype."""

    def __init__(self, suite: Suite, k: int, dtype: str) -> None:
        self.suite, self.k, self.dtype = suite, k, dtype
        self.widths = suite.widths(k, dtype)
        self.narrow, self.medium, self.wide, self.widest = 2 * k + 37, 3 * k + 2501, k + 16_411, self.widths[-1]
        self.recipes = sum(map(len, VALUES.values()))

    def all(self) -> Iterator[Case]:
        for cases in (self._values, self._sizes, self._windows, self._arguments, self._probes, self._schedules):
            yield from cases()
        yield from self._other_ks()
        if self.suite.scale == "serving":
            yield from Crossing(self.suite.at_scale, self.k, self.dtype)._serving()

    def case(self, family: str, rows: int, width: int, **more: str | int | None) -> Case:
        """A case at the nearest shape that the kernel takes, rounding the width up."""
        step = self.widths.step
        width = min(max(-(-width // step) * step, self.widths[0]), self.widest)
        return replace(Case(family, self.k, self.dtype, min(rows, self.suite.max_rows), width), **more)  # type: ignore[arg-type]

    def _every_recipe(self, family: str, count: int, width: int, **more: str | int | None) -> Case:
        """A row for each recipe. A kernel that takes fewer rows at once gets them one at a time."""
        case = self.case(family, count, width, **more)
        return replace(case, rows=count, probe="alone") if count > case.rows else case

    def _values(self) -> Iterator[Case]:
        for name, recipes in VALUES.items():
            rows = max(len(recipes), 3)
            for width, hint in ((self.k + 5, "stale"), (self.medium, None), (self.wide, "exact")):
                yield self._every_recipe(name, rows, width, values=name, hint=hint)
            yield self.case(name, 261, self.narrow, values=name)
            yield replace(self.case(name, rows, self.widest, values=name, probe="alone"), rows=rows)
            yield self._every_recipe(name, 3 * rows, self.medium, values=name, window="ragged")

    def _sizes(self) -> Iterator[Case]:
        k, step, sizes = self.k, self.widths.step, edges(self.suite)
        for capacity in sizes:
            if max(k // 2, 16) <= capacity < self.widest - k or capacity in self.suite.boundaries:
                roomy = capacity in (2048, 4096, 8192, 16_384, *self.suite.boundaries)
                for width in (capacity * 5 // 4 + 2 * k, *([self.widest] if roomy else [])):
                    yield self._every_recipe("overflow", len(overflow(1)), width, values="overflow", capacity=capacity)
        beside = [size + shift for size in (k, 2 * k, *sizes, self.widest) for shift in (-step, 0, 1)]
        for width in sorted({*beside, 1001, 10_007, 50_021}):
            yield self._every_recipe("widths", 5, width, values="edges")
        most = self.suite.max_rows
        batches = (*(1 << power for power in range(most.bit_length())), *self.suite.boundaries, most)
        for rows in sorted({size + shift for size in batches if size <= most for shift in (-1, 0, 1)} - {0}):
            yield self.case("rows", rows, self.narrow)
        for rows, width in ((33, self.widest), (133, self.wide), (261, self.wide), (most, self.narrow + 1024)):
            yield self.case("rows", rows, width)

    def _windows(self) -> Iterator[Case]:
        for rows, width in ((15, self.k), (self.recipes, self.narrow), (15, self.widest), (261, self.medium)):
            yield self._every_recipe("padding", min(rows, max(self.suite.max_rows, 15)), width, window="short")
            yield self.case("origin", rows, width, window="starts")
            yield self.case("origin", rows, width, window="windows")
        yield self._every_recipe("padding", 15, self.medium, window="short_windows")
        for window, (rows, width) in product(
            ("ragged", "bimodal"), ((2, self.medium), (20, self.widest), (261, self.wide))
        ):
            yield self.case("ragged", rows, width, window=window)
        yield self._every_recipe("ragged", 3 * len(edges(self.suite)), self.widest, values="edges", window="edges")
        for window, width in product(("trimmed", "windows"), (self.narrow, self.medium, self.widest)):
            yield self._every_recipe("poison", 12, width, values="normal", window=window)
        for rows, width in (
            (1, self.medium),
            (7, self.narrow),
            (4, self.widest),
            (21, self.widest),
            (261, self.medium),
        ):
            yield self.case("negative", rows, width, values="edges", window="negative")
        for width in (self.k + 5, self.medium, self.widest):
            yield self._every_recipe("masked", len(MASKED), width, values="masked")
        yield self._every_recipe("masked", 3 * len(MASKED), self.medium, values="masked", window="ragged")

    def _arguments(self) -> Iterator[Case]:
        for kind in hints.KINDS:
            yield self.case("hints", self.recipes, self.medium, hint=kind)
            yield self.case("hints", 7, self.widest, hint=kind, values="ties")
            yield self.case("hints", 21, self.wide, hint=kind, window="ragged")
            yield self.case("hints", 21, self.medium, hint=kind, window="windows")
        for layout in ("offset", "padded", *_COLUMN_STRIDES):
            if layout != "reversed" or self.suite.device is None:  # PyTorch has no negative strides.
                for rows, width in ((1, self.medium), (21, self.narrow), (5, 16_384 + self.k)):
                    yield self.case("layout", rows, width, layout=layout, values="edges")

    def _probes(self) -> Iterator[Case]:
        shapes = [(1, self.widest), (7, self.widest), (21, self.narrow), (21, self.wide), (261, self.medium)]
        past_boundaries = [(7, boundary + 1) for boundary in self.suite.boundaries]
        for probe in ("state", "dirty_out", "repeat", *_LEVEL_OF):
            for rows, width in shapes + (past_boundaries if probe == "repeat" else []):
                yield self.case(probe, rows, width, values="ties", probe=probe)
            yield self.case(probe, 21, self.wide, values="ties", probe=probe, window="ragged")
            yield self.case(probe, 15, self.narrow, values="ties", probe=probe, window="short")
        yield self.case("repeat", self.recipes, self.medium, probe="repeat")
        queued = {"values": "edges", "probe": "queued"}
        yield self.case("queued", 2, self.k + 37, **queued)
        if devices.is_cuda(self.suite.device):  # Where thousands of wide launches take no time.
            yield self.case("queued", 2, self.widest, **queued)
            yield self.case("queued", 8, self.widest, values="pool", probe="queued", window="runs3")

    def _schedules(self) -> Iterator[Case]:
        multiprocessors = devices.multiprocessors(self.suite.device)
        for rows, schedule in schedules.batches(multiprocessors):
            if 1 <= rows <= self.suite.max_rows or (rows > 1 and schedule == "mixed_runs"):
                yield self.case("schedules", rows, self.widest, values="pool", window=schedule)
        if self.suite.rules.output == "mask":
            for rows in (3, 8, 32, 2 * multiprocessors + 37):
                yield self.case("unlimited_k", rows, self.widest, values="pool")

    def _other_ks(self) -> Iterator[Case]:
        for k in (self.k - 1, self.k + 1, self.k * 3 // 4):
            if 1 <= k < self.widest and k not in self.suite.k:
                near = Crossing(self.suite, k, self.dtype)
                yield near.case("other_k", 21, near.narrow, values="ties")
                yield near.case("other_k", 3, near.widest, values="edges")
                yield near.case("other_k", 7, near.medium, values="edges", window="short")

    def _serving(self) -> Iterator[Case]:
        for width in (131_073, 262_145, 524_289):
            if width < self.widest:
                yield self.case("serving", 5, width, values="edges")
        yield self._every_recipe("serving", 11, self.widest, values="ties")
        for rows, schedule in ((1, "full"), (5, "full"), (33, "full"), (8, "all_short"), (32, "mixed_runs")):
            yield self.case("serving", rows, self.widest, values="pool", window=schedule)
        if self.suite.max_rows > 65_535:
            for window in ("full", "ragged"):
                yield self.case("serving", _TALL, self.k + 37, values="edges", window=window, hint=None)
        if far := _far_layout(self.suite, self.widths):
            layout, rows, width = far
            values = "pool" if layout == "aliased" else "edges"
            yield self.case("serving", rows, width or self.wide, values=values, layout=layout, hint=None)
