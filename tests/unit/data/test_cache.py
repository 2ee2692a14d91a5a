import os
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from corpora import prose, save

from nas.data import prepare
from nas.data.cache import cache_dir
from nas.errors import BadInput, NasError


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_CACHE", str(tmp_path / "cache"))
    return save(tmp_path / "a.txt", prose(50_000))


def entries():
    return [path for path in (cache_dir() / "corpora").iterdir() if path.is_dir()]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_the_built_in_corpus_is_library_code_and_loads_nothing_heavy(text):
    heavy = {"torch", "ray", "optuna", "sqlalchemy", "pydantic", "tokenizers", "pyarrow", "huggingface_hub"}
    run = python(f"import sys, nas.data; nas.data.prepare(None); print({heavy} & set(sys.modules))")
    assert run.stdout == "set()\n", run.stderr
    corpus = prepare(None)
    source = corpus.train.tobytes()
    assert 5e6 < len(source) < 20e6
    assert b"class ArgumentParser(" in source or b"class OrderedDict(" in source
    assert b"decoding_table = (" not in source
    assert corpus.notes == ()


def test_a_corpus_is_a_small_handle_on_read_only_maps(text):
    sent = pickle.dumps(prepare(text))
    corpus = pickle.loads(sent)
    assert len(sent) < 1000
    for side, count in ((corpus.train, corpus.train_tokens), (corpus.validation, corpus.validation_tokens)):
        assert isinstance(side, np.memmap)
        assert (side.shape, side.flags.writeable) == ((count,), False)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_work_is_reported_and_done_once(text, tokenizer):
    calls = []
    corpus = prepare(text, tokenizer, progress=lambda *call: calls.append(call))
    size = text.stat().st_size
    assert calls == sorted(calls)
    assert calls[0][0] < size
    assert calls[-1] == (size, size)
    assert prepare(text, tokenizer, progress=lambda *_: pytest.fail("tokenised again")) == corpus


def test_changes_are_noticed_and_leave_the_old_tokens_alone(text):
    file = save(text.parent / "corpus" / "a.txt", text.read_bytes())
    first, status = prepare(file.parent), file.stat()
    file.write_bytes(file.read_bytes().replace(b"ka", b"KA"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = prepare(file.parent)
    save(file.parent / "b.txt", "one more")
    assert len({first.fingerprint, second.fingerprint, prepare(file.parent).fingerprint}) == 3
    assert b"KA" not in first.train.tobytes()


def test_a_cache_inside_the_corpus_is_not_part_of_it(text):
    assert prepare(text.parent) == prepare(text.parent)


def test_runs_at_once_share_one_build(text):
    builders = set()
    with ThreadPoolExecutor(4) as pool:
        corpora = set(pool.map(lambda n: prepare(text, progress=lambda *_: builders.add(n)), range(4)))
    assert len(corpora) == len(builders) == len(entries()) == 1


def test_a_killed_run_is_cleared_by_the_next(text):
    kill = "lambda *_: os.kill(os.getpid(), 9)"
    run = python(
        f"import os, pathlib, nas.data; nas.data.prepare(pathlib.Path({str(text)!r}), progress={kill})"
    )
    assert run.returncode == -signal.SIGKILL
    assert len(entries()) == 1
    corpus = prepare(text)
    assert entries() == [corpus.folder]
    assert corpus.fingerprint == prepare(save(text.parent / "b.txt", text.read_bytes())).fingerprint


def test_interruptions_and_bad_input_leave_no_entry(text):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(text, progress=interrupt)
    with pytest.raises(BadInput):
        prepare(save(text, "too little"))
    assert entries() == []


@pytest.mark.parametrize("name", ["train.bin", "corpus.json"])
def test_a_damaged_entry_is_rebuilt(text, name):
    corpus = prepare(text)
    whole = (corpus.folder / name).read_bytes()
    save(corpus.folder / name, whole[:20])
    assert prepare(text) == corpus
    assert (corpus.folder / name).read_bytes() == whole


def test_a_lost_or_unwritable_cache_says_what_to_do(text):
    corpus = prepare(text)
    shutil.rmtree(cache_dir())
    with pytest.raises(NasError, match="run again to rebuild"):
        corpus.train.sum()
    save(cache_dir(), "a file in the way")
    with pytest.raises(NasError, match="set NAS_CACHE to another folder"):
        prepare(text)


def test_memory_does_not_follow_the_size_of_a_file_without_line_breaks(text, monkeypatch):
    monkeypatch.setattr("nas.data.split._MAX_HELD_OUT", 2**16)
    size = 40_000_000
    save(text, np.random.default_rng(0).integers(97, 123, size, np.uint8).tobytes())
    tracemalloc.start()
    try:
        corpus = prepare(text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert corpus.train_tokens > 0.99 * size
    assert peak < size / 3
