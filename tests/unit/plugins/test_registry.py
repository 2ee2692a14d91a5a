import pytest
from packages import install

import nas
from nas.plugins.registry import Registry

EXTRAS = """
import nas

@nas.objective
def my_objective(candidate):
    return 0

class MySpace:
    def knobs(self, budget): ...
    def build(self, values, budget): ...

class MyRuntime(nas.Runtime): ...
"""
KINDS = [
    ("objective", "loss", "my_objective"),
    ("space", "aspect", "MySpace"),
    ("runtime", "eager", "MyRuntime"),
]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("kind", "built_in", "attribute"), KINDS)
def test_a_package_named_like_ours_cannot_replace_a_built_in(
    here, monkeypatch, first, kind, built_in, attribute
):
    ours = Registry().find(kind, built_in).plugin
    points = f"[nas.{kind}s]\n{built_in} = nas_extras:{attribute}\nextra = nas_extras:{attribute}\n"
    install(monkeypatch, here / "site", "nas-extras", points, {"nas_extras": EXTRAS}, first)
    kept, added = Registry().find(kind, built_in), Registry().find(kind, "extra")
    assert kept.plugin is ours and kept.built_in
    assert added.origin == "nas-extras" and not added.built_in


def test_a_file_defines_each_kind_under_its_own_name(here):
    (here / "mine.py").write_text(EXTRAS + "from nas.runtimes.pytorch import PyTorch\n")
    registry = Registry([here / "mine.py"])
    for kind, _, attribute in KINDS:
        assert registry.find(kind, f"my_{kind}").address.attribute == attribute
    assert set(registry.names("runtime")) - set(Registry().names("runtime")) == {"my_runtime"}


def test_an_entry_point_of_the_wrong_kind_is_refused(here, monkeypatch):
    points = "[nas.runtimes]\nodd = nas_extras:MySpace\n"
    install(monkeypatch, here / "site", "nas-extras", points, {"nas_extras": EXTRAS})
    with pytest.raises(nas.BadInput, match=r"MySpace of nas-extras must be a subclass of nas\.Runtime"):
        Registry().find("runtime", "odd")
