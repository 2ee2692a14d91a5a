"""A real browser, and pages that record what went wrong in them."""

import shutil
from contextlib import contextmanager
from itertools import combinations

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 90_000


@contextmanager
def chromium():
    names = ["chromium", "chromium-browser", "google-chrome"]
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip(f"the browser tests need one of these on the PATH: {', '.join(names)}")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def visit(browser, url, width=1280):
    """The page at `url`, with its `errors` (which include breaches of its policy) and `requests`."""
    with browser.new_context(viewport={"width": width, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("request", lambda request: page.requests.append(request.url))
        page.goto(url)
        yield page


def chart(page, label):
    return page.get_by_role("group", name=label, exact=True)


def traces(page, label):
    """What a chart shows, by the name of the trace."""
    chart(page, label).locator(".point, .js-line").first.wait_for(state="attached")
    return {trace.get("name"): trace for trace in chart(page, label).evaluate("chart => chart.data")}


def boxes(elements):
    return elements.evaluate_all("all => all.map(element => element.getBoundingClientRect().toJSON())")


def overlapping(labels):
    """The pairs of these that cover each other by over 2 pixels both ways. There must be some to judge."""
    drawn = [box for box in boxes(labels) if box["width"]]
    assert len(drawn) > 1
    return [
        (one, other)
        for one, other in combinations(drawn, 2)
        if all(
            min(one[end], other[end]) - max(one[start], other[start]) > 2
            for start, end in (("left", "right"), ("top", "bottom"))
        )
    ]
