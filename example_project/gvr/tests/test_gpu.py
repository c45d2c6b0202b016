"""The CUDA kernel, held to all that it promises."""

import pytest
from gvr import routes

from pytest_gpt import assert_topk, check_topk, compare_kernels

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

from gvr.gpu import topk  # noqa: E402

KS = [512, 1024, 2048]
PROMISES = {"device": "cuda", "ties": "lowest", "determinism": ["batch", "context"], "min_length": -3}
LIMITS = {"max_width": routes.MAX_WIDTH, "boundaries": [routes.MANY_ROWS], "skip": "starts"}


@pytest.fixture(autouse=True)
def kernel_on(switch):
    """Otherwise GVR_DISABLE=1 in the shell would pass these tests without the kernel."""
    switch("0")


@pytest.mark.trt_topk(k=KS, dtypes=["fp32", "fp16", "bf16"], scale="serving", **LIMITS, **PROMISES)
def test_each_case(topk_case):
    topk_case.check(topk)


@pytest.mark.parametrize(("next_n", "ratio", "row"), [(3, 1, 0), (1, 4, 0), (2, 4, 1)])
def test_one_row_of_each_request_in_every_case(next_n, ratio, row):
    def one_row(scores, k, lengths, hint):
        tokens = lengths * ratio + next_n - 1 - row + ratio - 1
        every = topk(scores.repeat_interleave(next_n, 0), k, tokens, hint, next_n=next_n, compress_ratio=ratio)
        return every[row::next_n]

    check_topk(one_row, k=512, device="cuda", ties="lowest", min_length=-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_all_rows_of_each_request(decoding, dtype):
    options, lengths, seen = decoding
    torch.manual_seed(0)
    scores, lengths = torch.randn(len(seen), 20_000, device="cuda", dtype=dtype), torch.from_numpy(lengths).cuda()
    first = topk(scores, 512, lengths, **options)
    hinted = topk(scores, 512, lengths, first[:: options["next_n"]].contiguous(), **options)
    for indices in (first, hinted):
        assert_topk(scores, indices, lengths=seen, ties="lowest")


def test_guesses_that_miss(cramped):
    check_topk(topk, k=512, dtypes=["fp32", "bf16"], max_width=8192, max_rows=64, **PROMISES)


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
