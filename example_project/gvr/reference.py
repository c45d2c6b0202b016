"""The steps of `kernel.cu` in NumPy, under the same names. It is for reading, and for tests without a GPU."""

from __future__ import annotations

import math

import numpy as np

from gvr import routes
from gvr.routes import MAX_K, MAX_WIDTH, Tier

_COLUMN_BITS, _KEY_BITS, _DIGIT_BITS = 18, 50, 10
_LAST_COLUMN, _BINS, _INF = MAX_WIDTH - 1, 1 << _DIGIT_BITS, 0x7F800000


def topk(
    scores: np.ndarray,
    k: int,
    lengths: np.ndarray | None = None,
    hint: np.ndarray | None = None,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
) -> np.ndarray:
    """What `gvr.gpu.topk` gives, for the shapes that its kernel takes."""
    _check(scores, k, lengths, hint, next_n, compress_ratio)
    rows, width = scores.shape
    tier = routes.tier_for(rows, width)
    indices = np.full((rows, k), -1, np.int32)
    for row in range(rows):
        request, place = divmod(row, next_n)
        tokens = width * compress_ratio if lengths is None else int(lengths[request])
        length = max(0, min((tokens - next_n + place + 1) // compress_ratio, width))
        if length <= k:
            indices[row, :length] = np.arange(length)
            continue
        hinted = hint[request] if hint is not None and tier.reads_hint else None
        candidates = gather_candidates(keys_of(scores[row, :length]), hinted, k, tier)
        winners = candidates[candidates >= find_cutoff(candidates, k, k)]
        indices[row] = _LAST_COLUMN - (winners & _LAST_COLUMN)
    return indices


def keys_of(scores: np.ndarray) -> np.ndarray:
    """Distinct integers that rise with the score and, among equal scores, fall with the column."""
    bits = scores.astype(np.float32, copy=False).view(np.int32).astype(np.int64)
    sizes = bits & 0x7FFFFFFF
    ranks = _INF + sizes * (bits >> 31 | 1)
    ranks[sizes > _INF] = 2 * _INF + 1
    return ranks << _COLUMN_BITS | _LAST_COLUMN - np.arange(len(scores))


def find_cutoff(keys: np.ndarray, least: int, most: int) -> int:
    """A cutoff that from `least` to `most` of the keys reach, found one digit at a time."""
    cutoff, above = 0, 0
    for shift in range(_KEY_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        digits = keys >> shift & _BINS - 1
        bins = np.bincount(digits, minlength=_BINS)
        reached = above + bins[::-1].cumsum()[::-1]
        digit = int(np.flatnonzero(reached >= least)[-1])
        cutoff |= digit << shift
        if reached[digit] <= most:
            break
        keys, above = keys[digits == digit], reached[digit] - bins[digit]
    return cutoff


def take_sample(keys: np.ndarray, tier: Tier) -> np.ndarray:
    thread = np.arange(tier.threads, dtype=np.int64)
    scrambled = (thread * thread + thread) * 2654435761 % 2**32 >> 16
    columns = thread * len(keys) // tier.threads + scrambled % (len(keys) // tier.threads - 3)
    return keys[columns[:, None] + np.arange(4)].ravel()


def guess_from_sample(keys: np.ndarray, place: int, tier: Tier) -> int:
    return find_cutoff(take_sample(keys, tier), place, place + place // 8)


def guess_from_hint(keys: np.ndarray, hint: np.ndarray, place: int, tier: Tier) -> int:
    """The worst hinted key. It is 0, for no guess, if the sample's key at `place` is the tighter one."""
    if hint.min() < 0 or hint.max() >= len(keys):
        return 0
    worst, sample = int(keys[hint].min()), take_sample(keys, tier)
    return worst if np.count_nonzero(sample >= worst) <= place else 0


def gather_candidates(keys: np.ndarray, hint: np.ndarray | None, k: int, tier: Tier) -> np.ndarray:
    """The row's best keys: at least k, and no more than the buffer holds."""
    if len(keys) <= tier.capacity:
        return keys
    sampled = 4 * tier.threads
    share = k * sampled / len(keys)
    place = min(int(share + 4 * math.sqrt(share)) + 4, sampled)
    if hint is not None and (cutoff := guess_from_hint(keys, hint, place, tier)):
        count, candidates = collect(keys, cutoff, tier)
        if k <= count <= tier.capacity:
            return candidates
    for _ in range(2):
        count, candidates = collect(keys, guess_from_sample(keys, place, tier), tier)
        if k <= count <= tier.capacity:
            return candidates
        place = min(place * (k + tier.capacity) // (2 * count) + 1, sampled)
    return collect(keys, find_cutoff(keys, k, tier.capacity), tier)[1]


def collect(keys: np.ndarray, cutoff: int, tier: Tier) -> tuple[int, np.ndarray]:
    """How many keys reach the cutoff, and those of them that fit the buffer."""
    passed = keys[keys >= cutoff]
    return len(passed), passed[: tier.capacity]


def _check(
    scores: np.ndarray, k: int, lengths: np.ndarray | None, hint: np.ndarray | None, next_n: int, ratio: int
) -> None:
    if scores.ndim != 2 or scores.dtype.name not in ("float32", "float16", "bfloat16") or scores.shape[1] > MAX_WIDTH:
        raise ValueError(
            f"scores must be float32, float16 or bfloat16 of shape (rows, width up to {MAX_WIDTH}), "
            f"not {scores.dtype} of {scores.shape}."
        )
    rows, width = scores.shape
    if not 1 <= k <= min(width, MAX_K):
        raise ValueError(f"k must be from 1 to {min(width, MAX_K)}, not {k!r}.")
    requests = routes.requests(rows, next_n, ratio)
    for name, array, shape in (("lengths", lengths, (requests,)), ("hint", hint, (requests, k))):
        if array is not None and (array.shape != shape or array.dtype.kind != "i"):
            raise ValueError(f"{name} must be integers of shape {shape}, not {array.dtype} of {array.shape}.")
