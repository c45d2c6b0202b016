import itertools

import pytest

from pytest_gpt.data import sources
from pytest_gpt.guard.modes import TUNE

from fake import sample


class Stream:
    """As a DataLoader, whose length may be wrong or unknown."""

    def __init__(self, length, count=None):
        self._length, self._count = length, count

    def __len__(self):
        if self._length is None:
            raise NotImplementedError
        return self._length

    def __iter__(self):
        return map(sample, itertools.islice(itertools.count(1), self._count))


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(sources, "MOST_STREAMED", 20)


@pytest.mark.parametrize("keyword", ["data", "holdout"])
@pytest.mark.parametrize(
    "endless",
    [lambda: itertools.repeat(sample(1)), lambda: itertools.repeat([]), Stream(None), Stream(5), [Stream(None)]],
    ids=["a generator", "no samples", "no length", "a wrong length", "nested"],
)
def test_samples_without_end_are_refused(lab, keyword, endless):
    lab.declare(**{keyword: endless})
    lab.run(TUNE).fails("invalid", f"{keyword}: ", "has not ended after 20 samples")


def test_large_samples_are_refused_by_their_bytes_unless_their_count_is_known(lab, monkeypatch):
    monkeypatch.setattr(sources, "MOST_STREAMED_BYTES", 3 * sample(1)["x"].nbytes)
    lab.declare(data=Stream(None))
    lab.run(TUNE).fails("invalid", " GB, the limit")
    lab.declare(data=Stream(30, count=30))
    lab.run(TUNE).passes()


def test_a_length_over_the_limit_is_refused_at_once(lab):
    lab.declare(data=Stream(10**9))
    lab.run(TUNE).fails("invalid", "over the limit of 1,000,000 samples")
