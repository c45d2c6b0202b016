import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.core import routes
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.routes import Knob, Route, RouteTerm

words = st.text("abc01:_-.", min_size=1, max_size=5).filter(lambda word: "..." not in word)


def test_lists_are_trimmed_and_any_white_space_splits_tokens():
    assert routes.parse("\ufeff-a=[ on || off ]\r\n\t-b:c=x=y  -d=[on]") == [
        RouteTerm("-a", ("on", "off"), True),
        RouteTerm("-b:c", ("x=y",), False),
        RouteTerm("-d", ("on",), True),
    ]


@pytest.mark.parametrize(
    ("expression", "fault"),
    [
        ("  ", "is empty"),
        ("-a", 'has no "="'),
        ("-a = on", 'has no "="'),
        ("=on", "no knob name"),
        ("-a=", "has no value"),
        ("-a=[ | ]", "empty list"),
        ("-a=[1|1]", "repeats a value"),
        ("-a=[1|...|9]", '"..."'),
        ("-a=x[1]", "text before"),
        ("-a=[1]x", "text before"),
        ("-a=[1][2]", "text before"),
        ("-a=int32_t", "int32_t"),
        ("-a=[1|2", "unpaired"),
        ("-a=1]", "unpaired"),
        ("-a=[[1]]", "unpaired"),
        ("-a=[1 2]", "space inside"),
        ("-a=1 -a=2", "given 2 times"),
    ],
)
def test_malformed(expression, fault):
    with pytest.raises(Problem) as caught:
        routes.parse(expression)
    assert fault in caught.value.headline


@given(st.dictionaries(words, st.lists(words, min_size=1, max_size=4, unique=True), min_size=1))
def test_an_expression_survives_printing(lists):
    terms = [RouteTerm(knob, tuple(values), len(values) > 1) for knob, values in lists.items()]
    assert routes.parse(" ".join(map(str, terms))) == terms


@given(st.text("-ab=[]| .\n", max_size=20))
def test_any_text_is_refused_or_gives_routes_that_parse_again(text):
    with contextlib.suppress(Problem):
        text = str(Route({term.knob: term.values[-1] for term in routes.parse(text)}))
        assert str(Route.parse(text)) == text


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("-tyle=1", "Did you mean -tile?"),
        ("-tile=01", "does not take 01"),
        ("-threads=[1|two]", "does not take two"),
        ("-fuse=[on|1]", "two spellings"),
    ],
)
def test_knobs_and_values_are_checked(expression, words):
    knobs = {"-tile": Knob("1", ("0", "1")), "-threads": Knob.count(0, ""), "-fuse": Knob.switch(True, "")}
    with pytest.raises(Problem) as caught:
        routes.check(routes.parse(expression), knobs, "backend")
    assert words in f"{caught.value.headline} {caught.value.steps[0].text}"
