"""The NumPy version, which needs no GPU."""

import numpy as np
import pytest
from gvr import reference, routes

from pytest_gpt import assert_topk, check_topk

PROMISES = {"ties": "lowest", "boundaries": [routes.MANY_ROWS], "max_rows": 140}


@pytest.mark.trt_topk(k=2048, max_width=routes.MAX_WIDTH, skip=["starts", "out", "schedules", "other_k"], **PROMISES)
def test_each_case(topk_case):
    topk_case.check(reference.topk)


def test_the_set_is_the_same_in_any_batch_and_under_any_hint():
    levels = {"determinism": ["batch", "context"], "only": ["batch", "any_hint"]}
    check_topk(reference.topk, k=512, max_width=16_384, **levels, **PROMISES)


def test_sixteen_bits_and_negative_lengths():
    check_topk(reference.topk, k=16, dtypes=["fp16", "bf16"], ties="lowest", min_length=-3, max_width=200, max_rows=9)


def test_all_rows_of_each_request(decoding):
    options, lengths, seen = decoding
    scores = np.random.default_rng(0).standard_normal((len(seen), 20_000), np.float32)
    first = reference.topk(scores, 512, lengths, **options)
    hinted = reference.topk(scores, 512, lengths, first[:: options["next_n"]], **options)
    for indices in (first, hinted):
        assert_topk(scores, indices, lengths=seen, ties="lowest")


def test_guesses_that_miss(cramped):
    check_topk(reference.topk, k=512, ties="lowest", max_width=8192, max_rows=16)
