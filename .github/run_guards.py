"""The step of action.yml that runs pytest. Its inputs arrive as environment variables, so no shell reads them."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

MODES = {
    "check": [],
    "replay": ["--trt-replay"],
    "tune": ["--trt-tune"],
    "update": ["--trt-update", "--trt-update-in-ci"],
    "retune": ["--trt-update", "--trt-update-in-ci", "--trt-tune"],
}
REPORTS = {
    "--trt-html": "report.html",
    "--trt-json": "guards.json",
    "--trt-junit": "gates.xml",
    "--junitxml": "junit.xml",
}


def fail(message: str) -> int:
    print(f"::error title=pytest-gpt::{message}")
    return 1


def main() -> int:
    if os.environ["MODE"] not in MODES:
        return fail(f"The input mode takes one of: {', '.join(MODES)}.")
    try:
        arguments = shlex.split(os.environ["ARGS"])
    except ValueError as error:
        return fail(f"The input args cannot be split into words: {error}. Quote it as for a shell.")
    arguments += MODES[os.environ["MODE"]]
    arguments += [] if os.environ.get("EXPLAIN") == "false" else ["--trt-explain-failures"]
    for name in ("REQUIRE", "STORE", "PINNED_PYTHON"):
        if os.environ[name]:
            arguments.append(f"--trt-{name.lower().replace('_', '-')}={os.environ[name]}")

    folder = Path(tempfile.mkdtemp(prefix="pytest-gpt-", dir=os.environ["RUNNER_TEMP"]))
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        print(f"reports={folder}", file=outputs)
    arguments += [f"{flag}={folder / name}" for flag, name in REPORTS.items()]
    if status := subprocess.call([sys.executable, "-m", "pytest", *arguments]):
        return status

    record = folder / REPORTS["--trt-json"]
    guards = json.loads(record.read_text(encoding="utf-8"))["guards"] if record.exists() else []
    if not any(guard["verdict"] in ("ok", "inconclusive") for guard in guards):
        return fail("No guard checked an engine. See the skips above, and the inputs args and working-directory.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
