"""Advice that names no flag. `report/spelling.py` puts it into the words of pytest, Python or the command."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from pytest_gpt.core.verdicts import Verdict


class Action(Enum):
    SEARCH = auto()
    THEN_PIN = auto()
    """Pin what the search of the step before finds."""
    SHOW_TRIALS = auto()
    EXPLAIN = auto()
    """Repeat this run, without any update, and explain it."""
    SEARCH_AND_EXPLAIN = auto()
    UPDATE = auto()
    UPDATE_BY_REPLAY = auto()
    UPDATE_BY_RACE = auto()
    """Race a rebuilt route against the pin under its own runtime, and pin it."""
    ACCEPT = auto()
    """Repeat this run and pin its result, accepting a verdict."""
    UPDATE_AND_ACCEPT = auto()
    REPLAY_AND_ACCEPT = auto()
    SEARCH_AND_ACCEPT = auto()
    FORBID_SKIP = auto()
    DEFINE_FIXTURE = auto()


ACCEPTING = (Action.ACCEPT, Action.UPDATE_AND_ACCEPT, Action.REPLAY_AND_ACCEPT, Action.SEARCH_AND_ACCEPT)
PINNING = (Action.UPDATE, Action.UPDATE_BY_REPLAY, Action.UPDATE_BY_RACE, *ACCEPTING)


class Placeholder(Enum):
    """Something that each way in names differently. Reports fill it in wherever it stands in a message."""

    TIMEOUT = auto()
    BUDGET = auto()
    MAX_ROUTES = auto()
    REQUIRE = auto()
    SCHEDULER = auto()
    PINNED_PYTHON = auto()
    STORE = auto()
    PINS = auto()
    UPDATE = auto()
    SEARCH = auto()
    RESET_DRIFT = auto()
    BACKEND = auto()
    DECLARATION = auto()
    """Where the keywords are written."""
    BASE_FOLDER = auto()
    """Where relative paths start."""

    def __str__(self) -> str:
        return f"⟨{self.name}⟩"


@dataclass(frozen=True)
class Step:
    """A way in that has no such action, or no name for one of the text's placeholders, leaves the step out."""

    text: str
    action: Action | None = None
    accepts: Verdict | None = None
    """For an action that accepts: what, and no more."""
    otherwise: bool = False
    """Whether it is another way out than the step before. It then starts with "Or", if that step is shown."""
