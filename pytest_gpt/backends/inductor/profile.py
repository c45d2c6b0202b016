"""PyTorch's profiler on a package. The package's own source says which module's weights each kernel reads."""

from __future__ import annotations

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.explanation import OperatorTime

_CALL = re.compile(
    r"^\s*(?:AOTI_TORCH_ERROR_CODE_CHECK\(|call_)?((?:cpp|triton)_\w+|aoti_torch_(?:cpu|cuda)_\w+)\((.*)", re.MULTILINE
)
_WEIGHT = re.compile(r"auto& (\w+) = constants_->at\((\d+)\)")
_ORIGIN = re.compile(r'constants_info_\[(\d+)\]\.original_fqn = "(.*)"')
_DTYPE = re.compile(r"constants_info_\[(\d+)\]\.dtype = .*?(bfloat16|float16|float32)\b")
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_LIBRARY = "aoti_torch_"
_NO_MARKS = (
    "on a CPU a package times its kernels only if it was built for that; add -inductor:cpp.enable_kernel_profile=on "
    "to routes=, and pin it"
)


@dataclass(frozen=True)
class KernelCall:
    """A line of the package's source that runs a generated kernel, or a library's."""

    function: str
    modules: tuple[str, ...]
    precision: str


class PackageProfiler:
    def __init__(self, package: Path, kind: str, load: Callable[[], Callable[[dict[str, Any]], object]]) -> None:
        with zipfile.ZipFile(package) as archive:
            names = [name for name in archive.namelist() if name.endswith("wrapper.cpp")]
            source = "".join(archive.read(name).decode(errors="replace") for name in names)
        if kind == "cpu" and "RecordFunctionHandle record_" not in source and "RECORD_FUNCTION(" not in source:
            raise Unavailable(_NO_MARKS)
        self._calls = calls_in(source)
        self._kind = kind
        self._call = load()
        self._times: list[OperatorTime] = []

    def run(self, inputs: Arrays) -> None:
        from torch.profiler import ProfilerActivity, profile

        activity = ProfilerActivity.CPU if self._kind == "cpu" else ProfilerActivity.CUDA
        with profile(activities=[activity]) as trace:
            self._call(dict(inputs))
        events = sorted(trace.events() or [], key=lambda event: event.time_range.start)
        if self._kind == "cpu":
            events = [event for event in events if event.cpu_parent is None and not event.name.startswith("aten::")]
        else:
            events = [event for event in events if event.device_type.name == "CUDA"]
            # Copies of the inputs and outputs are ours, not the package's.
            events = [event for event in events if not re.match("Memcpy (HtoD|DtoH)", event.name)]
        self._times += aligned([(event.name, event.time_range.elapsed_us() / 1e3) for event in events], self._calls)

    def finish(self) -> list[OperatorTime]:
        del self._call
        return self._times


def calls_in(source: str) -> list[KernelCall]:
    """The kernels that a package's C++ source runs, in order."""
    origins = dict(_ORIGIN.findall(source))
    dtypes = dict(_DTYPE.findall(source))
    body = source.rpartition("::run_impl(")[2]
    weights = {name: index for name, index in _WEIGHT.findall(body) if index in origins}
    calls = []
    for function, arguments in _CALL.findall(body):
        read = [weights[word] for word in re.findall(r"\w+", arguments) if word in weights]
        owners = dict.fromkeys(origins[index].removeprefix("inner.").rpartition(".")[0] for index in read)
        modules = tuple(owner for owner in owners if owner)  # The outermost module has no name.
        precision = ""
        if read:
            precision = _PRECISIONS.get(dtypes.get(read[-1], ""), "")
        calls.append(KernelCall(function, modules, precision))
    return calls


def aligned(events: Sequence[tuple[str, float]], calls: Sequence[KernelCall]) -> Iterator[OperatorTime]:
    """Match the profiler's events, each a name and a time, to the calls in the source. Both are in order."""
    start = 0
    seen: Counter[str] = Counter()
    for name, ms in events:
        place = _place_of(name, calls, start)
        if place is None:
            call = KernelCall(name[:60], (), "")
        else:
            call = calls[place]
            start = place + 1
        kind = re.sub(r"^aoti_torch_[a-z]+_+|^cpp_|^triton_(?:poi|red|per|tem)_|_\d+$|_out$", "", call.function)
        seen[kind] += 1
        yield OperatorTime(f"{kind} {seen[kind]}", ms, kind, call.modules, call.precision)


def _place_of(event: str, calls: Sequence[KernelCall], start: int) -> int | None:
    """The index of the call, from `start` on, that an event belongs to."""
    for place in range(start, len(calls)):
        if event.endswith(calls[place].function):  # A generated kernel has its function's name.
            return place
    # A library's kernels on a GPU have other names, so such an event is taken for the next call.
    if start < len(calls) and calls[start].function.startswith(_LIBRARY) and "Memset" not in event:
        return start
    return None
