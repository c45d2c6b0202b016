"""Route expressions: their syntax, and their check against a backend's knobs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pytest_gpt.core.problem import Problem, listing, nearest

KnobValues = Mapping[str, str]
"""Some knobs with a value each, as a backend gets them or a strategy puts them together."""

T = TypeVar("T")

REST = "-precision:rest"
"""The type of what a quantised route leaves in floating point, unless the user has a group of that name."""

PART_NAME = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}"

_OF_PART = re.compile(rf"({PART_NAME}):(-.+)")
_SYNTAX = "Write each knob as -name=value or -name=[a|b], with spaces only between knobs."
_SWITCH = {"on": "on", "true": "on", "1": "on", "off": "off", "false": "off", "0": "off"}


class BadRoute(Problem):
    def __init__(self, fault: str, *steps: str) -> None:
        super().__init__(f"routes: {fault}", *steps)
        self.fault = fault


@dataclass(frozen=True)
class RouteTerm:
    """One knob of an expression, with its values. It is `variable` if they are written in brackets."""

    knob: str
    values: tuple[str, ...]
    variable: bool

    def __str__(self) -> str:
        if self.variable:
            return f"{self.knob}=[{'|'.join(self.values)}]"
        return f"{self.knob}={self.values[0]}"


@dataclass(frozen=True)
class Knob:
    """What a backend accepts for one knob. With no `allowed` values it is open to any that fit `pattern`."""

    default: str
    allowed: tuple[str, ...] = ()
    help: str = ""
    pattern: str = ".+"
    is_switch: bool = False
    native: bool = False
    """Whether it is from the runtime's own database of build routes."""
    promising: tuple[str, ...] = ()
    """The values that `routes="auto"` tries, for speed."""
    remedies: tuple[str, ...] = ()
    """Those that it tries where a low precision loses too much."""
    only_with: tuple[tuple[str, str], ...] = ()
    """Other knobs and their values, as in `a` or `a|b`, without which this one has no effect."""
    operators: tuple[str, ...] = ()
    """If set, it has no effect on a graph that has none of these operators."""

    @classmethod
    def switch(cls, default: bool, help: str, promising: bool = False) -> Knob:
        """A knob that is on or off. If it is `promising`, `routes="auto"` tries the other value."""
        usual, other = ("on", "off") if default else ("off", "on")
        tried = (other,) if promising else ()
        return cls(usual, tuple(_SWITCH), help, is_switch=True, promising=tried)

    @classmethod
    def count(cls, default: int, help: str, digits: int = 3, promising: tuple[str, ...] = ()) -> Knob:
        """A knob that takes a whole number of up to so many digits."""
        return cls(str(default), (), help, pattern=f"0|[1-9][0-9]{{0,{digits - 1}}}", promising=promising)

    def meaning(self, value: str) -> str:
        """The value in its one spelling: a switch takes `on`, `true` and `1` alike."""
        if self.is_switch:
            return _SWITCH[value]
        return value


def parse(expression: str) -> list[RouteTerm]:
    """Read an expression, or raise a BadRoute that names the token at fault."""
    terms = [_term(token) for token in _tokens(expression.lstrip("\ufeff"))]
    if not terms:
        raise BadRoute("the expression is empty", "Give knobs, or leave routes= out.")
    for knob, count in Counter(term.knob for term in terms).items():
        if count > 1:
            raise BadRoute(f"{knob} is given {count} times", f"Give it once, as in {knob}=[a|b].")
    return terms


class Route(Mapping[str, str]):
    """One way to build an engine: a value for each of some knobs. Its text is what pins, journals and reports hold.

    The order counts, since of two knobs for one layer the later wins. The default route may have no knobs.
    """

    def __init__(self, knobs: Mapping[str, str] | None = None) -> None:
        self._knobs = dict(knobs or {})
        self._text = " ".join(f"{knob}={value}" for knob, value in self._knobs.items())

    @classmethod
    def parse(cls, text: str) -> Route:
        if not text.strip():
            return cls()
        return cls({term.knob: term.values[0] for term in parse(text)})

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Route.parse({self._text!r})"

    @property
    def label(self) -> str:
        return route_label(self._text)

    def __getitem__(self, knob: str) -> str:
        return self._knobs[knob]

    def __iter__(self) -> Iterator[str]:
        return iter(self._knobs)

    def __len__(self) -> int:
        return len(self._knobs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Route) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __or__(self, changes: Mapping[str, str]) -> Route:
        return Route({**self._knobs, **changes})


def fixed_terms(route: KnobValues) -> list[RouteTerm]:
    return [RouteTerm(knob, (value,), False) for knob, value in route.items()]


def of_part(part: str, knob: str) -> str:
    """A part's knob, as in `decoder:-precision`. A lone model is the part without a name."""
    if not part:
        return knob
    return f"{part}:{knob}"


def split(knob: str) -> tuple[str, str]:
    """The part that a knob belongs to, and its name within that part."""
    found = _OF_PART.fullmatch(knob)
    if found is None:
        return "", knob
    return found[1], found[2]


def for_parts(parts: Iterable[str], by_knob: Mapping[str, T]) -> dict[str, T]:
    """The same entries for each of these parts, with the part's name in front."""
    return {of_part(part, knob): value for part in parts for knob, value in by_knob.items()}


def within(part: str, by_knob: Mapping[str, T]) -> dict[str, T]:
    """One part's entries, under its backend's own names."""
    return {split(knob)[1]: value for knob, value in by_knob.items() if split(knob)[0] == part}


def check(terms: list[RouteTerm], knobs: Mapping[str, Knob], backend: str) -> None:
    """Refuse every knob and value that the backend does not list."""
    for term in terms:
        knob = knobs.get(term.knob)
        if knob is None:
            raise BadRoute(f"{backend} has no knob {term.knob}", nearest(term.knob, knobs))
        for value in term.values:
            if knob.allowed and value not in knob.allowed:
                raise BadRoute(f"{term.knob} does not take {value}", f"Use one of: {listing(knob.allowed, 24)}.")
            if not knob.allowed and not re.fullmatch(knob.pattern, value):
                wanted = "a number" if re.fullmatch(knob.pattern, "0.5") else "a whole number"
                raise BadRoute(f"{term.knob} does not take {value}", f"Give {wanted}. {knob.help}")
        if len({knob.meaning(value) for value in term.values}) < len(term.values):
            raise BadRoute(f"{term} lists one value in two spellings", "Remove one of them.")


def _tokens(expression: str) -> list[str]:
    """Split an expression at the spaces that are outside brackets."""
    tokens = [""]
    inside = False
    for character in expression:
        if character.isspace() and not inside:
            tokens.append("")
            continue
        tokens[-1] += character
        if character in "[]":
            opens = character == "["
            if opens == inside:
                raise _malformed(tokens[-1], "has an unpaired bracket")
            inside = opens
    if inside:
        raise _malformed(tokens[-1], "has an unpaired bracket")
    return [token for token in tokens if token]


def _term(token: str) -> RouteTerm:
    knob, equals, value = token.partition("=")
    if not equals:
        raise _malformed(token, 'has no "="')
    if not knob or "[" in knob:
        raise _malformed(token, 'has no knob name before "="')
    if not value:
        raise _malformed(token, "has no value")
    variable = "[" in value
    if variable and not (value.startswith("[") and value.index("]") == len(value) - 1):
        raise _malformed(token, 'has text before "[" or after "]"')
    values = [value]
    if variable:
        values = [listed.strip() for listed in value[1:-1].split("|") if listed.strip()]
    if not values:
        raise _malformed(token, "has an empty list")
    if len(set(values)) < len(values):
        raise _malformed(token, "repeats a value")
    if variable and any("..." in listed for listed in values):
        raise _malformed(token, 'has "..." in its list; write every value out')
    if "int32_t" in values:
        raise _malformed(token, "has the type name int32_t in place of a number")
    if any(len(listed.split()) > 1 for listed in values):
        raise _malformed(token, 'has a space inside a value; separate values with "|"')
    return RouteTerm(knob, tuple(values), variable)


def _malformed(token: str, fault: str) -> BadRoute:
    return BadRoute(f'"{token}" {fault}', _SYNTAX)


def precisions(route: KnobValues, groups: Collection[str]) -> tuple[dict[str, str], str]:
    """A route's precision knobs, for the graph, its groups and its layers; and the type of what is not quantised."""
    asked = {knob: value for knob, value in route.items() if knob.partition(":")[0] == "-precision"}
    if "rest" in groups:  # Then REST is the knob of the user's group.
        return asked, "fp32"
    rest = asked.pop(REST, "fp32")
    return asked, rest


SUPPLIED_ROUTE = "(supplied)"
"""Stands where a route would, for an engine that the user built."""


def route_label(route: str) -> str:
    return route or "(default)"
