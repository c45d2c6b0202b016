from pytest_gpt.core.race import Race, Ratio
from pytest_gpt.core.record import Record
from pytest_gpt.core.verdicts import Outcome, Timing, Verdict
from pytest_gpt.report import terminal


def test_the_worst_guard_comes_first_and_an_unmeasured_figure_is_a_dash():
    race = Race(Timing.REGRESSION, Ratio(1.31, 1.27, 1.35), 1.05, "8x4", 48, 3, "wall")
    figures = {"metric": "cos", "loss": 0.0007, "threshold": 0.01, "latency_ms": 14.2}
    records = [
        Record("a.py::test_fine", "replay", route="", speedup=1.0, **figures),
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
        "verdict  test             loss / limit         ms  speed-up  time over pin (98% interval)",
        "slower   b.py::test_fine  0.0007 / 0.01 cos  14.2         -  1.31 (1.27-1.35), limit 1.05",
        "  why      by much",
        "  route    -a=1",
        "skipped  test_gpu         -                     -         -  -",
        "  why      no GPU; nothing was checked",
        "ok       a.py::test_fine  0.0007 / 0.01 cos  14.2     1.00x  -",
        "  route    (default)",
        "",
        "Guards: 1 failed, 1 passed, 1 not checked. No pin was written.",
    ]
