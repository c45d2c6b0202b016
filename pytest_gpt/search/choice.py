"""Which strategy a value of `search=` stands for."""

from __future__ import annotations

from pytest_gpt.search.listed import ListedSearch
from pytest_gpt.search.screen import ScreenSearch
from pytest_gpt.search.space import Space
from pytest_gpt.search.strategy import Strategy


def strategy_for(space: Space, search: str, max_routes: int) -> Strategy:
    if search == "screen":
        return ScreenSearch(space)
    return ListedSearch(space, search, max_routes)
