"""An isolated kernel is the one that the test set up."""

import functools
import importlib
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest

from pytest_gpt import check_topk, infer_topk_options

SMALL = {"k": 4, "max_width": 40, "max_rows": 4, "only": "ulp", "isolate": True, "save_to": False}

HELPERS = """
SIGN = 1
def keys(scores):
    return scores * SIGN
def computed_name(scores):
    return scores
"""
KERNELS = """
import ctypes, dataclasses, enum, functools, logging, os, threading
import numpy as np
import patched_helpers

LIBRARY, LOCK, UNSET, LOG = ctypes.CDLL(None), threading.Lock(), object(), logging.getLogger(__name__)
FAST = False
AT_IMPORT = os.environ.get("AT_IMPORT")
CONFIG = {"sign": 1, "limit": UNSET}
WEIGHTS = np.ones(1, "f")
GUARD = True
UNRELATED = None

class Mode(enum.Enum):
    RIGHT, WRONG = 1, -1

@dataclasses.dataclass
class Base:
    mode: Mode = Mode.RIGHT
    sign = 1

class Settings(Base):
    @staticmethod
    def factor():
        return 1

SETTINGS = Settings()

def _switch():
    sign = 1
    def get():
        return sign
    def flip():
        nonlocal sign
        sign = -1
    return get, flip

get_sign, flip = _switch()

@functools.cache
def cached():
    return 1

@functools.cache
def settings():
    return Settings()

@functools.cache
def library():
    return ctypes.CDLL(None)

def same(scores, sign=1):
    return scores * sign

def negated(scores):
    return -scores

def topk(scores, k):
    try:
        from patched_extension import sign
    except ImportError:
        sign = 1
    assert CONFIG["limit"] is UNSET
    with LOCK:
        LOG.debug("%s", LIBRARY.abs(1) + library().abs(1))
    sign *= settings().mode.value
    sign *= CONFIG["sign"] * SETTINGS.sign * SETTINGS.mode.value * SETTINGS.factor() * get_sign() * cached()
    if FAST or AT_IMPORT or os.environ.get("AT_CALL") or "GUARD" not in globals():
        sign = -1
    scores = getattr(patched_helpers, "_".join(["computed", "name"]))(patched_helpers.keys(same(scores)))
    return np.argsort(scores * sign * WEIGHTS, axis=1, kind="stable")[:, -k:]

def plain(scores, k):
    return np.argsort(same(scores), axis=1, kind="stable")[:, -k:]
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "patched_helpers.py").write_text(HELPERS)
    (tmp_path / "patched_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("patched_kernels")
    del sys.modules["patched_kernels"], sys.modules["patched_helpers"]


def negating(function):
    @functools.wraps(function)
    def wrapper(scores, *rest, **named):
        return function(-scores, *rest, **named)

    return wrapper


def extension():
    made = types.ModuleType("patched_extension")
    made.sign = -1
    return made


PATCHES = {
    "switch": lambda module, patch: patch.setattr(module, "FAST", True),
    "deleted": lambda module, patch: patch.delattr(module, "GUARD"),
    "helper": lambda module, patch: patch.setattr(module, "same", module.negated),
    "wrapped helper": lambda module, patch: patch.setattr(module, "same", negating(module.same)),
    "wrapped kernel": lambda module, patch: patch.setattr(module, "topk", negating(module.topk)),
    "default": lambda module, patch: patch.setattr(module.same, "__defaults__", (-1,)),
    "cached helper": lambda module, patch: patch.setattr(module, "cached", functools.cache(lambda: -1)),
    "another module's helper": lambda module, patch: patch.setattr("patched_helpers.keys", lambda scores: -scores),
    "another module's switch": lambda module, patch: patch.setattr("patched_helpers.SIGN", -1),
    "computed name": lambda module, patch: patch.setattr("patched_helpers.computed_name", np.negative),
    "class attribute": lambda module, patch: patch.setattr(module.Base, "sign", -1),
    "method": lambda module, patch: patch.setattr(module.Settings, "factor", staticmethod(lambda: -1)),
    "instance": lambda module, patch: patch.setattr(module.SETTINGS, "mode", module.Mode.WRONG),
    "cached object": lambda module, patch: patch.setattr(module.settings(), "mode", module.Mode.WRONG),
    "dict": lambda module, patch: patch.setitem(module.CONFIG, "sign", -1),
    "array": lambda module, patch: module.WEIGHTS.fill(-1),
    "closure": lambda module, patch: module.flip(),
    "variable": lambda module, patch: patch.setenv("AT_CALL", "1"),
    "stand-in": lambda module, patch: patch.setitem(sys.modules, "patched_extension", extension()),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_that_breaks_the_kernel_goes_along(kernels, monkeypatch, name):
    PATCHES[name](kernels, monkeypatch)
    with pytest.raises(AssertionError, match="largest=False"):
        check_topk(kernels.topk, **SMALL)


def test_a_kernel_that_holds_a_library_and_a_lock_passes_after_a_call_here(kernels, monkeypatch):
    kernels.topk(np.zeros((1, 8), "f"), 4)
    monkeypatch.setenv("AT_IMPORT", "1")  # Too late for the kernel that the test has.
    assert check_topk(kernels.topk, **SMALL).cases


def test_what_the_kernel_does_not_read_may_be_anything(kernels):
    kernels.UNRELATED = threading.Lock()
    assert check_topk(kernels.plain, **SMALL).cases


def test_a_patched_function_of_numpy_goes_along(kernels, monkeypatch):
    monkeypatch.setattr(np, "asfortranarray", np.negative)
    with pytest.raises(AssertionError, match="largest=False"):
        check_topk(lambda scores, k: kernels.plain(np.asfortranarray(scores), k), **SMALL)


def test_options_are_inferred_for_the_patched_kernel(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "same", kernels.negated)
    assert infer_topk_options(lambda scores, k: kernels.plain(scores, k), **SMALL).options["largest"] is False


def test_a_switch_of_pytorch_goes_along():
    torch = pytest.importorskip("torch")

    def kernel(scores, k):
        return torch.topk(scores, k, largest=torch.is_grad_enabled())

    with torch.no_grad(), pytest.raises(AssertionError, match="largest=False"):
        check_topk(kernel, device="cpu", **SMALL)


def test_a_patch_that_cannot_go_along_is_refused_by_name(kernels):
    lock = threading.Lock()
    for stand_in in (lambda scores: lock and scores, mock.Mock(side_effect=lambda scores: lock and scores)):
        with mock.patch.object(kernels, "same", stand_in), pytest.raises(TypeError, match=r"patched_kernels\.same"):
            check_topk(kernels.plain, **SMALL)


def test_a_patch_that_arrives_as_something_else_is_refused(kernels):
    class Forgetful(dict):
        def __reduce__(self):
            return dict, ({"sign": 1},)

    kernels.CONFIG = Forgetful(kernels.CONFIG, sign=-1)
    with pytest.raises(TypeError, match=r"patched_kernels\.CONFIG did not arrive there unchanged"):
        check_topk(kernels.topk, **SMALL)


MARKED = """
import functools, os, numpy as np, pytest

FAST = False

@functools.cache
def process():
    return os.environ["PYTEST_CURRENT_TEST"], []

def kernel(scores, k):
    widths = process()[1]
    widths.append(scores.shape[1])
    assert len(set(widths)) == 1, "another case ran in this process"
    wrong = FAST or "WRONG" in os.environ
    return np.argsort(-scores if wrong else scores, axis=1, kind="stable")[:, -k:]

@pytest.mark.trt_topk(k=4, max_width=40, only="widths", isolate=True, save_to=False)
def test_kernel(topk_case, monkeypatch):
    if topk_case.name.endswith("x9"):
        monkeypatch.setitem(globals(), "FAST", True)
    if topk_case.name.endswith("x17"):
        monkeypatch.setenv("WRONG", "1")
    topk_case.check(kernel)
"""


def test_under_the_marker_each_case_has_its_own_patches_and_its_own_process(project):
    (project.path / "test_guard.py").write_text(MARKED)
    run = project.run("-rf", subprocess=True)
    run.result.assert_outcomes(failed=2, passed=11)
    run.result.stdout.fnmatch_lines(["FAILED*x9[]]*selection*", "FAILED*x17[]]*selection*"])
