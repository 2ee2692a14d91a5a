"""The benchmarks use internals, and nothing else runs them, so a rename would break them unnoticed."""

import ast
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted((ROOT / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_benchmark_finds_all_that_it_imports(script, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(script.parent), *sys.path])
    runpy.run_path(str(script))
    # Some of the product's modules are imported only inside functions.
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nas"):
            exec(ast.unparse(node), {})


def test_every_benchmark_in_the_docs_exists():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    named = {name for page in pages for name in re.findall(r"benchmarks/(\w+\.py)", page.read_text())}
    assert named and named <= {script.name for script in SCRIPTS}


def test_the_plot_of_the_findings_imports():
    pytest.importorskip("matplotlib")
    runpy.run_path(str(ROOT / "examples/findings/plot.py"))
