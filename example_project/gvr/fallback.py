"""The same answer from `torch.topk`, for the calls that the kernel does not take."""

from __future__ import annotations

import torch

_INF = 0x7F800000


def columns_seen(scores: torch.Tensor, lengths: torch.Tensor | None, next_n: int, ratio: int) -> torch.Tensor | None:
    """For each row, as in `kernel.cu`. None if every row is whole."""
    if next_n == 1 and lengths is None:
        return None
    rows = torch.arange(len(scores), device=scores.device)
    tokens = scores.shape[1] * ratio if lengths is None else lengths.long()[rows // next_n]
    return (tokens - next_n + rows % next_n + 1) // ratio


def topk(scores: torch.Tensor, k: int, lengths: torch.Tensor | None) -> torch.Tensor:
    """`torch.topk` promises nothing about ties, so it gets keys that hold the column too, as the kernel's do."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    bits = scores.float().view(torch.int32)
    sizes = bits & 0x7FFFFFFF
    ranks = torch.where(bits < 0, -sizes, sizes).masked_fill_(sizes > _INF, _INF + 1)
    if lengths is not None:
        ranks.masked_fill_(columns >= lengths[:, None], -_INF - 1)
    keys = ranks.long().mul_(1 << 32).sub_(columns)
    indices = torch.topk(keys, k, sorted=lengths is not None).indices  # Sorting puts the padding last.
    return indices if lengths is None else indices.masked_fill_(indices >= lengths[:, None], -1)
