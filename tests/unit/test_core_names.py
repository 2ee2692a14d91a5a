"""The core knows the roles of objectives, and never the names of built-in plug-ins."""

import ast
from pathlib import Path

import pytest

import nas
from nas.metric_names import MetricName

NAMES = {"loss", "latency", "kv_cache", "aspect"}
ROOT = Path(nas.__file__).parent


def named_in(source):
    texts = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    return {text for text in texts if isinstance(text, str) and text.split("@")[0].split(".")[0] in NAMES}


def test_a_name_is_found_with_its_field_or_profile():
    name = MetricName("loss", "perplexity", "target")
    assert named_in(f"if name == '{name}': use('latency', 'the loss')") == {str(name), "latency"}


@pytest.mark.parametrize("package", ["engine", "sampler", "store", "results", "pareto", "plugins", "service"])
def test_no_built_in_is_known_by_name(package):
    # Migrations read what was stored before there were roles.
    files = [path for path in (ROOT / package).rglob("*.py") if "migrations" not in path.parts]
    assert files
    assert {path.name: names for path in files if (names := named_in(path.read_text()))} == {}
