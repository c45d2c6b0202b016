"""From a guard's model, its `Generate` and its samples to a `Generation`."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data.samples import Samples
from pytest_gpt.limits.limit import Choice
from pytest_gpt.models.generation import front, layout
from pytest_gpt.models.generation.layout import CHUNK
from pytest_gpt.models.generation.source import GenerativeModel, Sizes
from pytest_gpt.workloads.generation import inputs, runs
from pytest_gpt.workloads.generation.calls import SourceCalls
from pytest_gpt.workloads.generation.challenges import Text
from pytest_gpt.workloads.generation.generate import Generate
from pytest_gpt.workloads.generation.workload import LOGITS, Generation, selects

_ROWS_AT_ONCE = 16
_TOKENS_WITHOUT_A_LIMIT = 4096
"""A runtime that builds for a range of shapes gets at least these, where the model has no limit of its own."""


@dataclass(frozen=True)
class _Bounds:
    """What the engines take. None is no limit."""

    rows: int | None
    tokens: int | None
    encoder_tokens: int | None


def read(
    source: GenerativeModel,
    generate: Generate,
    sets: tuple[Samples, Samples | None],
    declared: Mapping[str, Span],
    fixes_shapes: bool,
    common_fields: Callable[[list[str]], dict[str, Any]],
) -> tuple[Generation, Path]:
    """Also returns the folder that is to join the assets. `declared` is `shapes=`."""
    common = common_fields([LOGITS, "tokens", *([] if generate.processor is None else ["text"])])
    processor = inputs.prepared_processor(generate.processor, source.module, common["paths"])
    bounds = _bounds(source, declared)
    main = source.module.main_input_name
    shapes: dict[str, tuple[int, ...]] = {}
    for samples in filter(None, sets):
        for sample in samples.items:
            tensors = inputs.of_sample(samples.values(sample), sample.label, source.module, processor)
            _require_within(bounds, tensors, sample.label, source, generate.keywords.get("max_new_tokens") or 1)
            if not shapes:
                with runs.quiet():
                    source.learn(tensors[main])
            shapes[sample.key] = tensors[main].shape

    rows_at_once = bounds.rows or max(_ROWS_AT_ONCE, *(shape[0] for shape in shapes.values()))
    lengths = [shape[source.steps.encoder_time_axis or 1] for shape in shapes.values()]
    if fixes_shapes:
        room = max(_TOKENS_WITHOUT_A_LIMIT, 2 * max(lengths))
        encoder_room = room if main == "input_ids" else 2 * max(lengths)
        bounds = replace(bounds, tokens=bounds.tokens or room, encoder_tokens=bounds.encoder_tokens or encoder_room)
    folder = Path(tempfile.mkdtemp(dir=common["paths"].scratch), layout.FOLDER)
    folder.mkdir()
    with user_code(f"saving the settings of {source.name} and its processor"):
        source.save(
            folder,
            processor,
            most_rows=bounds.rows,
            most_tokens=bounds.tokens,
            most_encoder_tokens=bounds.encoder_tokens,
            rows_at_once=rows_at_once if fixes_shapes else None,
        )
        generate.save(folder)
        workload = Generation(
            data=sets[0],
            holdout=sets[1],
            source=source,
            front=front.Front(folder, {}),
            processor=front.processor_in(folder),
            keywords=generate.keywords,
            spans=_spans(source, bounds, rows_at_once, lengths),
            sizes={key: int(np.prod(shape)) for key, shape in shapes.items()},
            **common,
        )
    return workload, folder


def choices(workload: Generation) -> dict[str, list[Choice]]:
    """What each latency that selects calls says of the calls for a short text. A pin knows a `when=` by that."""
    if not workload.selections:
        return {}
    sample = workload.by_size[0]
    tensors = workload.tensors(sample)
    tokens = np.zeros((len(next(iter(tensors.values()))), 3), np.int64)
    calls = SourceCalls(workload.source, workload.front).of_a_generation(Text(tensors, tokens), beams=1)
    kinds = [digest([call.part, call.phase]) for call in calls]
    return {
        name: [
            Choice(kind, kind, selects(latency, call, sample.label)) for kind, call in zip(kinds, calls, strict=True)
        ]
        for name, latency in workload.selections.items()
    }


def _bounds(source: GenerativeModel, declared: Mapping[str, Span]) -> _Bounds:
    """The model's own limits, unless `shapes=` says less."""
    main = source.module.main_input_name
    decoders = "decoder_input_ids" if source.has_encoder else main
    for name, span in declared.items():
        if name not in (main, decoders) or len(span.max) < 2:
            raise Problem(
                f'shapes: with Generate, only the rows and the length of "{main}" and "{decoders}" can be limited',
                f'Write shapes={{"{decoders}": ((1, 1), (1, 64), (8, 1024))}}. The length includes the new tokens.',
            )

    def least(name: str, own: int | None) -> int | None:
        if name not in declared or not name.endswith("input_ids"):
            return own
        return min(declared[name].max[1], own or declared[name].max[1])

    rows = min((span.max[0] for span in declared.values()), default=None)
    encoder_tokens = least(main, source.most_encoder_tokens) if source.has_encoder else None
    return _Bounds(rows, least(decoders, source.most_tokens), encoder_tokens)


def _require_within(bounds: _Bounds, tensors: Arrays, label: str, source: GenerativeModel, new_tokens: int) -> None:
    rows, length = tensors[source.module.main_input_name].shape[:2]
    if bounds.rows and rows > bounds.rows:
        raise Problem(f"{label} has {rows} rows, and shapes= allows {bounds.rows}", "Widen shapes=.")
    if bounds.encoder_tokens and length > bounds.encoder_tokens:
        headline = f"{label} has {length:,} tokens, and the encoder takes {bounds.encoder_tokens:,}"
        raise Problem(headline, "Shorten it.")
    prompt = 1 if source.has_encoder else length
    if bounds.tokens and prompt + new_tokens > bounds.tokens:
        raise Problem(
            f"{label} has {prompt:,} tokens and up to {new_tokens:,} new ones, and the model takes {bounds.tokens:,}",
            "Shorten it, or lower max_new_tokens.",
        )


def _spans(source: GenerativeModel, bounds: _Bounds, rows: int, lengths: list[int]) -> dict[str, dict[str, Span]]:
    """The usual call is the one for a later token, since most are."""
    usual = int(statistics.median(lengths))
    tokens = bounds.tokens or _TOKENS_WITHOUT_A_LIMIT
    new = min(CHUNK, tokens)
    is_text = source.module.main_input_name == "input_ids"
    ends = (
        Sizes(rows=1, new=1, past=0, logits=1, source=1 if is_text else min(lengths) // 2),
        Sizes(rows=1, new=1, past=1 if source.has_encoder else usual, logits=1, source=usual),
        Sizes(rows=rows, new=new, past=tokens - 1, logits=new, source=bounds.encoder_tokens or max(lengths)),
    )
    spans = {}
    for part in source.parts:
        shapes = [source.shapes(part, sizes) for sizes in ends]
        spans[part] = {name: Span(*(list(one[name]) for one in shapes)) for name in shapes[0]}
    return spans
