"""The workload in which each sample goes through a `transformers` model's own `generate()`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import numpy as np
import torch
import transformers

from pytest_gpt.backends.runner import wall_timed
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.problem import Problem, listing, user_code
from pytest_gpt.core.routes import KnobValues
from pytest_gpt.core.timing import Call
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature
from pytest_gpt.limits.bench import Timed
from pytest_gpt.limits.latency import PREFILL, Latency
from pytest_gpt.models.generation.front import Engines, Front
from pytest_gpt.models.generation.source import GenerativeModel, ServedGenerator
from pytest_gpt.models.generation.steps import OWN_LOOP
from pytest_gpt.models.source import ServedModel
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.worker.client import Loaded, Worker
from pytest_gpt.worker.loads import Placement
from pytest_gpt.workloads import thin_data
from pytest_gpt.workloads.agreement import agree
from pytest_gpt.workloads.generation import challenges, inputs, runs
from pytest_gpt.workloads.generation.calls import RecordedCall, SourceCalls
from pytest_gpt.workloads.generation.challenges import LONG, PADDED, Text
from pytest_gpt.workloads.loop.run_thread import Driver, stored
from pytest_gpt.workloads.loop.timed_runs import WHOLE_RUN, TimedRuns
from pytest_gpt.workloads.loop.with_engines import run_with_engines
from pytest_gpt.workloads.timed_calls import ShapeChoice, TimedCalls
from pytest_gpt.workloads.traffic import CallMix, Traffic, WeightedCall, is_selected, selects_nothing
from pytest_gpt.workloads.workload import Usage, Workload

LOGITS = "logits"

_KEY = "(key)"
"""Under this name, a sample's values say which it is."""
_CHALLENGE = "challenge/"
_MOST_CALIBRATED = 32
_MOST_PRICED = 4


@dataclass(kw_only=True)
class Generation(Workload):
    source: GenerativeModel
    front: Front
    """Built from the files that an export will have. Each run gives it the engines to call."""
    processor: Any
    keywords: Mapping[str, Any]
    spans: dict[str, dict[str, Span]]
    """By part."""
    sizes: dict[str, int]
    """How many elements each sample's main input has, by its key."""
    _archives: Sequence[Archive] = ()
    _latest_ms: dict[str, float] = field(default_factory=dict)
    _recorded: dict[str, list[RecordedCall]] = field(default_factory=dict)

    feeds_outputs_back: ClassVar[bool] = True
    judges_raw_outputs: ClassVar[bool] = False
    chooses_its_batch: ClassVar[bool] = True
    next_token_logits: ClassVar[str] = LOGITS

    # Samples

    def inputs(self, sample: Sample) -> dict[str, Any]:
        return {**self.set_of(sample).values(sample), _KEY: sample.key}

    def batch(self, sample: Sample) -> Batch:
        return Batch(0, {})

    def thin_data(self) -> Iterator[str]:
        return thin_data.of_runs(self)

    def tensors(self, sample: Sample) -> dict[str, Array]:
        return inputs.of_sample(self.inputs(sample), sample.label, self.source.module, self.processor)

    @functools.cached_property
    def by_size(self) -> list[Sample]:
        """Those of `data`."""
        return sorted(self.data.items, key=lambda sample: (self.sizes[sample.key], sample.key))

    def _text(self, sample: Sample) -> Text:
        return Text(self.tensors(sample), self._stored(sample.key)["tokens"])

    def _setting(self, name: str) -> Any:
        """One of the settings of `generate()`: from the keywords, or else the model's own."""
        configs = (self.keywords.get("generation_config"), self.source.module.generation_config)
        values = [self.keywords.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in values if value is not None), None)

    def _logits(self, model: Any, text: Text, stepwise: bool, to_the_end: bool = False) -> Array:
        ends = [] if to_the_end else self._setting("eos_token_id")
        return runs.logits_along(model, text.tensors, text.tokens, [] if ends is None else ends, stepwise)

    # The source model

    def references(self) -> Iterator[tuple[str, Arrays]]:
        module, kept = self.source.module, {}
        spread = {sample.key for sample in self._spread(_MOST_CALIBRATED)}
        for _, sample in self.each_sample():
            tensors = self.tensors(sample)
            with user_code(f"at {sample.label}: {self.source.name}.generate()"):
                outputs = runs.free(module, self.processor, tensors, self.keywords)
                text = Text(tensors, outputs["tokens"])
                outputs[LOGITS] = self._logits(module, text, stepwise=False)
            if np.isnan(outputs[LOGITS]).any():
                raise Problem(f"at {sample.label}: the source model gives NaN", "Correct the model or the sample.")
            if sample.key in spread:
                kept[sample.key] = text
            yield sample.key, {name: stored(name, outputs[name], "generate()") for name in self.outputs}

        texts = [kept[sample.key] for sample in self._spread(_MOST_CALIBRATED)]
        made = {LONG: challenges.long(texts, self.front.layout)}
        if self.front.layout.most_rows != 1:
            made[PADDED] = challenges.padded(texts[0], texts[-1], self.front.layout)
        self._require_same_in_steps(made.get(PADDED, texts[0]))
        for name, text in made.items():
            with user_code(f"{self.source.name}, on {name},"):
                logits = self._logits(module, text, stepwise=False, to_the_end=True)
            yield _CHALLENGE + name, {**text.tensors, "tokens": text.tokens, LOGITS: logits}

    def _spread(self, most: int) -> list[Sample]:
        """Some of `data`, evenly from the smallest to the largest."""
        places = np.linspace(0, len(self.by_size) - 1, min(most, len(self.by_size))).round()
        return [self.by_size[int(place)] for place in places]

    def _require_same_in_steps(self, text: Text) -> None:
        """Refuse a model that is not itself once it is split into steps, before anything is exported."""
        self.front.engines = SourceCalls(self.source, self.front).engines()
        with user_code(f"with engines in it, {self.source.name}.generate()"):
            runs.generated(self.front.model, self.tensors(self.by_size[0]), self.keywords)
            in_steps = self._logits(self.front.model, text, stepwise=True)
        if not agree({LOGITS: in_steps}, {LOGITS: self._logits(self.source.module, text, stepwise=False)}):
            raise Problem(
                f"model: in transformers {transformers.__version__}, {self.source.name} gives other logits when it "
                "is called step by step, with only its keys and values kept",
                f"Try another version of transformers. Or: {OWN_LOOP}",
            )

    def judge_against(self, archives: Sequence[Archive]) -> None:
        super().judge_against(archives)
        self._archives = archives

    def _stored(self, key: str) -> dict[str, Array]:
        return next(archive for archive in self._archives if key in archive.entries)[key]

    def comparable(self, sample: Sample, today: Arrays, pinned: Arrays) -> Arrays:
        if np.array_equal(today["tokens"], pinned["tokens"]):
            return today
        return {**today, LOGITS: self._todays_logits(sample, pinned)}

    def _todays_logits(self, sample: Sample, pinned: Arrays) -> Array:
        with user_code(f"at {sample.label}: {self.source.name}, on the pinned tokens,"):
            return self._logits(self.source.module, Text(self.tensors(sample), pinned["tokens"]), stepwise=False)

    def changed_since(self, pin: Pin, pinned: Archive, rules_changed: bool) -> str | None:
        """Along the pinned tokens, since another CPU may choose otherwise between two that are nearly tied."""
        sample = next((sample for sample in self.by_size if sample.key in pinned.entries), None)
        if sample is None:
            return None
        before = pinned[sample.key]
        if agree({LOGITS: self._todays_logits(sample, before)}, {LOGITS: before[LOGITS]}):
            return None
        return f"{self.source.name} gives other logits"

    # Building

    def signature(self, part: str) -> Signature:
        return self.source.parts[part].signature()

    def state_of(self, part: str) -> tuple[str, ...]:
        return self.signature(part).state

    def usage(self, part: str) -> Usage:
        return Usage(self.signature(part), self.spans[part], [self.paths.scratch / f"calls-{part}.zip"], dict, {})

    def first_call(self, part: str) -> Arrays:
        return next(self._whole_texts(part, self.by_size[:1]))

    def get_ready(self, route: KnobValues) -> None:
        super().get_ready(route)
        for part in self.parts:
            (path,) = self.usage(part).archives
            if not path.exists():
                calls = self._whole_texts(part, self._spread(_MOST_CALIBRATED))
                write_archive(path, ((f"data/{number}", call) for number, call in enumerate(calls)))

    def _whole_texts(self, part: str, samples: Sequence[Sample]) -> Iterator[Arrays]:
        recorder = SourceCalls(self.source, self.front)
        for sample in samples:
            yield from (call for called, call in recorder.of_a_whole_text(self._text(sample)) if called == part)

    def telling_calls(self, part: str, worst_samples: Sequence[str], most: int) -> tuple[str, list[Arrays]]:
        worst_first = sorted(self.data.items, key=lambda sample: sample.label not in worst_samples)
        return "whole texts", list(self._whole_texts(part, worst_first[:most]))[:most]

    @functools.cached_property
    def calls_to_price(self) -> list[WeightedCall]:
        recorder = SourceCalls(self.source, self.front)
        texts = map(self._text, self._spread(_MOST_PRICED))
        return [WeightedCall(part, dict(call).copy) for text in texts for part, call in recorder.of_a_whole_text(text)]

    # With engines

    def call(
        self, loaded: Loaded, inputs: Arrays, sample: Sample | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Arrays:
        if meanwhile:
            meanwhile()
        key = str(inputs[_KEY])
        text = self._text(self._samples[key])

        def check(model: Any) -> dict[str, Any]:
            outputs = runs.free(model, self.processor, text.tensors, self.keywords)
            return {**outputs, LOGITS: self._logits(model, text, stepwise=True)}

        outputs, taken = self._run(loaded, check)
        self._latest_ms[key] = taken.unhindered_ms
        return outputs

    @functools.cached_property
    def _samples(self) -> dict[str, Sample]:
        return {sample.key: sample for _, sample in self.each_sample()}

    def challenges(self, loaded: Loaded) -> Iterator[tuple[str, Array, Array]]:
        for name in (PADDED, LONG):
            if _CHALLENGE + name in self._archives[0].entries:
                text, expected = self._challenge(name)
                logits = functools.partial(self._logits, text=text, stepwise=True, to_the_end=True)
                outputs, _ = self._run(loaded, lambda model, logits=logits: {LOGITS: logits(model)})  # type: ignore[misc]
                yield f"{name}, made of the samples", outputs[LOGITS], expected

    def _challenge(self, name: str) -> tuple[Text, Array]:
        tensors = self._stored(_CHALLENGE + name)
        logits, tokens = tensors.pop(LOGITS), tensors.pop("tokens")
        return Text(tensors, tokens), logits

    def _run(
        self, loaded: Loaded, work: Callable[[Any], Mapping[str, Any]], is_timed: bool = False
    ) -> tuple[Arrays, Call]:
        """Do `work` on the model that has these engines in it."""

        def generate(engines: Any, sample: object) -> Mapping[str, Any]:
            self.front.engines = cast(Engines, engines if self.source.has_encoder else {"": engines})
            return work(self.front.model)

        driver = Driver(generate, list(self.parts), loaded.worker.timeout)
        signatures = {part: self.signature(part) for part in self.parts}
        return run_with_engines(driver, loaded, signatures, {}, is_timed=is_timed)

    # Timing

    def timer(self, worker: Worker, timed: Timed, choice: ShapeChoice) -> TimedCalls:
        if timed == Timed():
            return TimedRuns(worker, self, choice)
        return TimedCalls(worker, self, timed, choice, brief=True)

    def placement(self, part: str) -> Placement:
        layout = self.front.layout
        return Placement(frozenset([*layout.cache, *layout.cross_cache]), self.state_of(part))

    def samples_by_time(self) -> list[Sample]:
        return sorted(self._samples.values(), key=lambda sample: self._latest_ms.get(sample.key, 0))

    def served_samples(self, timed_shapes: Collection[str]) -> list[Sample]:
        samples = self.samples_by_time()
        return [samples[len(samples) // 2]]

    def long_sample(self) -> Sample | None:
        ids = self._challenge(LONG)[0].tensors.get("input_ids")
        if ids is None:
            return None
        return Sample(_CHALLENGE + LONG, f"a prompt of {ids.size:,} tokens", {})

    def _generating(self, sample: Sample) -> Callable[[Any], Any]:
        """What is timed. On the long prompt, which means nothing, both sides write as much as its sample did."""
        if sample.key in self._samples:
            return functools.partial(runs.generated, tensors=self.tensors(sample), keywords=self.keywords)
        text, _ = self._challenge(LONG)
        count = runs.choices(self.front.model, text.tokens).shape[1]
        keywords = {**self.keywords, "min_new_tokens": count, "max_new_tokens": count}
        return functools.partial(runs.generated, tensors=text.tensors, keywords=keywords)

    def served_timer(self, loaded: Loaded, sample: Sample) -> Callable[[], Call]:
        generate = self._generating(sample)
        return lambda: self._run(loaded, lambda model: {"rows": len(generate(model))}, is_timed=True)[1]

    def time_modules(self, modules: Mapping[str, ServedModel], others: Loaded | None, sample: Sample) -> Call:
        generate, served = self._generating(sample), cast(ServedGenerator, next(iter(modules.values())))

        def generate_and_wait() -> None:
            generate(served.module)
            if served.module.device.type == "cuda":
                torch.cuda.synchronize()

        with user_code(served.name):
            return wall_timed(generate_and_wait)[1]

    def traffic(self, selection: str = "") -> Traffic:
        if selection:
            return self._selected(selection, self.selections[selection])
        mix = []
        for alike in self._by_order_of_size():
            share = len(alike) / len(self.data.items)
            mix += [_weighted(call, call.count * share) for call in self._calls(alike[len(alike) // 2])]
        return Traffic({WHOLE_RUN: tuple(mix)}, {WHOLE_RUN: tuple(mix)})

    def _by_order_of_size(self) -> list[list[Sample]]:
        """Samples within a factor of four of each other, so that one long prompt among short ones has its weight."""
        groups: dict[int, list[Sample]] = {}
        least = self.sizes[self.by_size[0].key]
        for sample in self.by_size:
            groups.setdefault(int(math.log(self.sizes[sample.key] / least, 4)), []).append(sample)
        return list(groups.values())

    def _selected(self, name: str, latency: Latency) -> Traffic:
        """The calls that lead to a first token are timed as one. Any other is timed alone."""
        traffic = Traffic({}, {})
        for sample in self._spread(2):
            chosen = [call for call in self._calls(sample) if selects(latency, call, sample.label)]
            together = [chosen] if latency.when == PREFILL and chosen else [[call] for call in chosen]
            for calls in together:
                shape, mix = " + ".join(call.shape for call in calls[-3:]), tuple(_weighted(one, 1) for one in calls)
                traffic.every[f"{shape}, {sample.label}"] = mix
                traffic.by_shape.setdefault(shape, mix)
        if not traffic.every:
            shapes = listing([call.shape for call in self._calls(self.by_size[-1])])
            raise selects_nothing(name, latency, self.data.items[0].label, len(self.data.items), shapes)
        return traffic

    def largest_calls(self) -> dict[str, CallMix]:
        return {"the largest": tuple(_weighted(call, 1) for call in self._calls(self.by_size[-1]))}

    def _calls(self, sample: Sample) -> list[RecordedCall]:
        if sample.key not in self._recorded:
            beams = max(1, (self._setting("num_beams") or 1) // (self._setting("num_return_sequences") or 1))
            self._recorded[sample.key] = SourceCalls(self.source, self.front).of_a_generation(self._text(sample), beams)
        return self._recorded[sample.key]


def selects(latency: Latency, call: RecordedCall, label: str) -> bool:
    if isinstance(latency.when, str):
        return latency.when == call.phase and latency.part in (None, call.part)
    return is_selected(latency, call.part, call.inputs, label)


def _weighted(call: RecordedCall, weight: float) -> WeightedCall:
    return WeightedCall(call.part, dict(call.inputs).copy, weight)
