"""Whether a pin is for this machine, told without its runtime, which may be the very thing that is broken."""

from __future__ import annotations

import re
import subprocess
from contextlib import suppress
from pathlib import Path

from pytest_gpt.backends import cpu
from pytest_gpt.core.files import slug
from pytest_gpt.core.platform import cpu_architecture


def has_device_of(target: str) -> bool:
    """Whether this machine has the device that a target ends with: a CPU's architecture and instructions, or a GPU."""
    architecture = cpu_architecture()
    target = f"-{target}"
    if target.endswith((f"-{architecture}", f"-{architecture}-{cpu.instruction_set()}")):
        return True
    whole_gpu = target.partition("-mig-")[0]
    return any(whole_gpu.endswith(f"-{slug(name)}") for name in _gpu_names())


def has_gpu() -> bool:
    return bool(_gpu_names())


def _gpu_names() -> list[str]:
    """Ask both nvidia-smi and the kernel module, since only the module answers after a half-done driver upgrade."""
    names = []
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names += subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    with suppress(OSError):
        for path in Path("/proc/driver/nvidia/gpus").glob("*/information"):
            names += re.findall(r"^Model:\s*(.+)$", path.read_text(), re.MULTILINE)
    return names
