"""The public names are listed, documented and kept."""

import ast
from importlib import import_module

import interface
import pytest

import nas

AGAIN = "run `python tests/interface.py`"


def test_every_promise_is_kept_and_every_name_is_promised(here):
    promised, offered = set(interface.PROMISED.read_text().splitlines()), interface.promises()
    assert not promised - offered, "programs rely on these"
    assert not offered - promised, AGAIN


def test_the_api_page_is_whole_and_up_to_date():
    assert sorted(" ".join(interface.TOPICS.values()).split()) == nas.__all__
    entries = [each for *_, found in interface.sections() for each in found]
    assert not [it.name for each in entries for it in (each, *each.members) if not it.doc]
    assert interface.PAGE.read_text() == interface.page(), AGAIN


@pytest.mark.parametrize("folder", ["objectives", "search_spaces", "examples"])
def test_plugins_and_examples_use_only_public_names(folder):
    used = set()
    for file in (interface.ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == "nas":
                used |= {(node.module, each.name) for each in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "nas":
                used.add(("nas", node.attr))
    public = {
        (module, name) for module in ("nas", *interface.MODULES) for name in import_module(module).__all__
    }
    assert used and not used - public


def test_a_public_module_needs_no_import_of_its_own():
    assert {f"nas.{name}" for name in dir(nas) if name not in nas.__all__} == set(interface.MODULES[:-1])
    assert nas.__getattr__("units").parse_count("2k") == 2000
    with pytest.raises(AttributeError, match="no attribute 'serch'"):
        nas.serch  # noqa: B018
