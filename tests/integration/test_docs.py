"""The manual's links lead somewhere, and its pages cover the product."""

import re
from pathlib import Path

import interface
import pytest

ROOT = interface.ROOT
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", CODE_BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_references_name_every_command_flag_and_key():
    def missing(names, pages):
        text = "".join(Path(page).read_text() for page in pages)
        return [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", text)]

    flags = [flag.split() for flag in interface.flags()]
    assert not missing({f"nas {flag[0]}" for flag in flags}, [ROOT / "docs/commands.md"])
    assert not missing({flag[1] for flag in flags if flag[1:]}, PAGES)
    assert not missing({key.rpartition(".")[2] for key in interface.spec_keys()}, [ROOT / "docs/spec.md"])
