"""How many builds `screen` and `mixed` take on simulated landscapes, and how near the best route they end.

    python benchmarks/screen.py [--seeds=200] [--search screen]

A landscape has 200 switches: 5 gain 7 to 25%, 8 cost 5 to 50%, 2 crash, and 1 is fast and wrong. Each build's time is
off by a random factor, and its interval suits a noise of 1%. The strategies are the real ones; builds and timings are
simulated. The winner is the row that was measured fastest, with no finals to correct a lucky one, and it is judged by
its true time.
"""

import argparse
import itertools
import math
import random
import statistics

from pytest_gpt.core.race import GAIN, Ratio
from pytest_gpt.core.routes import Knob, Route, RouteTerm
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.search.choice import strategy_for
from pytest_gpt.search.space import Space
from pytest_gpt.store.journal import Measurement

NAMES = [f"-k{number}" for number in range(200)]
SPACE = Space.of([RouteTerm(name, ("off", "on"), True) for name in NAMES], dict.fromkeys(NAMES, Knob("off")))
PAIRS = {
    "clash": "two gains lose together",
    "unlock": "a knob gains only beside a gain",
    "joint": "two knobs gain only together",
    "flip": "a harm gains beside a gain",
}
CASES = [
    ((), 0),
    ((), 0.01),
    *(((kind,), 0.01) for kind in PAIRS),
    (("clash", "unlock", "joint"), 0.01),
    ((), 0.02),
]


class Landscape:
    def __init__(self, seed, pairs):
        rng = random.Random(seed)
        names = iter(rng.sample(NAMES, len(NAMES)))

        def gain():
            return 1 - rng.uniform(0.07, 0.25)

        gains, harms, self.crashing = ([next(names) for _ in range(count)] for count in (5, 8, 2))
        self.wrong = next(names)
        self.factors = {(name,): gain() for name in gains} | {(name,): rng.uniform(1.05, 1.5) for name in harms}
        self.factors[self.wrong,] = 0.6
        if "clash" in pairs:
            self.factors[gains[0], gains[1]] = 1.6
        if "unlock" in pairs:
            self.factors[gains[2], next(names)] = gain()
        if "joint" in pairs:
            self.factors[next(names), next(names)] = gain()
        if "flip" in pairs:
            self.factors[gains[3], harms[0]] = gain() / self.factors[harms[0],]

    def time(self, on):
        return math.prod(factor for names, factor in self.factors.items() if on.issuperset(names))

    def best(self):
        useful = {name for names, factor in self.factors.items() if factor < 1 for name in names} - {self.wrong}
        subsets = (itertools.combinations(useful, count) for count in range(len(useful) + 1))
        return min(self.time(set(subset)) for subset in itertools.chain(*subsets))


def switched_on(route):
    return {name for name, value in route.items() if value == "on"}


class SimulatedSweep:
    """An `Evaluator`."""

    def __init__(self, landscape, seed, noise):
        self.landscape, self.rng, self.noise, self.rows = landscape, random.Random(-seed), noise, {}
        (self.default,) = self.measure([SPACE.baseline])

    def measure(self, routes, timed=True, early=None):
        routes = list(map(Route, routes))
        for route in routes:
            if route not in self.rows:
                self.rows[route] = self.build(route, switched_on(route))
        return [self.rows[route] for route in routes]

    def build(self, route, on):
        if on.intersection(self.landscape.crashing):
            return Measurement(route, Verdict.CRASHED)
        time = self.landscape.time(on) * math.exp(self.rng.gauss(0, self.noise))
        ratio = Ratio(time, time / 1.023, time * 1.023) if on else Ratio(1, 1, 1)
        status = Verdict.INACCURATE if self.landscape.wrong in on else Verdict.OK
        return Measurement(route, status, ratio=ratio, engine=[str(len(self.rows))])

    def fits(self, row):
        return row.status is Verdict.OK

    admit = is_deterministic = fits

    def ranked(self):
        return sorted(filter(self.fits, self.rows.values()), key=lambda row: row.timed.value)

    def is_faster(self, row, other):
        return self.true_time(row) * math.exp(self.rng.gauss(0, self.noise)) * GAIN < self.true_time(other)

    def true_time(self, row):
        return self.landscape.time(switched_on(row.route))


def trial(search, seed, pairs, noise):
    """The builds, and the winner's time over the best possible."""
    sweep = SimulatedSweep(Landscape(seed, pairs), seed, noise)
    strategy_for(SPACE, search, 10_000).run(sweep, None)
    return len(sweep.rows), sweep.true_time(sweep.ranked()[0]) / sweep.landscape.best()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--search", nargs="+", default=["screen", "mixed"])
    given = parser.parse_args()
    seeds = range(1, given.seeds + 1)
    print("| pairs | noise | search | median builds | most | within 3% | and in 110 builds |\n" + "|---" * 7 + "|")
    for (pairs, noise), search in itertools.product(CASES, given.search):
        results = [trial(search, seed, pairs, noise) for seed in seeds]
        builds = [count for count, _ in results]
        near = [count for count, excess in results if excess <= 1.03]
        shares = f"{len(near) / len(seeds):.1%} | {sum(count <= 110 for count in near) / len(seeds):.1%}"
        label = "; ".join(PAIRS[kind] for kind in pairs) or "none"
        print(f"| {label} | {noise:.0%} | {search} | {statistics.median(builds):.0f} | {max(builds)} | {shares} |")


if __name__ == "__main__":
    main()
