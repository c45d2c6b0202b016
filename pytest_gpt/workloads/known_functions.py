"""A pin knows the user's metrics and views by their losses on fixed faults in the references of a few samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_gpt.data.samples import is_repeat
from pytest_gpt.limits.accuracy import fingerprint
from pytest_gpt.limits.accuracy.limit import AccuracyLimit
from pytest_gpt.store import upgrade
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.workloads import scoring
from pytest_gpt.workloads.workload import Workload

_PROBED_SAMPLES, _PROBED_ELEMENTS = 3, 20_000


def for_a_new_pin(workload: Workload, references: Archive) -> tuple[AccuracyLimit, list[str]]:
    """The limit with its probes, and a warning for each function that cannot be watched."""
    samples = _chosen_samples(workload, references)
    rules, warnings = [], []
    for rule in workload.rules:
        spec, repeats = fingerprint.repeatable_spec(rule, list(samples.values()))
        rules.append(spec)
        if not repeats:
            warnings.append(f"{spec} gives other losses each time, so a change to its function cannot be seen")
    first, again = scoring.probed_specs(workload, references), scoring.probed_specs(workload, references)
    scores = [one if one == other else replace(one, probes="") for one, other in zip(first, again, strict=True)]
    return AccuracyLimit(rules, scores, list(samples)), warnings


def as_known_by(pin: Pin, workload: Workload, pinned: Archive | None) -> AccuracyLimit:
    """Today's limit, probed on the pin's own references, so that a retrained model does not change what is seen."""
    by_source = upgrade.rules_by_source(pin, workload.rules)
    if by_source is not None:
        return AccuracyLimit(by_source, scoring.probed_specs(workload, None))
    samples = _samples(workload, pinned, pin.matched.accuracy.probed) if pinned else []
    rules = [fingerprint.spec(rule, samples) for rule in workload.rules]
    return AccuracyLimit(rules, scoring.probed_specs(workload, pinned))


def _chosen_samples(workload: Workload, references: Archive) -> dict[str, fingerprint.Pair]:
    """The first few by their keys, until they are large enough."""
    if not any(rule.has_function for rule in workload.rules):
        return {}
    found: dict[str, fingerprint.Pair] = {}
    elements = 0
    samples = sorted((one for one in workload.data.items if not is_repeat(one.key)), key=lambda one: one.key)
    for sample in samples[:_PROBED_SAMPLES]:
        outputs = references[sample.key]
        found[sample.key] = workload.inputs(sample), outputs
        elements += sum(array.size for array in outputs.values())
        if elements > _PROBED_ELEMENTS:
            break
    return found


def _samples(workload: Workload, references: Archive, keys: Sequence[str]) -> list[fingerprint.Pair]:
    """Those with these keys, or none if one is gone."""
    by_key = {sample.key: sample for sample in workload.data.items}
    if not any(rule.has_function for rule in workload.rules) or not by_key.keys() >= set(keys):
        return []
    return [(workload.inputs(by_key[key]), references[key]) for key in keys]
