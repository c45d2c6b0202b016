"""Which failures are the kernel's contract, for an option to state, and which are faults."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness import failures
from pytest_gpt.topk.harness.failures import Failure
from pytest_gpt.topk.harness.runner import Runner
from pytest_gpt.topk.oracle.explain import RULES, explain
from pytest_gpt.topk.oracle.rules import Rules, WrongAnswer

HOME = {"nan": "nans", "ties": "plateau", "zeros": "zeros", "relative": "origin", "determinism": "repeat"}
"""The family that shows an option best."""
_LIMITS = ("alignment", "contiguous", "width_multiple", "min_width", "max_width", "max_rows")
_MISRANKED = ("count", "selection", "ties", "order", "values")


@dataclass
class Diagnosis:
    options: dict[str, Any] = field(default_factory=dict)
    """What would have to change."""
    explained: dict[str, list[Failure]] = field(default_factory=dict)
    """For each of those options, the failures that it ends."""
    faults: list[Failure] = field(default_factory=list)
    hidden: list[Failure] = field(default_factory=list)
    """What nan="forbid" would only keep from being seen: crashes, and indices that are unsafe to use."""


def diagnose(
    runner: Runner,
    suite: Suite,
    failed: Sequence[Failure],
    ran: Sequence[Case],
    found: dict[str, Any],
    fixed: Collection[str] = (),
    tried: set[tuple[str, Any]] | None = None,
) -> Diagnosis:
    """`found` is what the experiments found. The options in `fixed` stay as they are.

    No option goes back to a value in `tried`, which gains those that are tried here.
    """
    search = _Search(runner, suite, failed, ran, fixed, set() if tried is None else tried)
    for option, value in found.items():
        search.adopt(option, value)
    while runner.can_go_on(suite) and (change := next(search.proposals(), None)):
        search.adopt(*change)
    search.result.faults = [Failure(case, wrong) for case, wrong in search.pending.items() if case in search.first]
    return search.result


class _Search:
    def __init__(
        self,
        runner: Runner,
        suite: Suite,
        failed: Sequence[Failure],
        ran: Sequence[Case],
        fixed: Collection[str],
        tried: set[tuple[str, Any]],
    ) -> None:
        self._runner, self._suite, self._ran, self._fixed = runner, suite, ran, fixed
        self.first = {failure.case: failure for failure in failed}
        # Flat rows tell how ties are broken, which must be known before other rows can tell anything.
        in_turn = sorted(failed, key=lambda failure: failure.case.family not in ("constant", "plateau"))
        self.pending = {failure.case: failure.wrong for failure in in_turn}
        self.result = Diagnosis()
        self._tried = tried
        tried |= {*vars(suite.rules).items(), ("determinism", suite.determinism)}

    def adopt(self, option: str, value: Any) -> None:
        if option == "output":  # It rules some of the others out.
            plain = (
                {"sorted": False}
                if value == "mask"
                else {"ties": "any"}
                if self._suite.rules.ties == "keep_all"
                else {}
            )
            self._suite = self._suite.but(**plain)
        self._suite = self._suite.but(**{option: value})
        self._tried.add((option, value))
        self.result.options[option] = value
        for case, wrong in list(self.pending.items()):
            if (again := self._again(case, wrong, option, value)) is not None:
                self.pending[case] = again
                continue
            del self.pending[case]
            if case in self.first:
                self.result.explained.setdefault(option, []).append(self.first[case])
            if (option, value) == ("nan", "forbid") and wrong.rule != "refused":
                self.result.hidden.append(Failure(case, wrong))
        if option in ("nan", "ties", "zeros") and value not in ("forbid", "any", "keep_all"):
            self._confirm(HOME[option])

    def _again(self, case: Case, wrong: WrongAnswer, option: str, value: Any) -> WrongAnswer | None:
        """The failure under the new option. A case runs again only if that may cure it, so that luck cures none."""
        taken = plan.within_limits(case, self._suite)
        if option in _LIMITS and not taken:
            return None
        if option in _LIMITS:
            may_cure = option == "alignment" and case.layout in ("offset", "padded")
        elif option == "determinism":
            may_cure = _weaker_determinism(wrong, self._suite) is not None
        elif (option, value) == ("nan", "forbid"):
            may_cure = case.values in ("nans", "mixed", "ties") and wrong.rule != "determinism"
        elif option in ("output", "largest", "relative"):
            may_cure = not wrong.fatal
        else:
            may_cure = _helps(wrong, self._suite.rules)
        if not may_cure or not self._runner.can_go_on(self._suite):
            return wrong
        return self._runner.attempt(case, self._suite) if taken else None

    def _confirm(self, family: str) -> None:
        """Cases that passed may fail under the new promise."""
        for case in plan.plan(replace(self._suite, only=None)).cases:
            runs = case.family == family and case not in self.pending and not self._runner.kernel.lacks(case.needs)
            if runs and self._runner.can_go_on(self._suite) and (wrong := self._runner.attempt(case, self._suite)):
                self.pending[case] = wrong

    def proposals(self) -> Iterator[tuple[str, Any]]:
        for option, value in self._evidence():
            if option not in self._fixed and (option, value) not in self._tried:
                yield option, value

    def _evidence(self) -> Iterator[tuple[str, Any]]:
        yield from self._sizes()
        for wrong in self.pending.values():
            yield from self._other_rules(wrong)
            if levels := _weaker_determinism(wrong, self._suite):
                yield "determinism", levels
        if "nan" not in self._fixed and self._suite.rules.nan != "forbid" and (wrongs := self._cured_without_nans()):
            if any(wrong.rule in _MISRANKED for wrong in wrongs):
                yield "nan", "safe"
            yield "nan", "forbid"

    def _sizes(self) -> Iterator[tuple[str, Any]]:
        """A limit is found where every case past it was refused."""
        refused = [case for case, wrong in self.pending.items() if wrong.rule == "refused"]
        taken = [case for case in self._ran if case not in self.first or self.first[case].wrong.rule != "refused"]
        if not any(case.width > case.k + 1 for case in taken):
            return
        least, most = min(case.width for case in taken), max(case.width for case in taken)
        rows = max(1 if case.probe == "alone" and case.rows > self._suite.max_rows else case.rows for case in taken)
        limits = {
            ("max_width", most): sum(case.width > most for case in refused),
            ("max_rows", rows): sum(case.rows > rows for case in refused),
            ("min_width", least): sum(case.width < least for case in refused),
        }
        for (option, value), count in limits.items():
            if count > 1 and most > max([*self._suite.k, *self._suite.boundaries]):
                yield option, value

    def _other_rules(self, wrong: WrongAnswer) -> Iterator[tuple[str, Any]]:
        """Those under which the same answer would have done better."""
        rules = self._suite.rules
        changes: list[tuple[str, Any]] = [("zeros", "signed"), ("zeros", "equal"), ("masked", rules.worst_score)]
        if rules.nan in ("largest", "smallest"):
            changes += [("nan", "largest"), ("nan", "smallest")]
        if wrong.rule == "ties" and not self._is_among_nans(wrong):
            changes += [("ties", "highest"), ("ties", "lowest"), ("ties", "any")]
        if rules.output == "mask":
            changes += [("ties", "keep_all")]
        elif wrong.rule == "order" and not self._is_among_nans(wrong):
            changes += [("sorted", True), ("sorted", False)]
        for option, value in changes:
            if value != getattr(rules, option) and _helps(wrong, replace(rules, **{option: value})):
                yield option, value

    def _is_among_nans(self, wrong: WrongAnswer) -> bool:
        """Then it is for nan= to explain, if it may."""
        return "nan" not in self._fixed and _helps(wrong, replace(self._suite.rules, nan="safe"))

    def _cured_without_nans(self) -> list[WrongAnswer]:
        """The failures of the rows with NaN, if most of them pass with numbers in those places."""
        suite, runner = self._suite, self._runner
        cases = [case for case, wrong in self.pending.items() if wrong.rule != "determinism"]
        mixed = [case for case in cases if case.values in ("mixed", "ties")]
        cases = [case for case in cases if case.family == "nans"] or mixed
        cases = sorted(cases, key=lambda case: case.rows * case.width)[:3]
        cured = []
        for case in cases:
            inputs = failures.inputs_for(case, runner.kernel, suite)
            if inputs.form.floating and inputs.nans().any() and runner.can_go_on(suite):
                numbers = inputs.without_nans(high=suite.rules.nan != "smallest")
                if not runner.attempt(case, suite, numbers) and runner.attempt(case, suite):
                    cured.append(self.pending[case])
        return cured if 2 * len(cured) > len(cases) else []


def _helps(wrong: WrongAnswer, rules: Rules) -> bool:
    """Whether the wrong row is right under these rules, or at least gets past the one that it broke."""
    if wrong.claim is None or wrong.claim.rules.output != rules.output:
        return False
    broken = explain(replace(wrong.claim, rules=rules))
    return broken is None or RULES.index(broken[0]) > RULES.index(wrong.rule)


def _weaker_determinism(wrong: WrongAnswer, suite: Suite) -> tuple[str, ...] | None:
    """The levels that are left after this failure, or None if it is not one of determinism."""
    if wrong.changed == "order":
        lost = "order"
    elif wrong.probe in ("graph", "stream") or (wrong.changed and wrong.probe in ("any_hint", "busy")):
        lost = "context"
    elif wrong.changed and wrong.probe == "batch":
        lost = "batch"
    else:
        return None if not wrong.changed else ("values",) if wrong.changed == "set" and suite.compared else ("valid",)
    if suite.compared in (None, "values"):
        return suite.determinism
    return tuple(level for level in suite.determinism if level not in (lost, "valid", "values")) or ("set",)
