import pytest_gpt.hooks.topk  # noqa: F401  (pytester would forget it between two runs)
from pytest_gpt.core.race import Race, Ratio
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Outcome, Timing, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.figures import Versus
from pytest_gpt.report import terminal


def test_the_worst_guard_comes_first_and_an_unmeasured_figure_is_a_dash():
    race = Race(Timing.REGRESSION, Ratio(1.31, 1.27, 1.35), 1.05, "8x4", 48, 3, "wall")
    figures = {"metric": "cos", "loss": 0.0007, "threshold": 0.01, "served_ms": 14.2}
    records = [
        Record("a.py::test_fine", "replay", route="", speedup=1.0, versus=Versus(34.1, 2.4), **figures),
        Record("a.py::test_gpu", "replay", Verdict.SKIPPED, Outcome.SKIPPED, "no GPU; nothing was checked"),
        Record(
            "b.py::test_fine",
            "replay",
            Verdict.SLOWER,
            Outcome.FAILED,
            "slower: by much\nmore",
            route="-a=1",
            race=race,
            **figures,
        ),
    ]
    assert [line for line, _ in terminal.summary(records, verbose=False)] == [
        "verdict  test             loss / limit       served ms  over today's  speed-up  time over pin (98% interval)",
        "slower   b.py::test_fine  0.0007 / 0.01 cos       14.2             -         -  1.31 (1.27-1.35), limit 1.05",
        "  why      by much",
        "  route    -a=1",
        "skipped  test_gpu         -                          -             -         -  -",
        "  why      no GPU; nothing was checked",
        "ok       a.py::test_fine  0.0007 / 0.01 cos       14.2         2.40x     1.00x  -",
        "  route    (default)",
        "",
        "Guards: 1 failed, 1 passed, 1 not checked. No pin was written.",
    ]


def test_only_the_first_failures_have_their_next_steps_at_the_end():
    records = [
        Record(f"a.py::test_{n}", "check", Verdict.STALE, Outcome.FAILED, next_steps=[f"Do {n}."]) for n in "abcde"
    ]
    *_, last_step, rest = (line for line, _ in terminal.summary(records, verbose=False))
    assert (last_step, rest) == ("Do c.", "What to do about 2 more guards is under FAILURES, above.")


def test_what_failed_and_what_to_do_come_last(project):
    project.declare(latency="Latency(budget_ms=1e-5)")
    with (project.path / "test_guard.py").open("a") as file:
        file.write("@pytest.mark.trt_topk(k=2, only='normal')\ndef test_kernel(topk_case):\n")
        file.write("    topk_case.check(lambda scores, k: np.argsort(-scores, axis=1, kind='stable')[:, :k])\n")
    for flags, has_table in ([], False), (["-v"], True):
        run = project.run("--trt-tune", *flags).says("pytest-gpt: top-k", "Left out:")
        above, _, _ = run.text.partition(" short test summary info ")
        assert above.splitlines()[-2] == run.guard["next_steps"][-1]
        assert ("Legend:" in above) == has_table != ("which -v lists" in above)


def test_a_table_of_trials_shows_what_each_route_changes():
    def last_column(*routes):
        _, head, *rows = terminal.trial_table([Trial(route, Verdict.OK) for route in routes], None, "trials")
        return [line[head.index("route") :] for line in (head, *rows)]

    assert last_column("-a=0 -b=0 -c=0", "-a=1 -b=0 -c=0", "-a=0 -b=1 -c=0") == [
        "route, or what it changes in the first",
        "-a=0 -b=0",
        "-a=1",
        "-b=1",
    ]
    assert last_column("-a=0", "-a=0 -b=1", "-b=1") == ["route", "-a=0", "-a=0 -b=1", "-b=1"]
