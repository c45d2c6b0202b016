"""The CUDA kernel, held to all that it promises."""

import pytest
from gvr import routes

from pytest_gpt import check_topk, compare_kernels

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

from gvr.gpu import topk  # noqa: E402

KS = [512, 1024, 2048]
PROMISES = {"device": "cuda", "ties": "lowest", "determinism": ["batch", "context"]}


@pytest.fixture(autouse=True)
def kernel_on(switch):
    """Otherwise GVR_DISABLE=1 in the shell would pass these tests without the kernel."""
    switch("0")


@pytest.mark.trt_topk(k=KS, max_width=routes.MAX_WIDTH, boundaries=[routes.MANY_ROWS], skip="starts", **PROMISES)
def test_each_case(topk_case):
    topk_case.check(topk)


def test_guesses_that_miss(cramped):
    check_topk(topk, k=512, max_width=8192, max_rows=64, **PROMISES)


def test_the_answer_may_overwrite_the_hint():
    def in_place(scores, k, hint, out):
        return topk(scores, k, hint=out.copy_(hint), out=out)

    check_topk(in_place, k=512, only=["hints", "any_hint"], **PROMISES)


def test_switched_off(switch):
    switch("1")
    check_topk(topk, k=512, max_width=8192, max_rows=64, **PROMISES)


def test_it_beats_torch():
    def unsorted(scores, k):
        return torch.topk(scores, k, sorted=False)

    grid = {"k": 2048, "widths": [4096, 65_536], "batches": [1, 256], "families": ["normal", "few_values"]}
    print(compare_kernels(topk, unsorted, device="cuda", cuda_graph=True, min_geomean=1.4, min_floor=0.9, **grid))
