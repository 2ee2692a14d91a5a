"""The dashboard and the report, in a real browser."""

import json
import re
import shlex
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, urlencode

import httpx
import pytest
from browsing import boxes, chart, chromium, overlapping, traces, visit
from gaps import ODD_NAME, written
from playwright.sync_api import expect
from searching import InlinePool, cli, toy_spec
from serving import service

import nas
from nas.plugins import registry
from nas.report import assets, report_html
from nas.store import SearchWriter, Store

MARKUP = "<img src=x onerror=alert(1)><b>%{x}&amp;"
NAME = f"-it's {MARKUP} <!-- <script> #?%"
UNIT = "<b>%{x}</b>&lt;"
REASON = f"</script><!--<script>{MARKUP}"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nMemoryError: out of memory'
TOKEN = "a-long-enough-secret-token"

PLUGIN = f"""
import random

import nas


@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def quality(candidate):
    shape, tokens = candidate.shape, candidate.tokens
    if shape.depth == 4:
        raise ValueError({REASON!r})
    noise = random.Random(f"{{shape.id}} {{candidate.seed}}").gauss(0, 0.01)
    curve = [[tokens * step // 8, 1 + 1 / shape.depth + 1 / step] for step in range(1, 9)]
    return nas.Measurement(1 + 1 / shape.depth + 10 / tokens**0.5 + noise, details={{"curve": curve}})


@nas.objective(unit={UNIT!r}, goal="max")
def speed(candidate):
    return 100 / (candidate.shape.depth + candidate.shape.mean_width / 100)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a database with a search that has a bit of everything, and two plain ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("dashboard"))
        patch.setattr(registry, "_in_script", {})
        InlinePool(patch)
        Path("odd.py").write_text(PLUGIN)
        odd = {"plugins": ["odd.py"], "objectives": ["quality", "speed", "kv_cache"], "proxy": {"rungs": 2}}
        nas.search(toy_spec(name=NAME, run={"trials": 30}, **odd), progress=False)
        nas.search(toy_spec(name="live"), progress=False)
        nas.search(toy_spec(name="single", objectives=["flops"], run={"trials": 3}), progress=False)
        return Path.cwd()


@pytest.fixture(scope="module")
def search(folder):
    return nas.load(NAME, db=folder / "nas.db")


@pytest.fixture(scope="module")
def url(folder):
    with service(folder, "--jobs", 0, "--db", folder / "nas.db") as process:
        yield process.url.rstrip("/") + "/"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module", params=["dashboard", "report"])
def opened(request, browser, url, search, folder):
    served = request.param == "dashboard"
    address = address_of(url, NAME) if served else search.report(folder / "report.html").as_uri()
    with visit(browser, address) as page:
        page.origin, page.start = url if served else address, address
        yield page


@pytest.fixture
def page(opened):
    """The odd search, with the controls at rest. No test may cause an error, or a request to elsewhere."""
    opened.get_by_role("button", name="Reset", exact=True).click()
    yield opened
    assert opened.errors == []
    assert [address for address in opened.requests if not address.startswith(opened.origin)] == []


def address_of(url, name):
    return f"{url}?{urlencode({'search': name})}"


def overview_of(url, name):
    path = httpx.URL(url).join(f"api/v1/searches/{quote(name, safe='')}/overview")
    return httpx.get(path, timeout=90).raise_for_status().json()


def recommended(page):
    return int(page.get_by_role("status").inner_text().removeprefix("Recommended: trial "))


def compared(page):
    return [int(title.split()[1]) for title in page.locator(".comparison h3").all_inner_texts()]


def test_the_front_has_error_bars_and_marks(page, search):
    front, shown = search.front(), traces(page, "Pareto front")
    assert shown["Front"]["customdata"] == [trial.id for trial in front]
    qualities = [trial.metrics["quality"] for trial in front]
    assert shown["Front"]["y"] == [quality.value for quality in qualities]
    assert shown["Front"]["error_y"]["array"] == pytest.approx(
        [quality.high - quality.value for quality in qualities]
    )
    assert shown["Baseline"]["customdata"] == [front.baseline.id]
    assert shown["Recommended"]["customdata"] == [front.recommended.id] == [recommended(page)]
    expect(page.locator("#members tbody tr")).to_have_count(
        len({member.id for member in [*front, front.baseline]})
    )
    expect(page.locator("#members thead")).to_contain_text("qualityproxy")
    expect(page.locator(".notices li")).to_have_text(list(front.notes))
    expect(page.locator("#reason")).to_have_text(front.reason)


def test_trends_leave_out_stopped_trials(page, search):
    trials = search.trials()
    complete = {trial.id: trial for trial in trials if trial.state == "complete"}
    for label in (
        "Pareto front",
        "quality against depth (layers)",
        "speed against aspect ratio (width / depth)",
    ):
        assert {id for trace in traces(page, label).values() for id in trace["customdata"]} == set(complete)
    others = traces(page, "speed against aspect ratio (width / depth)")["Others"]
    assert others["x"] == pytest.approx([complete[id].shape.aspect_ratio for id in others["customdata"]])

    page.get_by_text("Show every trial").click()
    expect(page.locator("#trials tbody tr")).to_have_count(len(trials))
    stopped = next(trial for trial in trials if trial.state == "stopped")
    expect(page.locator("#trials tbody tr").nth(stopped.id - 1)).to_contain_text("tokens: not comparable")
    page.get_by_text("Show every trial").click()


def test_importance_and_hypervolume(page, url):
    overview = overview_of(url, NAME)
    shares = [f"{knobs['depth']:.0%}" for knobs in overview["importance"].values()]
    expect(page.locator("#importance tbody tr").first.locator("td")).to_have_text(["depth", *shares])
    assert traces(page, "Hypervolume over time")[None]["y"] == [
        point["share"] for point in overview["hypervolume"]
    ]


def test_the_controls_recommend_what_pick_does(page, search):
    front = search.front()
    speed = round(sorted(trial.metrics["speed"].value for trial in front)[len(front) // 2] - 0.01, 2)
    quality = round(sorted(trial.metrics["quality"].value for trial in front)[len(front) // 2] + 0.001, 3)
    settings = [
        ({}, (1, 0, 0), False),
        ({}, (0, 1, 0), False),
        ({}, (0, 0, 0.25), False),
        ({}, (5, 0.75, 1), False),
        ({}, (2, 1, 0.5), True),
        ({f"speed>={speed}": ("speed at least", speed)}, (3, 1, 1), False),
        ({f"quality<={quality}": ("quality at most", quality)}, (1, 1, 1), False),
        ({"kv_cache<=0.75MiB": ("kv_cache at most", "0.75MiB")}, (4, 0.25, 0), False),
    ]
    picks = set()
    for limits, amounts, stock in settings:
        weights = dict(zip(search.spec.objectives, amounts, strict=True))
        page.get_by_role("button", name="Reset", exact=True).click()
        for label, value in limits.values():
            page.get_by_label(label).fill(str(value))
        for name, weight in weights.items():
            page.get_by_label(f"Weight of {name}").fill(str(weight))
        page.get_by_label("Choose by weights").check()
        page.get_by_label("Stock shapes only").set_checked(stock)

        where = [*limits, "stock==true"] if stock else list(limits)
        picks.add(pick := search.pick(where, weights).id)
        assert recommended(page) == pick, (where, weights)
        assert traces(page, "Pareto front")["Front"]["customdata"] == [
            member.id for member in search.front(where)
        ]
        _, verb, *words = shlex.split(page.locator("#command code").text_content())
        assert json.loads(cli(verb, "--format", "json", *words).stdout)["id"] == pick
    assert len(picks) >= 3


def test_conditions_recommend_what_pick_does_for_the_same_reason(page, search):
    picks = set()
    for where in (
        "speed >= 1.2 * baseline",
        "speed>baseline + 1 and stock==true",
        "quality <= baseline - 2%",
        "kv_cache+kv_cache <= baseline / 2",
        "kv_cache <= 80% * baseline",
        "kv_cache<=1.1MB and params<=5M",
        "depth>=baseline",
        "depth==baseline",
        "quality<=0.5",
        "speed >= 9 * baseline",
    ):
        page.get_by_label("More conditions").fill(where)
        if (front := search.front(where)).recommended is None:
            nearest = re.search(r"nearest miss is trial \d+: \w+ is ", front.warnings[0])[0]
            expect(page.locator("#recommendation")).to_contain_text(nearest)
        else:
            picks.add(front.recommended.id)
            assert (recommended(page), page.locator("#reason").inner_text()) == (
                front.recommended.id,
                front.reason,
            )
    assert len(picks) >= 3


@pytest.mark.parametrize(
    ("text", "words"),
    [("5ms", "cannot be converted"), ("alert(1)", "cannot read"), ("0*baseline", "above zero")],
)
def test_a_limit_that_cannot_be_read_says_why(page, text, words):
    page.get_by_label("kv_cache at most").fill(text)
    expect(page.locator(".controls")).to_contain_text(words)
    expect(page.get_by_role("status")).to_have_count(0)


def test_a_link_shows_a_colleague_the_same(page, browser, search):
    page.get_by_label("kv_cache at most").fill("1.5MiB")
    page.get_by_label("More conditions").fill("depth>=2 and speed>=0.5*baseline")
    page.get_by_label("Weight of speed").fill("3.25")
    page.get_by_label("Across").select_option("depth")
    page.locator("#members input:not(:checked)").first.click()

    def shown(page):
        front = traces(page, "Pareto front")["Front"]
        return recommended(page), compared(page), front["x"], page.locator("#command code").text_content()

    with visit(browser, page.url) as other:
        assert shown(other) == shown(page) and other.errors == []
        expect(other.get_by_label("kv_cache at most")).to_have_value("1.5MiB")
    assert recommended(page) != search.pick().id and "speed=3.25" in shown(page)[-1]
    page.goto(page.start)


def test_a_section_link_leads_to_its_section(page, browser):
    page.get_by_role("navigation").get_by_role("link", name="Failures").click()
    expect(page.locator("#failures h2")).to_be_in_viewport()
    with visit(browser, page.url) as other:
        expect(other.locator("#failures h2")).to_be_in_viewport()
    page.goto(page.start)


def test_the_dark_theme_reaches_the_charts(page):
    def brightness(color):
        return sum(map(int, re.findall(r"\d+", color)[:3])) / 3

    title = chart(page, "Pareto front").locator(".xtitle")
    light = title.evaluate("title => title.style.fill")
    page.emulate_media(color_scheme="dark")
    expect(title).not_to_have_css("fill", light)
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert brightness(paper) < 60 and brightness(title.evaluate("title => title.style.fill")) > 180
    page.emulate_media(color_scheme="light")


def test_a_report_says_when_it_was_written(browser, search, tmp_path):
    before = datetime.now(UTC).replace(second=0, microsecond=0)
    with visit(browser, search.report(tmp_path / "report.html").as_uri()) as page:
        stamp = page.locator(".masthead").inner_text().partition("written ")[2]
    assert before <= datetime.fromisoformat(stamp.replace(" UTC", "Z")) <= datetime.now(UTC)


def test_a_limit_moves_by_keyboard(page, search):
    page.get_by_label("Limit on quality").press("Home")
    assert recommended(page) == search.pick(best="quality").id
    page.get_by_label("Limit on quality").press("End")
    assert recommended(page) == search.pick().id


def test_it_says_when_nothing_matches(page, search):
    page.get_by_label("quality at most").fill("0.5")
    expect(page.locator("#recommendation")).to_contain_text("No trial meets quality <= 0.5. The nearest miss")
    page.get_by_label("quality at most").fill("")
    for name in search.spec.objectives:
        page.get_by_label(f"Weight of {name}").fill("0")
    expect(page.locator("#recommendation")).to_contain_text("a weight above zero")


def test_shapes_are_compared_and_their_configs_download(page, search, url):
    front, overview = search.front(), overview_of(url, NAME)
    before = list(dict.fromkeys([front.recommended.id, front.baseline.id]))
    custom = next(trial for trial in front if not trial.stock and trial.id not in before)
    box = page.locator("#members").get_by_label(f"Compare trial {custom.id}", exact=True)
    box.press("Space")
    expect(box).to_be_focused()
    assert compared(page) == [*before, custom.id]
    layers = page.locator(".drawing").last.locator(".layer .width")
    widths = layers.evaluate_all("bars => bars.map(bar => bar.width.baseVal.value)")
    assert [width / widths[0] * custom.shape.widths[0] for width in widths] == pytest.approx(
        custom.shape.widths
    )
    curve = traces(page, "Learning curves")[f"Trial {custom.id}"]
    assert [list(point) for point in zip(curve["x"], curve["y"], strict=True)] == overview["curves"][
        str(custom.id)
    ]

    expect(page.locator(".comparison td").last).to_contain_text(re.compile("modelling file.*nas export"))
    with page.expect_download() as saved:
        page.get_by_label(f"Download config of trial {custom.id}", exact=True).click()
    assert json.loads(saved.value.path().read_text()) == overview["configs"][str(custom.id)]
    page.get_by_label(f"Remove trial {custom.id}", exact=True).click()
    assert compared(page) == before


def test_a_point_can_be_hovered_and_clicked(page, search):
    before, points = compared(page), chart(page, "Pareto front").locator(".trace:has(.textpoint) .point")
    index, trial = next(member for member in enumerate(search.front()) if member[1].id not in before)
    points.nth(index).hover(force=True)
    label = chart(page, "Pareto front").locator(".hovertext")
    expect(label).to_contain_text(f"Trial {trial.id}")
    expect(label).to_contain_text(UNIT)
    points.nth(index).click(force=True)
    page.get_by_label(f"Remove trial {trial.id}", exact=True).click()
    assert compared(page) == before


def test_failures_give_their_reasons(page, search):
    failed = [trial for trial in search.trials() if trial.state == "failed"]
    assert failed and all(REASON in trial.reason for trial in failed)
    expect(page.locator("#failures td.reason > div")).to_have_text([trial.reason for trial in failed])
    expect(page.locator("#failures pre").first).to_be_hidden()
    page.locator("#failures summary").first.click()
    expect(page.locator("#failures pre").first).to_contain_text("raise ValueError", use_inner_text=True)


def test_names_stay_text(page):
    expect(page.locator("h1")).to_have_text(NAME)
    expect(page).to_have_title(f"{NAME} · aspect-nas")
    expect(chart(page, "Pareto front").locator(".xtitle")).to_have_text(f"speed ({UNIT})")
    expect(page.locator("#recommendation")).to_contain_text(UNIT)
    expect(page.locator("body img, body b, body script")).to_have_count(0)


def test_a_narrow_window_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 400, "height": 800})
    expect(chart(page, "Pareto front").locator(".main-svg").first).to_have_attribute(
        "width", re.compile(r"^3")
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    cells = page.locator("#members tbody tr").first.locator("td[data-label]")
    assert [box["right"] <= 400 for box in boxes(cells)] == [True] * 3
    assert not overlapping(chart(page, "Pareto front").locator(".textpoint text"))
    page.set_viewport_size({"width": 1280, "height": 900})


def test_progress_is_live_and_keeps_the_controls(browser, url, folder):
    writer = SearchWriter(Store(folder / "nas.db"), "live")
    writer.update(state="running")
    writer.progress = {"phase": "Searching", "done": 8, "total": 12, "running": 2, "front": 3}
    with visit(browser, url) as page:
        expect(page.get_by_role("table").get_by_role("link")).to_have_text(["single", "live", NAME])
        expect(page.get_by_role("row", name="live")).to_contain_text("Searching: 8 of 12 · 2 running")
        page.get_by_role("link", name="live").click()
        page.get_by_label("Weight of quality").fill("4")
        page.locator("#members input:not(:checked)").first.click()
        page.get_by_label("slowness at most").fill("50")
        before, fetched = compared(page), sum(address.endswith("/overview") for address in page.requests)

        page.locator("#reason").evaluate("reason => getSelection().selectAllChildren(reason)")
        writer.progress = writer.progress | {"done": 9, "seconds_left": 600}
        expect(page.locator("header")).to_contain_text(re.compile("Searching: 9 of 12.*10 min left"))
        assert sum(address.endswith("/overview") for address in page.requests) == fetched

        trial = writer.add_trial(replace(writer.search.trials[0].shape, rope_base=500), None)
        writer.commit(trial, ("failed", TRACEBACK))
        writer.close("interrupted", "the machine went down")
        cause = page.locator("#failures td.reason")
        expect(cause).to_have_text("MemoryError: out of memory Details", use_inner_text=True)
        expect(page.locator(".notices")).to_contain_text("the machine went down")
        expect(page.get_by_role("progressbar")).to_have_count(0)
        expect(page.get_by_label("slowness at most")).to_be_focused()
        assert page.evaluate("getSelection().toString()").strip() == page.locator("#reason").inner_text()
        expect(page.locator("#command")).to_contain_text("--where 'slowness<=50' --weights quality=4,")
        assert compared(page) == before and page.errors == []

        page.get_by_role("link", name="All searches").click()
        page.get_by_role("link", name=NAME).click()
        expect(page.locator("h1")).to_have_text(NAME)


def test_one_objective_is_plotted_against_depth(browser, url, folder):
    pick = nas.load("single", db=folder / "nas.db").pick()
    with visit(browser, address_of(url, "single")) as page:
        assert traces(page, "Pareto front")["Recommended"]["x"] == [pick.shape.depth]
        expect(page.locator("#importance")).to_contain_text("at least 6 complete trials")
        expect(page.locator("#curves")).to_contain_text("no learning curve")
        assert page.errors == []


def test_a_partial_overview_says_so(browser, url, tmp_path):
    overview = overview_of(url, "single")
    overview["summary"]["counts"]["complete"] = 5000
    overview["trials"] |= {"baseline": None, "trials": []}
    overview |= {"hypervolume": [], "importance": {"flops": {"depth": float("nan")}}}
    (report := tmp_path / "report.html").write_text(report_html(overview), encoding="utf-8")
    with visit(browser, report.as_uri()) as page:
        expect(page.locator(".notices")).to_contain_text("holds 0 of 5,000 trials")
        expect(page.locator("#recommendation")).to_have_text("No trial is on the front.")
        assert page.errors == [] and page.requests == [report.as_uri()]


def test_a_gap_is_shown_as_the_command_line_shows_it(browser, url, folder):
    written("gaps", db=folder / "nas.db")
    local, remote = nas.load("gaps", db=folder / "nas.db"), nas.load("gaps", server=url)
    assert remote.savings(4) == local.savings(4)
    with visit(browser, address_of(url, "gaps")) as page:
        assert recommended(page) == local.pick().id
        expect(page.locator("#reason")).to_have_text(local.front().reason)
        expect(page.locator("#members")).to_contain_text("+1.50% (+0.9 to +2.1)")
        row = page.locator("#members tbody tr", has_text=ODD_NAME)
        expect(row).to_contain_text("needs 35% more tokens, a tie")
        expect(row).to_contain_text("prior +1.00%, proxies \N{MINUS SIGN}0.20%")
        expect(page.locator(".comparison")).not_to_contain_text("drop.prior")
        page.get_by_label("wait at most").fill("0.8 * baseline")
        expect(page.locator("#reason")).to_have_text(local.pick("wait<=0.8*baseline").why)
        assert not re.search("NaN|Infinity|undefined", page.locator("body").inner_text())
        assert page.errors == []


def test_the_token_is_asked_for_once(browser, tmp_path):
    with (
        service(tmp_path, "--jobs", 0, env={"NAS_TOKEN": TOKEN}) as process,
        visit(browser, process.url) as page,
    ):
        page.get_by_label("Token").fill("wrong")
        page.get_by_label("Token").press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("That token is wrong")
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button", name="Continue").click()
        expect(page.get_by_role("main")).to_contain_text("no searches yet")

        page.goto(address_of(process.url, "waiting"))
        expect(page.get_by_role("alert")).to_contain_text("waiting")
        with httpx.Client(base_url=process.url, headers={"Authorization": f"Bearer {TOKEN}"}) as api:
            api.post("api/v1/searches", json={"name": "waiting"}, timeout=90).raise_for_status()
        expect(page.locator("header")).to_contain_text("Waiting for a job runner")
        expect(page.locator(".notices")).to_contain_text("no trials yet")
        assert not any(TOKEN in address for address in page.requests)
        assert [error for error in page.errors if not re.search("status of 40[14]", error)] == []


def test_plotly_is_served_from_its_package(url):
    assert assets()["plotly.min.js"].parent.name == "package_data"
    assert (
        httpx.get(f"{url}static/plotly.min.js", timeout=90).content == assets()["plotly.min.js"].read_bytes()
    )
