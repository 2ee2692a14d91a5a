"""Third-party distributions, laid out as pip installs them."""

import os
import sys

from nas.plugins import registry


def install(monkeypatch, site, name, entry_points, modules=None, first=True):
    """Put a distribution on the path of this process and its children, before or after this package."""
    metadata = site / f"{name.replace('-', '_')}-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    for module, text in (modules or {}).items():
        (site / f"{module}.py").write_text(text)
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(sys, "path", [str(site), *sys.path] if first else [*sys.path, str(site)])
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
