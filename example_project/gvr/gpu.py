"""`topk` for PyTorch tensors."""

from __future__ import annotations

import functools

import torch

from gvr import fallback, routes


def topk(
    scores: torch.Tensor,
    k: int,
    lengths: torch.Tensor | None = None,
    hint: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
) -> torch.Tensor:
    """The columns of each row's k greatest scores, as int32, in no fixed order.

    Ties go to the lowest column, and NaN beats +inf. Only a row's first `lengths[row]` scores count; if they are fewer
    than k, its last slots hold -1. `hint` is the last step's answer. It changes the speed alone, and may be `out`.

    In speculative decoding, `next_n` rows in a run share one length and one hint, and row j of them sees
    `length - next_n + j + 1` tokens. `compress_ratio` tokens make one column.
    """
    _check_scores(scores, k)
    rows, width = scores.shape
    requests = routes.requests(rows, next_n, compress_ratio)
    given = (("lengths", lengths, (requests,)), ("hint", hint, (requests, k)), ("out", out, (rows, k)))
    for name, tensor, shape in given:
        if tensor is not None:
            _check_indices(name, tensor, shape, scores.device)
    if out is None:
        out = torch.empty((rows, k), dtype=torch.int32, device=scores.device)
    if rows == 0:
        return out
    tier = routes.route(rows, width, k)
    if tier is None or not _runs_on(scores.device):
        return out.copy_(fallback.topk(scores, k, fallback.columns_seen(scores, lengths, next_n, compress_ratio)))

    from gvr.launch import launch  # The fallback works without cuda-bindings.

    launch(tier, scores if scores.stride(1) == 1 else scores.contiguous(), lengths, hint, out, next_n, compress_ratio)
    return out


@functools.cache
def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _check_scores(scores: torch.Tensor, k: int) -> None:
    if not isinstance(scores, torch.Tensor):
        raise TypeError(f"scores must be a tensor, not {type(scores).__name__}. For NumPy, use gvr.reference.topk.")
    if scores.ndim != 2 or scores.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(
            "scores must be float32, float16 or bfloat16 of shape (rows, width), "
            f"not {scores.dtype} of {tuple(scores.shape)}."
        )
    if not isinstance(k, int) or not 1 <= k <= scores.shape[1]:
        raise ValueError(f"k must be an int from 1 to the width, {scores.shape[1]}, not {k!r}.")


def _check_indices(name: str, tensor: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor or None, not {type(tensor).__name__}.")
    if tensor.dtype != torch.int32 or tensor.shape != shape or tensor.device != device:
        raise ValueError(
            f"{name} must be int32 of shape {shape} on {device}, "
            f"not {tensor.dtype} of {tuple(tensor.shape)} on {tensor.device}."
        )
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has the strides {tensor.stride()}. Pass a contiguous tensor.")
