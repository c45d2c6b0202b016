import re
from urllib.parse import unquote

import pytest

from pytest_gpt.core.verdicts import Outcome, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.report.annotations import commands

STEPS = ["Look for an accurate route:  pytest --trt-tune", "Then pin it."]


def annotation(message, steps=STEPS, test="a.py::test"):
    """The message that the runner would show."""
    (line,) = commands([Record(test, "check", Verdict.SLOWER, Outcome.FAILED, message, steps)], {})
    assert len(line.encode("utf-16-le")) // 2 <= 4096
    assert not re.search("[\r\n]|%(?!25|0A|0D|3A|2C)", line)
    return unquote(line.split("::", 2)[2])


@pytest.mark.parametrize("filler", ["x", "%", "\n-", "😀", "\x1b[31mé"])
def test_the_details_give_way_to_the_headline_and_the_next_steps(filler):
    for headline in ("slower", "slower.", "slower.."):
        shown = annotation(f"{headline}\n{filler * 5000}")
        assert shown.startswith(f"{headline}\n")
        assert shown.endswith("\n".join([" [...]", "", *STEPS]))
        assert len(shown) > 1200


def test_what_fits_is_whole():
    assert annotation("slower\n" + "x" * 3900) == "\n".join(["slower", "x" * 3900, "", *STEPS])


@pytest.mark.parametrize("headline", ["slower", "slower" + "h" * 9000], ids=["short", "long"])
def test_no_part_crowds_out_another(headline):
    shown = annotation(headline, ["Run " + "%" * 9000, *STEPS], "a.py::test[" + ":," * 9000)
    assert re.fullmatch(r"slower(h+ \[...])?\n\nRun %+ \[...]\n" + "\n".join(STEPS), shown)
    assert annotation(headline, STEPS * 900).startswith("slower")
