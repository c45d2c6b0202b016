"""The NumPy version, which needs no GPU."""

import pytest
from gvr import reference, routes

from pytest_gpt import check_topk

PROMISES = {"ties": "lowest", "boundaries": [routes.MANY_ROWS], "max_rows": 140}


@pytest.mark.trt_topk(k=2048, max_width=routes.MAX_WIDTH, skip=["starts", "out"], **PROMISES)
def test_each_case(topk_case):
    topk_case.check(reference.topk)


def test_the_set_is_the_same_in_any_batch_and_under_any_hint():
    levels = {"determinism": ["batch", "context"], "only": ["batch", "any_hint"]}
    check_topk(reference.topk, k=512, max_width=16_384, **levels, **PROMISES)


def test_guesses_that_miss(cramped):
    check_topk(reference.topk, k=512, ties="lowest", max_width=8192, max_rows=16)
