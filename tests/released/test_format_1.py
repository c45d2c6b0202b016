"""`format_1/` is a project as version 0.1.0 pinned it. Its files must never be written again."""

import platform
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import replay_topk
from pytest_gpt.cli import main

RELEASED = Path(__file__).parent / "format_1"


@pytest.fixture
def released(project):
    shutil.rmtree(project.path / "data")
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    return project


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the pins are for x86_64")
@pytest.mark.parametrize("flags", [[], ["--trt-update"]])
def test_its_pins_are_fresh_and_pass_unchanged(released, flags):
    before = released.stored()
    run = released.run(*flags, subprocess=True)
    run.result.assert_outcomes(passed=5, skipped=1)
    assert (run.guard["verdict"], run.guard["from_pin"]) == ("ok", True)
    assert released.stored() == before


def test_the_command_reads_its_pins(released):
    assert main(["verify"]) == 0


def test_its_saved_failure_replays():
    replay_topk(runpy.run_path(RELEASED / "guards.py")["stable"], RELEASED / "failure.npz")
    with pytest.raises(AssertionError, match="selection"):
        replay_topk(lambda scores, k: np.argsort(scores)[:, :k], RELEASED / "failure.npz")
