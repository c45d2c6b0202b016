"""Whatever a file holds, it is read or refused with a message."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_gpt.cli import comparison
from pytest_gpt.core.problem import Problem
from pytest_gpt.report import listings
from pytest_gpt.store import answers, documents, pin_json, tuning_cache
from pytest_gpt.store.arrays import Archive, dtype_named, write_archive

from store.helpers import command, pinned, store_of

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from(["../x", "/x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["file", "bytes", "x"]), inner),
    max_leaves=3,
)
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(with_fixtures, max_examples=400)
@given(st.data())
def test_a_pin_with_any_field_changed_is_refused_or_fit_for_use(project, data):
    good, document = pinned(project), project.pin
    holder, key = list(places(document))[data.draw(st.integers(0, 999)) % len(list(places(document)))]
    if data.draw(st.booleans()):
        holder[key] = data.draw(values)
    else:
        del holder[key]
    try:
        pin = pin_json.decode(json.dumps(document).encode(), "pin")
    except Problem:
        return
    store = store_of(project)
    assert store.path(pin.test, pin.target).parent == store.folder
    assert pin_json.decode(pin_json.encode(pin), "pin") == pin
    assert all([list(listings.pin(pin)), listings.pins([pin])])
    for old, new in ((good, pin), (pin, good)):
        assert (comparison.of_pair(old, new, lambda _: None).status == "same") == (pin == good)


@given(st.binary(max_size=40) | st.text(max_size=20).map(lambda text: text.encode("utf-16")))
def test_any_other_content_is_a_problem_and_no_crash(content):
    for read in (pin_json.decode, answers.decode, lambda b, name: tuning_cache.parse(b.decode("latin-1"), name)):
        with pytest.raises(Problem):
            read(content, "file")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda pin: pin["matched"]["platform"].update(target="x/../../y"), "not the name of a target"),
        (lambda pin: pin["references"].update(file="/" + pin["references"]["file"]), "not a SHA-256"),
        (lambda pin: pin["references"].update(bytes=10**13), "the limit of 1 TB"),
        (lambda pin: pin.update(engine=pin["engine"] * 1001), "the limit of 1,000 files"),
        (lambda pin: pin.update(route="x" * documents.MOST_BYTES), "the limit of 16 MB"),
        (lambda pin: pin.update(route="é"), "is not UTF-8"),
    ],
)
def test_limits_and_paths(project, change, words):
    pinned(project)
    change(pin := project.pin)
    project.pin_path.write_text(json.dumps(pin, ensure_ascii=False), "cp1252")
    assert words in command("show", project.pin_path, status=2)


@with_fixtures
@given(st.integers(0, 9999), st.binary(max_size=3))
def test_an_archive_with_any_bytes_changed_is_refused_or_right(tmp_path, place, patch):
    write_archive(tmp_path / "a", [("key", {"y": np.arange(3)})])
    content = (tmp_path / "a").read_bytes()
    place %= len(content)
    (tmp_path / "a").write_bytes(content[:place] + patch + content[place + 1 :])
    with contextlib.suppress(Problem), Archive(tmp_path / "a") as archive:
        assert archive["key"]["y"].tolist() == [0, 1, 2]


def test_an_archive_keeps_every_type_and_is_the_same_each_time(tmp_path):
    arrays = {
        "text/é": np.array([["a", ""], ["ü", "long one"]], object),
        "flags": np.array([True, False]),
        "scalar": np.array(2**60),
        "empty": np.zeros((2, 0), "f"),
        "brain": np.array([1.5, -2], dtype_named("bfloat16")),
    }
    for name in "ab":
        write_archive(tmp_path / name, [("key", arrays)])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with Archive(tmp_path / "a") as archive:
        for name, array in archive["key"].items():
            assert (array.dtype, array.shape, array.tolist()) == (
                arrays[name].dtype,
                arrays[name].shape,
                arrays[name].tolist(),
            )
