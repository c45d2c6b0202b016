"""What a service will send and samples may lack: a padded batch and a long text. Both are made of the samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.models.generation.layout import CHUNK, Layout

PADDED, LONG = "a padded batch", "a long text"

_LEAST_LONG = 4 * CHUNK
_MOST_STEPS = 32


@dataclass(frozen=True)
class Text:
    """The tensors that `generate()` is given, and tokens that follow them."""

    tensors: Arrays
    tokens: Array


def padded(shortest: Text, longest: Text, layout: Layout) -> Text:
    """A row of each. A prompt is padded before its start, and an encoder's input after its end."""
    main, axis = _main_input(layout)
    steps = min(shortest.tokens.shape[1], longest.tokens.shape[1], _MOST_STEPS)
    tokens = np.concatenate([text.tokens[:1, :steps] for text in (shortest, longest)])
    rows = [_first_row(text.tensors, main, axis) for text in (shortest, longest)]
    if axis is None:
        return Text({main: np.concatenate(rows)}, tokens)
    if rows[0].shape == rows[1].shape:
        rows[0] = rows[0].take(range(rows[0].shape[axis] // 2, rows[0].shape[axis]), axis)
    length = max(row.shape[axis] for row in rows)
    filled, masks = [], []
    for row in rows:
        missing = length - row.shape[axis]
        sides = (0, missing) if layout.encoder_input else (missing, 0)
        filled.append(np.pad(row, [sides if other == axis else (0, 0) for other in range(row.ndim)]))
        masks.append(np.pad(np.ones(row.shape[axis], np.int64), sides))
    return Text({main: np.concatenate(filled), "attention_mask": np.stack(masks)}, tokens)


def long(texts: Sequence[Text], layout: Layout) -> Text:
    """The samples one after another, to twice the last one's length and a few chunks, if the model takes that."""
    main, axis = _main_input(layout)
    last = texts[-1]
    source, tokens = _first_row(last.tensors, main, axis), last.tokens[:1]
    if layout.encoder_input:
        tokens = np.concatenate([tokens[:, :-1], tokens[:, 1:]], 1)[:, : layout.most_tokens]
        most = layout.most_encoder_tokens
        pieces = [_first_row(text.tensors, main, axis) for text in texts]
    else:
        tokens = tokens[:, :_MOST_STEPS]
        most = layout.most_tokens and layout.most_tokens - tokens.shape[1]
        pieces = [np.concatenate([_first_row(text.tensors, main, axis), text.tokens[:1]], 1) for text in texts]
    if main != "input_ids":
        return Text({main: source}, tokens)
    length = max(2 * source.shape[1], _LEAST_LONG)
    before = max(0, min(length, most or length) - source.shape[1])
    ids = np.concatenate([np.resize(np.concatenate(pieces, 1), (1, before)), source], 1)
    return Text({main: ids, "attention_mask": np.ones_like(ids)}, tokens)


def _main_input(layout: Layout) -> tuple[str, int | None]:
    """Its name, and the axis on which it has any length."""
    if layout.encoder_input:
        return layout.encoder_input, layout.encoder_time_axis
    return "input_ids", 1


def _first_row(tensors: Arrays, main: str, axis: int | None) -> Array:
    """Without its padding."""
    row = tensors[main][:1]
    if axis is None or "attention_mask" not in tensors:
        return row
    return row.compress(tensors["attention_mask"][0], axis)
