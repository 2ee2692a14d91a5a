from shapes import uniform

import nas
from nas.engine.measure.checkpoints import Checkpoints
from nas.engine.search.cleanup import FRONTS_KEPT, CheckpointCleaner
from nas.store import SearchWriter, Store


def test_checkpoints_far_behind_the_front_go_while_it_runs_but_none_in_use(inline, here, monkeypatch):
    monkeypatch.setattr("nas.engine.search.cleanup.SECONDS_BETWEEN", 0)

    @nas.objective(expensive=True)
    def keeper(candidate):
        kept = len(list(candidate.workdir.parent.parent.iterdir())) - 1
        return nas.Measurement(candidate.shape.depth, metrics={"kept": kept})

    shapes = [uniform(depth).to_dict() for depth in range(1, 13)]
    search = nas.search({"objectives": [keeper], "space": {"kind": "list", "shapes": shapes}}, progress=False)
    assert max(each.metrics["keeper.kept"].value for each in search.trials()) == FRONTS_KEPT
    (best,) = here.glob("nas.db.files/*/*")
    assert best.name == uniform(1).id

    writer, last = SearchWriter(Store(), search.name), max(search.trials(), key=lambda each: each.shape.depth)
    (folder := best.parent / last.shape.id).mkdir()
    cleaner = CheckpointCleaner(writer, Checkpoints(str(folder.parent)))
    cleaner.clean_if_due({last.id})
    assert folder.exists()
    cleaner.clean_if_due(set())
    writer.close(None, None)
    assert not folder.exists()
