"""--trt-html, in a real browser."""

import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import TUNE, UPDATE_BY_SEARCH
from pytest_gpt.guard.record import Record
from pytest_gpt.report.html import scatter
from pytest_gpt.report.html.page import document
from pytest_gpt.report.run import Run

from explain import planted
from store.helpers import command, commit, git
from support import mlp

GRIDS = """
from pytest_gpt import compare_kernels

def once(scores, k): return np.argsort(-scores, axis=1)[:, :k]
def often(scores, k): return [once(scores, k) for _ in range(30)][0]

GRID = dict(k=4, widths=[2048, 4096], batches=2, families=["normal", "tails"], lengths="uniform", pairs=9)

def test_unlimited(): compare_kernels(once, often, **GRID)
def test_too_slow(): compare_kernels(often, once, min_floor=1, **GRID)
"""

CONTRAST = """
const luminance = rgb => rgb.slice(0, 3).map(v => v / 255)
    .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0);
const parse = colour => colour.match(/[0-9.]+/g).map(Number);
const behind = element => {
    if (!element) return [255, 255, 255];
    const [r, g, b, alpha = 1] = parse(getComputedStyle(element).backgroundColor);
    return behind(element.parentElement).map((under, i) => alpha * [r, g, b][i] + (1 - alpha) * under);
};
const ratios = [...document.body.querySelectorAll("*")]
    .filter(element => [...element.childNodes].some(node => node.nodeType == 3) && element.tagName != "title")
    .map(element => {
        const style = getComputedStyle(element);
        const pair = [parse(element.tagName == "text" ? style.fill : style.color), behind(element)].map(luminance);
        return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
    });
return [Math.min(...ratios), luminance(behind(document.body))];
"""


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program = shutil.which("google-chrome") or shutil.which("chromium")
    if not (program and shutil.which("chromedriver")):
        pytest.skip("needs chromium or google-chrome, and chromedriver, on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for name in ("gpu", "quic", "background-networking", "component-update", "sync"):
        options.add_argument(f"--disable-{name}")
    for flag in ("--headless", "--no-first-run", "--window-size=1200,900", "--host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def page(browser, story):
    browser.get((story.path / "page.html").as_uri())
    return browser


def find(within, selector):
    return within.find_elements("css selector", selector)


def centre(within, selector):
    (box,) = (element.rect for element in find(within, selector))
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def section(page, test):
    return next(part for part in find(page, "section.guard") if test in find(part, "h2")[0].text)


def readable(browser):
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        least, background = browser.execute_script(CONTRAST)
        assert least >= 4.5
        assert (background < 0.5) == (scheme == "dark")


def test_the_page_stands_alone_and_text_stays_text(page, story):
    assert find(page, "script, link, [src], [href]:not([href^='#']), b, i") == []
    assert page.get_log("browser") == []
    assert "test_skipped[<i>|`a`,50%]" in find(page, "#overview")[0].text
    assert story.readable in find(section(page, "test_skipped"), "pre")[0].text
    assert "<b>bold</b> ]]>" in find(section(page, "test_routes"), ".routes")[0].text


def test_each_result_is_a_word_and_only_a_pass_reads_as_one(page):
    results = ["✗ failed", "○ not checked", "? undecided", "✓ passed"]
    assert [badge.text for badge in find(page, "#overview .badge")] == results
    assert [badge.text for badge in find(page, "h2 .badge")] == results
    assert find(section(page, "test_skipped"), ".passed") == []


def test_routes_lie_on_their_side_of_the_limit_and_the_winner_is_the_fastest_below_it(page):
    (figure,) = find(section(page, "test_routes"), ".scatter")
    limit = centre(figure, ".limit")[1]
    slow, fast = (centre(figure, f"[role=img] > :nth-child({n} of .mark.ok)") for n in (1, 2))
    assert centre(figure, "[role=img] .inaccurate")[1] < limit < min(slow[1], fast[1])
    assert fast[0] < slow[0]
    assert centre(figure, "[role=img] .chosen") == pytest.approx(fast, abs=1.5)
    assert "Not drawn: 1 route that did not run" in figure.text
    shapes = [mark.get_dom_attribute("d") for mark in find(figure, ".legend .mark")]
    assert len(set(shapes)) == len(shapes) == 3


def test_a_slower_engine_shows_its_race_its_pin_and_its_worst_samples(page, story):
    part = section(page, "test_slower")
    assert centre(part, ".interval .level")[0] < centre(part, ".interval .limit")[0] < centre(part, ".estimate")[0]
    assert centre(part, "[role=img] .pin")[0] < centre(part, "[role=img] .chosen")[0]
    samples = [sample["sample"] for sample in story.guards["test_slower"]["worst_samples"]]
    assert [cell.text for cell in find(part, ".samples td:first-child")] == samples != []


def test_it_is_readable_in_light_and_dark_and_fits_a_phone(page):
    readable(page)
    phone = {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        assert page.execute_script("return document.documentElement.scrollWidth") <= 380
    finally:
        page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_top_k_grids_are_heat_maps_from_an_xdist_worker_and_a_failing_test_too(browser, project):
    pytest.importorskip("xdist")
    project.source(GRIDS)
    project.run("--trt-html=page.html", "-n1", subprocess=True).result.assert_outcomes(passed=1, failed=1)
    browser.get((project.path / "page.html").as_uri())
    slow, fast = find(browser, "section.grid")
    assert find(slow, "h2")[0].text == "✗ failed test_guard.py::test_too_slow"
    assert find(fast, "h2")[0].text == "○ no limit on speed test_guard.py::test_unlimited"
    assert [cell.text[0] for cell in find(slow, ".cell.slower")] == ["▼"] * 4
    assert [cell.text[0] for cell in find(fast, ".cell:not(.slower)")] == ["▲"] * 4
    assert [name.text for name in find(fast, "tbody th")] == ["normal, uniform", "tails, uniform"]
    readable(browser)


LOSSES = st.none() | st.floats(-1, 1e300, allow_subnormal=False).filter(lambda loss: not 0 < loss < 1e-300)
TIMES = st.none() | st.floats(1e-6, 1e7) | st.just(0.0)
TRIALS = st.builds(Trial, st.just(""), st.sampled_from(["ok", "inaccurate"]), LOSSES, TIMES)


@given(st.lists(TRIALS, min_size=1, max_size=4), st.none() | st.just(0.0) | st.floats(1e-30, 1e30))
def test_every_route_is_drawn_inside_the_chart_whatever_its_figures(trials, limit):
    chart = scatter.figure(Record("test", "tune", trials=trials, threshold=limit)).find("svg")
    places = [re.findall(r"[-\w.]+", mark.get("transform"))[1:] for mark in chart.findall("path")]
    assert len(places) == len(trials)
    assert all(0 < float(x) < 600 and 0 < float(y) < 350 for x, y in places)


def test_a_moved_model_is_drawn_beyond_the_limit_with_its_samples(project):
    project.pinned()
    project.model(mlp(seed=1))
    project.run("--trt-html=report.html").fails("stale")
    page = (project.path / "report.html").read_text(encoding="utf-8")
    assert "Worst samples" in page
    height = {
        kind: float(y) for y, kind in re.findall(r'translate\([\d.]+ ([\d.]+)\)" class="mark (\w+)"><title', page)
    }
    (limit,) = re.findall(r'y2="([\d.]+)" class="limit"', page)
    assert height["chosen"] < float(limit) < height["pin"]


def test_a_pins_history_is_plotted_oldest_first(browser, lab, monkeypatch):
    monkeypatch.chdir(lab.path)
    for ms, loss in ((10, 0.1), (5, 0.5), (8, 0.3)):
        lab.script.by_label(ms={"on1": ms}, loss={"on1": loss})
        lab.run(UPDATE_BY_SEARCH, accept=(Verdict.SLOWER,)).passes()
        commit()
    git("commit", "--amend", "--message=<b>Slower</b>")
    command("log", "test", "--html=log.html", f"--rootdir={lab.path}")
    browser.get((lab.path / "log.html").as_uri())
    for chart in ("#loss", "#speed"):
        first, second, third = (mark.rect for mark in find(browser, f"{chart} .mark.ok"))
        assert first["x"] < second["x"] < third["x"]
        assert first["y"] > third["y"] > second["y"]
        assert centre(browser, f"{chart} .mark.inaccurate")[0] == pytest.approx(third["x"] + third["width"] / 2, abs=1)
    assert "<b>Slower</b>" in find(browser, "#changes tbody tr")[0].text
    readable(browser)


def test_an_explanation_has_a_bar_for_each_operator_of_both_engines(page, story):
    part, rows = section(page, "test_slower"), story.guards["test_slower"]["explanation"]["operators"]
    bars = [
        [bar.get_dom_attribute("style") for bar in find(row, ".length div")]
        for row in find(part, ".operators tbody tr")
    ]
    assert [len(pair) for pair in bars] == [2] * len(rows)
    today, pinned = (bar.rect["width"] for bar in find(part, ".operators tbody tr:first-child .length div")[:2])
    assert today > 2 * pinned
    assert find(section(page, "test_routes"), ".explanation") == []


def test_an_explanation_has_a_bar_for_each_layer(browser, lab):
    model = planted.stack(scaled=2, by=100)
    model.graph.node[0].name = "<b>first</b>"
    lab.declare(**planted.KEYWORDS, model=model, routes=planted.INT8)
    record = planted.explained(lab, TUNE).fails("inaccurate")
    (lab.path / "page.html").write_text(document(Run([record])), encoding="utf-8")
    browser.get((lab.path / "page.html").as_uri())
    names = [cell.text for cell in find(browser, ".layers td:last-child")]
    assert (names[0], len(names), "<b>first</b>" in names) == (planted.name(2), 5, True)
    culprit, *others = (bar.rect["width"] for bar in find(browser, ".layers .length div"))
    assert culprit > 10 * max(others)
    assert len(find(browser, ".layers .bad")) == 1
    assert 'routes="' in find(browser, "pre")[0].text
    readable(browser)
