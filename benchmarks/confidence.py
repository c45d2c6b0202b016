"""How often is a pass under `share=` or `confidence=` wrong, and how few paired rows catch a drop?

    python benchmarks/confidence.py share | few-flips | many-flips | power

The first three run whole searches on the tests' scripted backend, each on new rows. Of six routes that beat the
default, the slowest is sound. The other five are just past the limit, and miss independently of each other, which is
the worst case for a search that keeps looking. It needs requirements-dev.txt.
"""

from __future__ import annotations

import argparse
import collections
import sys
import tempfile
from pathlib import Path

import numpy as np

from pytest_gpt import Rows, Score, Tolerance
from pytest_gpt.backends import registry
from pytest_gpt.core.routes import Knob
from pytest_gpt.guard import modes
from pytest_gpt.limits.accuracy.score import ScoredSet
from pytest_gpt.measure import served_sources
from pytest_gpt.worker import client

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import fake

DATA, SOURCE_ACCURACY = 50, 0.85


def accuracy(truth: list, predicted: list) -> float:
    return float(np.mean(np.equal(truth, predicted)))


def score(max_drop: float) -> Score:
    def parity(outputs: dict, sample: dict) -> np.ndarray:
        return outputs["y"][:, 0].round() % 2

    return Score(accuracy, on=parity, truth="label", max_drop=max_drop, confidence=0.95)


# The limit, the holdout's rows, and for the sound route and a bad one: the shares of all rows that it harms and helps.
CASES = {
    "share": (Tolerance("lInf", 0.5, share=0.99), 473, (0.001, 0), (0.0101, 0)),
    "few-flips": (score(0.01), 480, (0.001, 0), (0.0101, 0)),
    "many-flips": (score(0.03), 512, (0.025, 0.025), (0.04005, 0.00995)),
}


def flips(rng: np.random.Generator, is_right: np.ndarray, harmed: float, helped: float) -> np.ndarray:
    chances = np.where(is_right, harmed / SOURCE_ACCURACY, helped / (1 - SOURCE_ACCURACY))
    return rng.random(len(is_right)) < chances


def search(case: str, seed: int, folder: Path) -> str:
    """Which kind of route wins. A row is its number, and the right answer that number's parity."""
    limit, held_out, sound, bad = CASES[case]
    rng = np.random.default_rng(seed)
    is_right = rng.random(DATA + held_out) < SOURCE_ACCURACY
    table = [{"number": number, "label": (number + (not right)) % 2} for number, right in enumerate(is_right)]
    errors = {str(tile): flips(rng, is_right, *rates) for tile, rates in enumerate([(0, 0), sound, *[bad] * 5])}

    def encode(rows: dict) -> dict:
        return {"x": np.array(rows["number"], float)[:, None]}

    lab = fake.Lab(folder)
    lab.script.knobs = {"-tile": Knob("0", tuple(errors))}
    lab.script.label = lambda route: route["-tile"]
    lab.script.ms = lambda route: 100 * 0.7 ** int(route["-tile"])
    lab.script.extra_loss = lambda label, inputs: errors[label][inputs["x"].astype(int)]
    data, holdout = Rows(table[:DATA], encode, DATA), Rows(table[DATA:], encode, held_out)
    lab.declare(data=data, holdout=holdout, tolerance=limit, routes=f"-tile=[{'|'.join(errors)}]", search="full")
    record = lab.run(modes.TUNE).record
    assert record.verdict == "ok", record.message
    return {"-tile=0": "default", "-tile=1": "sound"}.get(record.route, "bad")


def power(trials: int) -> None:
    """512 rows, of which 5% flip: evenly, or so that the score drops by 2.75 points."""
    rng = np.random.default_rng(0)
    bounds = collections.defaultdict(list)
    for name, rates in (("sound", (0.025, 0.025)), ("dropped", (0.03875, 0.01125))):
        for _ in range(trials):
            is_right = rng.random(512) < SOURCE_ACCURACY
            source = is_right.astype(float)[:, None]
            scored = ScoredSet(score(0.0275), "holdout")
            scored.add(
                "",
                {"y": source + flips(rng, is_right, *rates)[:, None]},
                {"y": source},
                {"label": [1] * 512},
                batch=512,
            )
            bounds[name].append(scored.judged(deciding=True)[1].bound)
    for max_drop in (0.0275, 0.035):
        alarms, caught = (np.mean(np.array(bounds[name]) > max_drop) for name in ("sound", "dropped"))
        print(f"max_drop={max_drop}: {caught:.1%} of the drops are caught, and {alarms:.1%} of the sound engines fail")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=[*CASES, "power"])
    parser.add_argument("--count", type=int, default=1000)
    given = parser.parse_args()
    if given.case == "power":
        power(given.count)
        return
    registry.OURS["fake"] = "fake:FakeBackend"
    client.Process, served_sources.prepare = fake.InProcess, fake.ScriptedSource.of
    winners: collections.Counter[str] = collections.Counter()
    for seed in range(given.count):
        with tempfile.TemporaryDirectory() as folder:
            winners[search(given.case, seed, Path(folder))] += 1
    print(
        f"{given.case}: {winners['bad'] / given.count:.1%} of {given.count} passes are wrong; winners: {dict(winners)}"
    )


if __name__ == "__main__":
    main()
