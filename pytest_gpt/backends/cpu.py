"""What the operating system says of the processor and the memory."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from pytest_gpt.core.platform import cpu_architecture

# The instructions that change an int8 or fp16 result or its speed. Cloud machines share a name and differ in these.
_TELLING = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm", "sve")
_VNNI = ("avx_vnni", "avx512_vnni", "amx_int8")


def model(vnni: bool = True) -> str:
    """Its name and telling instructions. Unset `vnni` for a runtime that has been told not to use those."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or cpu_architecture()
    if not (facts := _facts()):
        return platform.processor() or cpu_architecture()
    name = facts.get("model name") or f"{cpu_architecture()} part {facts.get('CPU part', 'unknown')}"
    traits = [f"{key.split()[-1]} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    traits += [flag for flag in _instructions(facts) if vnni or flag not in _VNNI]
    return f"{name} ({', '.join(traits)})" if traits else name


def lacked_vnni(then: str, now: str | None = None) -> bool:
    """Whether the CPU with the `model()` text `then` had no VNNI. `now` is the text of one that has none."""
    words = re.findall(r"\w+", then)
    if any(flag in words for flag in _VNNI):
        return False
    # Only Linux lists the instructions. Elsewhere nothing is known of another CPU.
    return "avx2" in words or then == now


def instruction_set() -> str:
    """The newest of the telling ones that this processor has. Empty where the system does not say."""
    return next(reversed(_instructions(_facts())), "")


def _facts() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    return dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))


def _instructions(facts: dict[str, str]) -> list[str]:
    return [flag for flag in _TELLING if flag in (facts.get("flags") or facts.get("Features", "")).split()]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def queue_wait_ms() -> float:
    """How long this thread has been ready to run and without a core. Always 0 where the system does not say."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e6
    except OSError:
        return 0.0


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    try:
        # Linux's getrusage also counts the parent's memory from before the exec.
        return _bytes_in("/proc/self/status", "VmHWM")
    except (OSError, IndexError):
        if sys.platform == "win32":
            raise RuntimeError("max_memory_mb cannot be measured on the CPU under Windows") from None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def mapped_memory() -> int:
    """The resident bytes that are pages of libraries and other files. 0 where the system does not say."""
    try:
        return _bytes_in("/proc/self/status", "RssFile")
    except (OSError, IndexError):
        return 0


def free_memory() -> int:
    """The bytes that more processes could take, within a container's limit too. 0 where the system does not say."""
    try:
        free = _bytes_in("/proc/meminfo", "MemAvailable")
    except (OSError, IndexError):
        return 0
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free


def _bytes_in(path: str, field: str) -> int:
    """Raises OSError without the file, and IndexError without the field."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(path).read_text())[0]) * 1024
