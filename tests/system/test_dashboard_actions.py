"""Beginning, cancelling and extending a search in a real browser."""

import re
import signal
import tomllib

import pytest
from browsing import chart, chromium, overlapping, traces, visit
from playwright.sync_api import expect
from serving import client_of, gated, service, until

import nas

QUESTION = {"tokens": "15T", "hardware": "h100", "batch": 32, "context": 8192}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """It runs no job."""
    with service(tmp_path_factory.mktemp("start"), "--jobs", 0, "--max-params", "10B") as process:
        yield process


def ask(page, model):
    page.get_by_label("Model to improve on").select_option(model)
    page.get_by_label("Hardware").first.select_option("h100")
    page.get_by_label("Runtime").select_option("vllm")
    for label, text in {"Training tokens": "15T", "Batch": "32", "Context": "8192"}.items():
        page.get_by_label(label).fill(text)
    expect(page.locator("#prediction")).not_to_have_attribute("aria-busy", "true")


def test_a_question_leads_to_its_front_its_spec_and_its_search(browser, served):
    advice = nas.advise(baseline="llama-3.1-8b", runtime="vllm", **QUESTION)
    with visit(browser, served.url) as page:
        page.get_by_role("link", name="New search").click()
        expect(page.get_by_role("status")).to_contain_text("Recommended")
        ask(page, "llama-3.1-8b")
        expect(page.locator("#recommendation")).to_contain_text(advice.reason)
        shown = traces(page, "Predicted front")
        assert shown["Front"]["y"] == pytest.approx([row.gap.value for row in advice.front])
        assert any("qwen3-8b" in text for text in shown["Known models"]["hovertext"])
        assert not overlapping(chart(page, "Predicted front").locator(".textpoint text"))
        with visit(browser, page.url, width=390) as other:
            expect(other.locator("#recommendation")).to_contain_text(advice.reason)
            assert other.evaluate("document.documentElement.scrollWidth") == 390

        page.get_by_label("Name").fill("from the page")
        page.get_by_label("Compute").fill("2h")
        with page.expect_download() as saved:
            page.get_by_role("button", name="Download its spec").click()
        spec = nas.Spec(**tomllib.loads(saved.value.path().read_text()))
        assert (spec.baseline, spec.budget.tokens, spec.run.compute) == ("llama-3.1-8b", 15e12, 7200)
        page.get_by_role("button", name="Start the search").click()
        expect(page.locator("header")).to_contain_text("Waiting for a job runner")
        assert nas.load("from the page", server=served.url).spec == spec and page.errors == []


@pytest.mark.parametrize(
    ("model", "field", "text", "words"),
    [
        ("llama-3.1-8b", "Text", "/etc/hostname", "data folder"),
        ("llama-3.1-70b", "Devices", "8", "at most 10B"),
    ],
)
def test_the_page_meets_the_guards_of_the_api(browser, served, model, field, text, words):
    with visit(browser, f"{served.url}/?new") as page:
        page.get_by_label("Devices").fill("8")
        ask(page, model)
        page.get_by_role("textbox", name=field, exact=True).fill(text)
        page.get_by_label("Name").fill("refused")
        page.get_by_role("button", name="Start the search").click()
        expect(page.get_by_role("form", name="Search")).to_contain_text(words)
    assert "refused" not in [search.name for search in nas.searches(server=served.url)]


def test_a_question_with_no_answer_says_why(browser, served):
    with visit(browser, f"{served.url}/?new") as page:
        page.get_by_label("Limits").fill("latency <= 0.001 * baseline")
        expect(page.locator("#prediction")).to_contain_text("nearest")
        page.get_by_label("Training tokens").fill("<b>many")
        expect(page.locator("#prediction")).to_contain_text("<b>many")
        expect(page.get_by_role("button", name="Start the search")).to_be_hidden()


def test_a_search_is_cancelled_resumed_and_extended(browser, tmp_path):
    with service(
        tmp_path, "--data-dir", tmp_path, "--plugin", gated(tmp_path, "held", 3)["plugins"][0]
    ) as own:
        client_of(own.url).post("searches", json=gated(tmp_path, "held", 3)).raise_for_status()
        with visit(browser, f"{own.url}/?search=held") as page:
            until(lambda: len(list(tmp_path.glob("trials/*"))) >= 3)
            page.get_by_role("button", name="Cancel the search").click()
            expect(page.locator("header .tag")).to_have_text("cancelled")
            (tmp_path / "gate").write_text("99")
            page.get_by_role("button", name="Resume").click()
            expect(page.locator("header .tag")).to_have_text("finished")
            page.get_by_label("Trials in all").fill("5000")
            page.get_by_role("button", name="Extend").click()
            expect(page.locator(".actions")).to_contain_text("at most 1,000")
            page.get_by_label("Trials in all").fill("9")
            page.get_by_role("button", name="Extend").click()
            expect(page.locator("header")).to_contain_text(re.compile("finished.*9 complete"))


def test_a_hung_service_is_noticed(browser, served):
    with visit(browser, served.url) as page:
        expect(page.locator("h1")).to_have_text("Searches")
        served.send_signal(signal.SIGSTOP)
        try:
            expect(page.get_by_role("alert")).to_contain_text("has not answered for 10 s")
        finally:
            served.send_signal(signal.SIGCONT)
        expect(page.locator("#problem")).to_have_text("")
