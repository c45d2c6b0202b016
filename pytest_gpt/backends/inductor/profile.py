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
class Call:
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
        self._calls, self._kind, self._call = calls_in(source), kind, load()
        self._times: list[OperatorTime] = []

    def run(self, inputs: Arrays) -> None:
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CPU if self._kind == "cpu" else ProfilerActivity.CUDA]) as trace:
            self._call(dict(inputs))
        events = sorted(trace.events() or [], key=lambda event: event.time_range.start)
        if self._kind == "cpu":
            events = [event for event in events if event.cpu_parent is None and not event.name.startswith("aten::")]
        else:
            events = [e for e in events if e.device_type.name == "CUDA" and not re.match("Memcpy (HtoD|DtoH)", e.name)]
        self._times += aligned([(event.name, event.time_range.elapsed_us() / 1e3) for event in events], self._calls)

    def finish(self) -> list[OperatorTime]:
        del self._call
        return self._times


def calls_in(source: str) -> list[Call]:
    origins, dtypes = dict(_ORIGIN.findall(source)), dict(_DTYPE.findall(source))
    body = source.rpartition("::run_impl(")[2]
    weights = {name: index for name, index in _WEIGHT.findall(body) if index in origins}
    calls = []
    for function, arguments in _CALL.findall(body):
        read = [weights[word] for word in re.findall(r"\w+", arguments) if word in weights]
        modules = dict.fromkeys(origins[index].removeprefix("inner.").rpartition(".")[0] for index in read)
        precision = _PRECISIONS.get(dtypes.get(read[-1], ""), "") if read else ""
        calls.append(Call(function, tuple(filter(None, modules)), precision))
    return calls


def aligned(events: Sequence[tuple[str, float]], calls: Sequence[Call]) -> Iterator[OperatorTime]:
    """A generated kernel has its function's name. A library's kernels on a GPU do not, and go by their place."""
    at, seen = 0, Counter[str]()
    for name, ms in events:
        place = next((i for i in range(at, len(calls)) if name.endswith(calls[i].function)), None)
        if place is None and at < len(calls) and calls[at].function.startswith(_LIBRARY) and "Memset" not in name:
            place = at
        call = Call(name[:60], (), "") if place is None else calls[place]
        at = at if place is None else place + 1
        kind = re.sub(r"^aoti_torch_[a-z]+_+|^cpp_|^triton_(?:poi|red|per|tem)_|_\d+$|_out$", "", call.function)
        seen[kind] += 1
        yield OperatorTime(f"{kind} {seen[kind]}", ms, kind, call.modules, call.precision)
