"""Where an engine runs."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    """Where an engine runs. `target` names the pin; the rest can change under it."""

    backend: str
    target: str
    runtime: str
    device: str
    driver: str = ""


def cpu_architecture() -> str:
    """As the targets of pins spell it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")
