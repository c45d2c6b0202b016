"""An explanation as users get it: from pytest, and from the library."""

import pickle

import pytest

from pytest_gpt import GuardFailed, tune

from explain.planted import INT8, KEYWORDS, name, stack
from support import install

HANGING = """
import os, time
from pytest_gpt.backends.ort.backend import OrtBackend

class Hangs(OrtBackend):
    def profile(self, files, folder):
        time.sleep(600)

class Dies(OrtBackend):
    def profile(self, files, folder):
        os._exit(7)
"""


def test_the_library_explains_a_failure_later_and_leaves_no_process():
    psutil = pytest.importorskip("psutil")
    before = psutil.Process().children()
    with pytest.raises(GuardFailed, match=r"See which layer:  print\(error.result.explain\(\)\)") as caught:
        tune(**KEYWORDS, model=stack(scaled=2, by=1000), routes=INT8)
    found = caught.value.result.explain()
    assert found.layers[0].name == name(2)
    assert str(found).endswith(f'routes="{INT8} -precision:@{name(2)}=fp32"')
    assert psutil.Process().children() == before
    with pytest.raises(ValueError, match="only in the process that made it"):
        pickle.loads(pickle.dumps(caught.value)).result.explain()


@pytest.mark.parametrize(
    ("kind", "seconds", "why"),
    [("Hangs", 5, "timed out after 5 s (--trt-timeout)"), ("Dies", 600, "exited with status 7")],
)
def test_a_profiler_that_hangs_or_dies_fails_no_test_and_loses_no_pin(project, kind, seconds, why):
    install(project.path / "site", "faulty", HANGING, faulty=kind)
    project.pytester.syspathinsert(project.path / "site")
    project.declare(backend='"faulty"', body="assert trt_engine(x=support.batch(0)) and trt_result.explain().gaps")
    run = project.run("--trt-update", "--trt-explain", f"--trt-timeout={seconds}").passes("1 pin written")
    assert why in run.guard["explanation"]["gaps"][0]
