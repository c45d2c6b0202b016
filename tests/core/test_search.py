from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.core.routes import Knob, RouteTerm, parse
from pytest_gpt.search.space import Space

KNOBS = {"-fuse": Knob("on"), "-tile": Knob("1"), "-pad": Knob("0")}
SPACE = Space.of(parse("-fuse=[on|off] -tile=[0|1|2] -pad=8"), KNOBS)


def cells(routes):
    return [" ".join(route.values()) for route in routes]


def test_fast_changes_the_last_knob_first():
    assert cells(SPACE.fast()) == ["on 1 8", "on 0 8", "on 2 8", "off 1 8"]


def test_full_changes_the_last_knob_fastest():
    assert cells(SPACE.first_phase("full")) == ["on 0 8", "on 1 8", "on 2 8", "off 0 8", "off 1 8", "off 2 8"]


def test_phase_two_crosses_the_whole_lists_of_the_knobs_that_gained():
    assert cells(SPACE.full({"-fuse", "-tile"})) == cells(SPACE.full())
    assert cells(SPACE.full({"-tile"})) == ["on 0 8", "on 1 8", "on 2 8"]


def test_the_default_is_measured_even_if_the_list_omits_it():
    space = Space.of(parse("-tile=[0|2] -pad=8"), KNOBS)
    assert cells(space.first_phase("fast")) == ["1 8", "0 8", "2 8"]
    assert str(space.first_phase("full")[0]) == "-pad=8"


def test_a_group_follows_a_fixed_precision_at_the_baseline():
    knobs = dict.fromkeys(["-precision", "-precision:g"], Knob("fp32"))
    assert Space.of(parse("-precision=int8 -precision:g=[fp32|int8]"), knobs).baseline["-precision:g"] == "int8"


def test_a_switch_is_at_its_default_in_the_users_spelling():
    assert str(Space.of(parse("-s=[0|1]"), {"-s": Knob.switch(True, "")}).baseline) == "-s=1"


def test_a_huge_product_is_counted_without_listing():
    terms = [RouteTerm(f"-k{n}", ("a", "b", "c"), True) for n in range(60)]
    assert Space.of(terms, {term.knob: Knob("a") for term in terms}).size() == 3**60


@given(
    st.lists(st.lists(st.sampled_from("abcd"), min_size=1, unique=True), max_size=4), st.sampled_from(["fast", "full"])
)
def test_counts_and_the_default_route(lists, search):
    terms = [RouteTerm(f"-k{n}", tuple(values), True) for n, values in enumerate(lists)]
    space = Space.of(terms, {term.knob: Knob("a") for term in terms})
    assert len(list(space.fast())) == 1 + sum(value != "a" for values in lists for value in values)
    assert len(set(cells(space.full()))) == space.size()
    assert space.default(search) in space.first_phase(search)
    assert all(space.allows(route) for route in space.first_phase(search))
