"""A pretrained example as its user runs it: tuned, checked and replayed. `--folder` keeps the pins for another run."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "example_project/pretrained"


def run_pytest(folder: Path, name: str, *flags: str) -> tuple[float, dict]:
    start, record = time.perf_counter(), folder / f"{name}.json"
    command = [sys.executable, "-m", "pytest", f"test_{name}.py", f"--trt-json={record}", "--benchmark-disable", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start, json.loads(record.read_text())["guards"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=[path.stem.removeprefix("test_") for path in EXAMPLES.glob("test_*.py")])
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = (given.folder or Path(name)).absolute()
        shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "pytest.ini").touch()
        for flags in (["--trt-update"], [], ["--trt-replay"]):
            seconds, guard = run_pytest(folder, given.example, *flags)
            figures = {key: guard[key] for key in ("verdict", "speedup", "loss", "threshold", "scores", "throughput")}
            print(f"{guard['mode']}: {seconds:.0f} s, {len(guard['trials'])} trials, {figures}", flush=True)
        print(guard["platform"], guard["route"], {name: one["ms"] for name, one in guard["budgets"].items()}, sep="\n")


if __name__ == "__main__":
    main()
