"""A pretrained example, tuned, checked and replayed; and what a check of single steps would have hidden.

For the last, the example's loop runs on the fp32 engines while int8 ones get the same inputs on the side.
Then it runs on the int8 ones. `--folder` keeps the pins for another run.
"""

from __future__ import annotations

import argparse
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.limits.accuracy.metrics import loss

EXAMPLES = Path(__file__).parents[1] / "example_project/pretrained"
ONE_THREAD = "-ort:intra_op_num_threads=1"


def copy_examples(folder: Path) -> None:
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "pytest.ini").touch()


def run_pytest(folder: Path, name: str, *flags: str) -> tuple[float, dict]:
    start, record = time.perf_counter(), folder / f"{name}.json"
    command = [sys.executable, "-m", "pytest", f"test_{name}.py", f"--trt-json={record}", "--benchmark-disable", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start, json.loads(record.read_text())["guards"][0]


def in_each_mode(folder: Path, name: str) -> None:
    for flags in (["--trt-update"], [], ["--trt-replay"]):
        seconds, guard = run_pytest(folder, name, *flags)
        figures = {key: guard[key] for key in ("verdict", "speedup", "loss", "threshold", "scores", "throughput")}
        print(f"{guard['mode']}: {seconds:.0f} s, {len(guard['trials'])} trials, {figures}", flush=True)
    print(guard["platform"], guard["route"], {name: one["ms"] for name, one in guard["budgets"].items()}, sep="\n")


def keywords_of(folder: Path, name: str) -> dict:
    sys.path.insert(0, str(folder))
    (mark,) = getattr(importlib.import_module(f"test_{name}"), f"test_{name}").pytestmark
    return dict(mark.kwargs)


def hidden_by_single_steps(folder: Path, name: str) -> None:
    keywords = keywords_of(folder, name)
    samples = keywords["data"]() if callable(keywords["data"]) else keywords["data"]
    run = keywords.get("run", lambda engine, sample: engine(input_ids=sample["input_ids"]))

    def first_logits(engines, sample):
        """It makes all the calls of the example's loop, and is judged on the first choice alone."""
        seen = []
        run(watched(engines, lambda part, inputs, outputs: seen.append(outputs.get("logits"))), sample)
        return {"logits": next(logits for logits in seen if logits is not None)}

    with tempfile.TemporaryDirectory() as exports:
        models = {key: keywords[key] for key in ("model", "parts", "backend") if key in keywords}
        for precision in ("fp32", "int8"):
            routes = f"{ONE_THREAD} -precision={precision}"
            found = tune(**models, run=first_logits, data=samples, routes=routes, tolerance=Tolerance("labels", 0.3))
            found.export(f"{exports}/{precision}")
        with load(f"{exports}/fp32") as exact, load(f"{exports}/int8") as low:
            steps = []

            def on_the_side(part, inputs, outputs):
                if "logits" in outputs:
                    ours, theirs = (low[part] if part else low)(inputs)["logits"], outputs["logits"]
                    ours, theirs = (side.reshape(-1, side.shape[-1])[-1] for side in (ours, theirs))
                    steps.append((loss("kl", ours, theirs), ours.argmax() != theirs.argmax()))

            pairs = [(run(watched(exact, on_the_side), sample), run(low, sample)) for sample in samples]
    kl, flipped = np.mean(steps, axis=0)
    differing = sum(not np.array_equal(answer(a), answer(b)) for a, b in pairs)
    print(f"all int8, step by step: KL {kl:.3g}, {flipped:.1%} of {len(steps)} choices differ")
    print(f"all int8, in the loop: {differing} of {len(pairs)} answers differ")
    if "tokens" in pairs[0][0]:
        print(f"  KL {np.mean([loss('kl', b['logits'], a['logits']) for a, b in pairs]):.3g}")


def answer(outputs: dict) -> object:
    return outputs.get("text", outputs.get("tokens")) if outputs.keys() - {"logits"} else outputs["logits"].argmax()


def watched(engines, watch, part=""):
    if hasattr(engines, "keys"):
        return {name: watched(engine, watch, name) for name, engine in engines.items()}

    def call(**inputs):
        outputs = engines(**inputs)
        watch(part, inputs, outputs)
        return outputs

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=("generation", "translation", "sentiment"))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--no-pins", action="store_true", help="only compare single steps with the loop")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = (given.folder or Path(name)).absolute()
        copy_examples(folder)
        if not given.no_pins:
            in_each_mode(folder, given.example)
        hidden_by_single_steps(folder, given.example)


if __name__ == "__main__":
    main()
