"""What the operating system says of the processor and the memory."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from pytest_gpt.core.platform import cpu_architecture

# The instructions that change an int8 or fp16 result or its speed. Cloud machines share a name and differ in these.
_NOTABLE_INSTRUCTIONS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm", "sve")
_VNNI = ("avx_vnni", "avx512_vnni", "amx_int8")
_PR_SVE_GET_VL = 51
_PR_SVE_VL_LEN_MASK = 0xFFFF


def model(vnni: bool = True) -> str:
    """The CPU's name and notable instructions. Pass `vnni=False` for a runtime that was told not to use VNNI."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or cpu_architecture()
    facts = _cpuinfo()
    if not facts:
        return platform.processor() or cpu_architecture()
    name = facts.get("model name") or f"{cpu_architecture()} part {facts.get('CPU part', 'unknown')}"
    traits = []
    if "cpu family" in facts:
        traits.append(f"family {facts['cpu family']}")
    if "model" in facts:
        traits.append(f"model {facts['model']}")
    traits += [flag for flag in _instructions(facts) if vnni or flag not in _VNNI]
    if not traits:
        return name
    return f"{name} ({', '.join(traits)})"


def lacked_vnni(then: str, now: str | None = None) -> bool:
    """Whether the CPU that `model()` described as `then` is known to have had no VNNI.

    `now` describes a CPU that is known to have none, so that the same description settles it too.
    """
    words = re.findall(r"\w+", then)
    if any(flag in words for flag in _VNNI):
        return False
    # Only Linux lists the instructions. Elsewhere nothing is known of another CPU.
    return "avx2" in words or then == now


def instruction_set() -> str:
    """The newest of the notable instructions that this processor has. Empty where the system does not say."""
    facts = _cpuinfo()
    newest = next(reversed(_instructions(facts)), "")
    if newest != "sve":
        return newest
    # Code for SVE is compiled for one width, and is wrong at another. Plain "sve" is its first version at 256 bits.
    version = "sve2" if "sve2" in facts["Features"].split() else "sve"
    bits = _sve_bits()
    if (version, bits) == ("sve", 256):
        return version
    return f"{version}_{bits}"


def _sve_bits() -> int:
    return 8 * int(ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0) & _PR_SVE_VL_LEN_MASK)


def _cpuinfo() -> dict[str, str]:
    """What Linux says of the first core. Empty on other systems."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    return dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))


def _instructions(facts: dict[str, str]) -> list[str]:
    listed = facts.get("flags") or facts.get("Features", "")  # x86 has the first key, and Arm the second.
    return [flag for flag in _NOTABLE_INSTRUCTIONS if flag in listed.split()]


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def queue_wait_ms() -> float:
    """How long this thread has been ready to run and without a core. Always 0 where the system does not say."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e6
    except OSError:
        return 0.0


def wait_until_idle(seconds: float = 0.25) -> None:
    """Wait until no other thread of this process wants a core, where the system says so.

    After a call, a runtime's threads spin for a while in case another follows. They would slow whatever is timed next.
    """
    wait_while(lambda: has_thread_in((b"R",)), seconds)


def wait_while(is_busy: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while is_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def has_thread_in(states: Container[bytes], except_for: Iterable[threading.Thread] = ()) -> bool:
    """Whether another thread of this process is in one of these states, by Linux's letters. False on other systems."""
    left_out = {str(thread.native_id) for thread in except_for} | {str(threading.get_native_id())}
    with contextlib.suppress(OSError):
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has ended meanwhile.
                state = (task / "stat").read_bytes().rpartition(b") ")[2][:1]
                if state in states and task.name not in left_out:
                    return True
    return False


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    try:
        # Linux's getrusage also counts the parent's memory from before the exec.
        return _bytes_in("/proc/self/status", "VmHWM")
    except (OSError, IndexError):
        if sys.platform == "win32":
            raise RuntimeError("max_memory_mb cannot be measured on the CPU under Windows") from None
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform == "darwin":  # Only macOS counts it in bytes.
            return peak
        return peak * 1024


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
