"""A project folder that is copied or moved, or that cannot be written to."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from databases import execute
from searching import NAS, cli, run

import nas

PLUGIN = "import nas\n\n@nas.objective\ndef layers(candidate):\n    return candidate.shape.depth\n"
SPEC = 'name = "s"\nplugins = ["mine.py"]\nobjectives = ["layers", "flops"]\n[run]\ntrials = 2\n'
TEXT = Path(__file__).parents[1] / "stored/project/text.txt"


def make_project(folder, spec="spec.toml", db="nas.db", released=False, **options):
    (home := (folder / spec).parent).mkdir(parents=True)
    (home / "mine.py").write_text(PLUGIN)
    (folder / spec).write_text(SPEC)
    os.chdir(folder)
    nas.search(spec, db=db, progress=False, **options)
    if released:  # it stored no record of where its database was
        execute(str(db), "UPDATE nas_searches SET inputs = json_remove(inputs, '$.database')")
    return home.relative_to(folder) / "mine.py"


LAYOUTS = pytest.mark.parametrize(
    ("spec", "db"), [("spec.toml", "nas.db"), ("specs/a/spec.toml", "nas.db"), ("spec.toml", "runs/nas.db")]
)
VERSIONS = pytest.mark.parametrize("released", [False, True], ids=["current", "released"])


@LAYOUTS
@VERSIONS
def test_a_copy_uses_its_own_plug_in(inline, here, spec, db, released):
    plugin = make_project(here / "original", spec, db, released)
    copy = shutil.copytree(here / "original", here / "elsewhere/copy")
    os.chdir(here)  # the working folder has no say in it
    (copy / plugin).write_text(PLUGIN.replace("depth", "depth + 1"))
    result = cli("resume", "s", "--trials", 3, "--db", copy / db)
    assert result.exit_code == 2 and "its code has changed" in " ".join(result.stderr.split())

    (copy / plugin).write_text(PLUGIN)
    (here / "original" / plugin).write_text("raise SystemExit('the original was run')")
    assert len(nas.resume("s", trials=3, db=copy / db, progress=False).trials()) == 3
    assert len(nas.load("s", db=here / "original" / db).trials()) == 2


@LAYOUTS
@VERSIONS
def test_a_moved_project_goes_on(inline, here, spec, db, released):
    make_project(here / "old", spec, db, released)
    os.chdir((here / "old").rename(here / "new"))
    lines = []
    search = nas.resume("s", trials=3, db=db, progress=lambda event: lines.append(event.line))
    assert f"The files of 's' are those in {(here / 'new' / spec).parent}" in lines
    assert len(search.trials()) == 3

    os.chdir((here / "new").rename(here / "newer"))
    assert "params" in nas.load("s", db=db).evaluate("params", progress=False)[0].metrics
    assert len(nas.search(spec, db=db, progress=False).trials()) == 3


def test_a_project_whose_database_is_elsewhere_is_found_in_the_working_folder(inline, here, database):
    make_project(here / "old", db=database)
    copy = shutil.copytree(here / "old", here / "copy")
    os.chdir(copy)  # both are there, so it is the original's, and the user is told
    assert f"are those in {here / 'old'}" in cli("resume", "s", "--trials", 3).stderr
    shutil.rmtree(here / "old")
    assert len(nas.resume("s", trials=4, progress=False).trials()) == 4
    assert execute(database, "SELECT folder FROM nas_searches") == [(str(copy),)]


@VERSIONS
def test_a_search_that_has_not_moved_is_not_taken_for_a_neighbours(inline, here, released):
    (neighbour := here / "neighbour").mkdir()
    (neighbour / "mine.py").write_text("raise SystemExit('the neighbour was run')")
    make_project(here / "project", db=neighbour / "nas.db", released=released)
    nas.search({"objectives": ["flops"], "run": {"trials": 1}}, progress=False)  # project/nas.db is another
    os.chdir(neighbour)
    assert len(nas.resume("s", trials=3, progress=False).trials()) == 3


@pytest.mark.parametrize("data", ["text.txt", "*.txt"])
def test_a_corpus_given_by_a_flag_moves_with_the_project(inline, here, data):
    (old := here / "old").mkdir()
    shutil.copy(TEXT, old)
    os.chdir(old)
    spec = {"name": "s", "objectives": ["flops", "kv_cache"], "run": {"trials": 2}}
    nas.search(spec, data=data, progress=False)
    os.chdir(old.rename(here / "new"))
    assert nas.search(spec, data=data, progress=False).state == "finished"
    search = nas.resume("s", trials=3, progress=False)
    assert search.spec.data.path == str(here / "new" / data) and len(search.trials()) == 3


def test_deleting_a_copy_leaves_the_originals_checkpoints(inline, here):
    (original := here / "original").mkdir()
    os.chdir(original)
    keeper = nas.objective(name="keeper", expensive=True)(lambda candidate: len(candidate.workdir.name))
    spec = {"name": "s", "objectives": [keeper], "run": {"trials": 1, "checkpoints": "kept"}}
    nas.search(spec, progress=False)
    os.chdir(shutil.copytree(original, here / "copy"))
    nas.delete("s")
    assert list(original.glob("kept/*/*")) and not list(Path().glob("kept/*"))


def test_a_profiles_node_may_change(inline):
    spec = {"name": "s", "objectives": ["flops", "kv_cache@big"], "run": {"trials": 2}}
    profile = {"batch": 8, "device": "cpu"}
    nas.search(spec | {"profile": {"big": profile | {"node": "a100"}}}, progress=False)
    search = nas.search(spec | {"profile": {"big": profile | {"node": "h100"}}}, progress=False)
    assert search.spec.profile["big"].node == "h100"
    with pytest.raises(nas.Taken, match=r"profile\.big\.batch was 8"):
        nas.search(spec | {"profile": {"big": profile | {"batch": 9, "node": "h100"}}}, progress=False)


def run_without_privilege(*arguments):
    """Root may write anywhere, unless it gives that up."""
    if os.geteuid():
        return run(*arguments)
    return run("--bounding-set=-dac_override", "--inh-caps=-dac_override", NAS, *arguments, program="setpriv")


@pytest.mark.parametrize("in_use", [False, True])
def test_a_read_only_database_answers_queries(inline, here, in_use):
    make_project(project := here / "a #1?")
    with closing(sqlite3.connect("nas.db", isolation_level=None)) as owner:
        if in_use:  # this change is only in the write-ahead log
            owner.execute("UPDATE nas_searches SET name = 'renamed'")
        for path in [project, *project.glob("nas.db*")]:
            path.chmod(0o555)
        before = sorted(project.iterdir())
        name = "renamed" if in_use else "s"
        front = run_without_privilege("front", name, "--format", "json")
        assert front.returncode == 0 and json.loads(front.stdout)["trials"], front.stderr
        refused = run_without_privilege("delete", name)
        assert refused.returncode == 2 and "read-only" in refused.stderr
        assert sorted(project.iterdir()) == before
    project.chmod(0o755)


def test_a_moved_project_finds_its_hardware_file(inline, here):
    (old := here / "old").mkdir()
    (old / "card.toml").write_text('like = "h100"\nmemory = "96GB"\n')
    os.chdir(old)
    spec = {
        "objectives": ["latency", "params"],
        "budget": {"params": "1B"},
        "serving": {"hardware": "card.toml"},
    }
    nas.search(spec, name="s", trials=2, db="nas.db", progress=False)
    os.chdir(old.rename(here / "new"))
    assert len(nas.resume("s", trials=3, db="nas.db", progress=False).trials()) == 3
