from shapes import uniform

import nas
from nas.engine.checkpoints import Checkpoints
from nas.engine.pruning import FRONTS_KEPT, Pruner
from nas.store import Journal, Store


def test_checkpoints_far_behind_the_front_go_while_it_runs_but_none_in_use(inline, here, monkeypatch):
    monkeypatch.setattr("nas.engine.pruning.SECONDS_BETWEEN", 0)

    @nas.objective(expensive=True)
    def keeper(candidate):
        kept = len(list(candidate.workdir.parent.parent.iterdir())) - 1
        return nas.Measurement(candidate.shape.depth, metrics={"kept": kept})

    shapes = [uniform(depth).to_dict() for depth in range(1, 13)]
    search = nas.search({"objectives": [keeper], "space": {"kind": "list", "shapes": shapes}}, progress=False)
    assert max(each.metrics["keeper.kept"].value for each in search.trials()) == FRONTS_KEPT
    (best,) = here.glob("nas.db.files/*/*")
    assert best.name == uniform(1).id

    journal, last = Journal(Store(), search.name), max(search.trials(), key=lambda each: each.shape.depth)
    (folder := best.parent / last.shape.id).mkdir()
    pruner = Pruner(journal, Checkpoints(str(folder.parent)))
    pruner.now_and_then({last.id})
    assert folder.exists()
    pruner.now_and_then(set())
    journal.close(None, None)
    assert not folder.exists()
