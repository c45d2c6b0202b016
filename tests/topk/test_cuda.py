"""The suite, its CUDA probes and the timing grid, on a GPU."""

import subprocess
import sys

import pytest

from pytest_gpt import assert_topk, check_topk, compare_kernels

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

ON_GPU = {"k": 64, "device": "cuda", "save_to": False, "determinism": "context"}


def unsorted(scores, k):
    return torch.topk(scores, k, sorted=False)


def test_torch_passes_with_the_defaults_and_at_every_level():
    assert "nans" in check_topk(torch.topk, k=2048, device="cuda", save_to=False).families
    result = check_topk(unsorted, **ON_GPU | {"determinism": ["batch", "context"], "dtypes": ["fp32", "bf16"]})
    assert {"batch", "graph", "stream", "busy"} < set(result.families)


def on_the_default_stream(scores, k):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return unsorted(scores, k)


def reads_on_the_host(scores, k):
    scores[0, 0].item()
    return unsorted(scores, k)


def clears_its_scratch_outside_the_graph(scores, k, scratch={}):  # noqa: B006
    if not torch.cuda.is_current_stream_capturing():
        scratch["sum"] = torch.zeros(len(scores), k, dtype=torch.int64, device="cuda")
    return scratch["sum"].add_(unsorted(scores, k).indices)


def writes_to_its_input(scores, k):
    answer = unsorted(scores, k)
    scores[-1, -1] = 12345
    return answer


@pytest.mark.parametrize(
    ("kernel", "family", "words"),
    [
        (on_the_default_stream, "stream", "on a second stream: row"),
        (reads_on_the_host, "graph", "in the capture of a CUDA graph"),
        (clears_its_scratch_outside_the_graph, "graph", r"in replay \d of a CUDA graph"),
        (writes_to_its_input, "normal", "the kernel wrote to scores"),
    ],
)
def test_a_fault_of_the_launch_is_caught_and_harms_no_later_test(kernel, family, words):
    with pytest.raises(AssertionError, match=words):
        check_topk(kernel, **ON_GPU, only=family, max_width=2000, max_rows=8)
    assert torch.randn(4, device="cuda").isfinite().all()


def test_a_kernel_that_ends_the_cuda_context_is_reported_and_its_case_saved(tmp_path):
    code = """import pytest_gpt, torch
def kernel(scores, k): return scores[torch.tensor([9999], device="cuda")]
pytest_gpt.check_topk(kernel, k=4, device="cuda")"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path, check=False)
    assert "AssertionError: kernel failed 1 of 1 top-k cases" in done.stderr
    assert "The GPU is unusable" in done.stderr
    assert len(list(tmp_path.glob(".topk_failures/*.npz"))) == 1


FAULTY = """extern "C" __global__ void faulty(volatile int* cell, long long width) {
    if (width == 9) cell[1LL << 40] = 1;
    while (width == 17 && *cell == 0) {}
}"""


def faults_and_hangs(scores, k):
    import cupy

    cupy.RawKernel(FAULTY, "faulty")((1,), (1,), (cupy.zeros(1, "int32"), scores.shape[1]))
    return unsorted(scores, k)


def test_an_isolated_kernel_faults_and_hangs_and_the_other_cases_run():
    pytest.importorskip("cupy")
    options = {"k": 4, "device": "cuda", "only": "widths", "max_width": 40, "save_to": False}
    with pytest.raises(AssertionError, match="failed 2 of 13 top-k cases, in: crash, hang") as caught:
        check_topk(faults_and_hangs, timeout=8, **options)
    assert "crash: 1 case, such as widths-k4-float32-5x9" in str(caught.value)
    assert "shrunk   to 1 x 9" in str(caught.value)
    assert "hang: 1 case, such as widths-k4-float32-5x17" in str(caught.value)


def test_cupy_arrays_are_taken():
    cupy = pytest.importorskip("cupy")

    def kernel(scores, k):
        return tuple(map(cupy.from_dlpack, unsorted(scores, k)))

    assert check_topk(kernel, k=64, device="cuda", only=["nans", "queued"], save_to=False).cases
    with pytest.raises(AssertionError, match="selection"):
        assert_topk(cupy.arange(4.0), cupy.arange(2))


def test_a_race_that_needs_a_full_queue_is_caught():
    def unless_the_last_is_still_running(scores, k, events=[]):  # noqa: B006
        indices = unsorted(scores, k).indices
        events.append(torch.cuda.Event())
        events[-1].record()
        return indices * (len(events) < 50 or events[-50].query())

    with pytest.raises(AssertionError, match=r"in: queued\n(.|\n)*of a queue without waits"):
        check_topk(
            unless_the_last_is_still_running, k=64, device="cuda", only=["rows", "queued"], max_width=512, save_to=False
        )


@pytest.mark.parametrize("contiguous", [False, True])
def test_serving_passes_offsets_of_32_bits_in_little_memory(contiguous):
    def wraps(scores, k):
        answer = unsorted(scores, k).indices
        answer[torch.arange(len(scores)) * scores.stride(0) >= 2**32] = 0
        return answer

    options = {"k": 64, "device": "cuda", "scale": "serving", "only": "serving", "contiguous": contiguous}
    torch.cuda.reset_peak_memory_stats()
    assert check_topk(unsorted, **options).cases[-1].endswith("aliased" if contiguous else "far")
    assert torch.cuda.max_memory_allocated() < 2e9
    with pytest.raises(AssertionError, match="failed 1 of"):
        check_topk(wraps, save_to=False, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_the_grid_sees_eight_times_the_work(cuda_graph):
    def eight_times(scores, k):
        return [unsorted(scores, k) for _ in range(8)][-1]

    grid = {"k": 512, "widths": 65_536, "batches": 64, "families": "normal", "device": "cuda", "cuda_graph": cuda_graph}
    assert compare_kernels(unsorted, eight_times, **grid).floor > 2
    with pytest.raises(AssertionError, match=r"the candidate is wrong at .* selection"):
        compare_kernels(lambda scores, k: unsorted(scores.half(), k).indices, unsorted, **grid)
