"""What the generation example's guard costs beside a bare script: a plain check's time, and memory at 10x the tokens.

The guard has the example's keywords, with the default route and no budget on long texts. Memory is the peak of all of a
command's processes together. The model's own needs are those of a script that runs the loop on the PyTorch model.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from duel import pinned_engine
from served import copy_examples

BARE = """
import sys
import numpy, onnxruntime
from test_generation import generate, test_generation
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
names = [value.name for value in session.get_inputs()[1:]]
def engine(input_ids, cache, logits_to_keep):
    cache = cache or [numpy.zeros((1, 12, 0, 64), "f")] * len(names)
    logits, *cache = session.run(None, {"input_ids": input_ids, **dict(zip(names, cache))})
    return {"logits": logits, "cache": cache}
for sample in test_generation.pytestmark[0].kwargs["data"]():
    generate(engine, sample)
"""
EAGER = """
import torch
from test_generation import generate, test_generation
keywords = test_generation.pytestmark[0].kwargs
model = keywords["model"]()
def engine(input_ids, **rest):
    with torch.no_grad():
        out = model(input_ids=torch.tensor(input_ids), **rest)
    return {"logits": out["logits"].numpy(), "cache": out["cache"]}
for sample in keywords["data"]():
    generate(engine, sample)
"""
PYTEST = ["-m", "pytest", "test_generation.py", "-q", "--benchmark-disable"]


def measured(folder: Path, arguments: list[str], memory: bool = False) -> float:
    """The seconds, or the megabytes."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(True))))
            time.sleep(0.05)
        if process.wait():
            log.seek(0)
            sys.exit(log.read())
    return peak / 1e6 if memory else time.perf_counter() - start


def project(folder: Path, prompts: int, tokens: int) -> None:
    copy_examples(folder)
    text = (folder / "test_generation.py").read_text()
    edits = {
        'distilgpt2", 16': f'distilgpt2", {tokens}',
        "[1:9]": f"[:{prompts}]",
        '"auto -ort': '"-ort',
        "=50,": "=500,",
    }
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    (folder / "test_generation.py").write_text(text.partition("def test_generation")[0] + "def test_generation(): pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="*", default=[8, 48], help="for the times")
    parser.add_argument("--tokens", type=int, nargs="*", default=[16, 160], help="for the memory, on 4 prompts")
    given = parser.parse_args()
    for prompts in given.prompts:
        with tempfile.TemporaryDirectory() as name:
            project(folder := Path(name), prompts, 16)
            measured(folder, [*PYTEST, "--trt-update"])
            bare = ["-c", BARE, str(pinned_engine(folder).paths[0])]
            pairs = [(measured(folder, PYTEST), measured(folder, bare)) for _ in range(3)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(a / b for a, b in pairs)
            print(f"{prompts} prompts: pytest {ours:.1f} s, bare {theirs:.1f} s, ratio {ratio:.2f}", flush=True)
    for tokens in given.tokens:
        with tempfile.TemporaryDirectory() as name:
            project(folder := Path(name), 4, tokens)
            commands = ["-c", EAGER], [*PYTEST, "--trt-update"], PYTEST
            own, update, check = (measured(folder, command, memory=True) for command in commands)
            print(
                f"{tokens} tokens: the model {own:.0f} MB, an update {update:.0f} MB, a check {check:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
