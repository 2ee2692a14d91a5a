import json

import pytest
from corpora import lfs_pointer, packed, prose, save

from nas.data import prepare
from nas.data.files import find_files
from nas.errors import BadInput

TEXT, CARD = prose(20_000), prose(30_000, seed=1)
RECORD = json.dumps({"text": TEXT})
ANNEX_KEY = "SHA256E-s9000000--0f3a.txt"


def folder(root, files):
    for name, content in files.items():
        save(root / "set" / name, content)
    return root / "set"


def fingerprint(root, *documents):
    return prepare(save(root / "whole.txt", "\n".join(documents))).fingerprint


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data/0.jsonl.zst", packed(RECORD, "zstd")),
        ("0.json", RECORD),
        ("0.txt.gz", packed(TEXT, "gzip")),
        ("part-000.txt", TEXT),
    ],
    ids=["zstd", "json", "gzip", "text"],
)
def test_metadata_beside_shards_is_not_the_corpus(tmp_path, name, content):
    metadata = ["README.md", "README.zh.md", "LICENSE", "dataset_info.json", "SHA256SUMS", "load.py"]
    corpus = prepare(folder(tmp_path, {name: content} | dict.fromkeys(metadata, CARD[:5000])))
    assert corpus.fingerprint == fingerprint(tmp_path, TEXT)
    assert corpus.notes == (
        "Skipped, as the data set's metadata: LICENSE, README.md, README.zh.md and 3 more.",
    )


@pytest.mark.parametrize("name", ["guide.md", "main.py", "story.txt"])
def test_a_readme_among_documents_or_source_is_text(tmp_path, name):
    files = {"README.md": CARD, name: TEXT, "z.jsonl": '{"text": "fixture"}', "z.pyc": bytes(100_000)}
    assert prepare(folder(tmp_path, files)).fingerprint == fingerprint(tmp_path, CARD, TEXT, "fixture")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((f"a.{ending}", lfs_pointer(10**8), "git lfs pull") for ending in ("txt", "parquet", "bin", "gz")),
        ("crlf.txt", lfs_pointer(10**8).replace("\n", "\r\n").encode("utf-16"), "git lfs pull"),
        ("joined.txt", "".join(map(lfs_pointer, range(10**8, 10**8 + 200))), "git lfs pull"),
        ("annex.txt", f"/annex/objects/{ANNEX_KEY}\n", "git annex get"),
        ("a.txt.dvc", "outs:\n- md5: 0f3a\n  size: 9000000\n  path: a.txt\n", "dvc pull"),
    ],
    ids=lambda value: value if len(value) < 14 else "",
)
def test_pointers_are_refused(tmp_path, name, content, message):
    root = folder(tmp_path, {name: content, "README.md": CARD, "pulled.txt": TEXT})
    for path in (root, root / name):
        with pytest.raises(BadInput, match=message):
            prepare(path)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("../../blobs/0f3a", "broken link into a Hugging Face cache"),
        (f"../.git/annex/objects/Xk/3f/{ANNEX_KEY}/{ANNEX_KEY}", "git annex get"),
        ("../unmounted/a.txt", "0 bytes of text.*broken links or special files: a.txt"),
    ],
)
def test_a_readme_does_not_stand_in_for_broken_links(tmp_path, target, message):
    root = folder(tmp_path, {"README.md": CARD})
    (root / "a.txt").symlink_to(target)
    with pytest.raises(BadInput, match=message):
        prepare(root)


def test_a_pointer_counts_as_the_bytes_that_it_states(tmp_path):
    size = len(TEXT.encode())
    corpus = prepare(folder(tmp_path, {"a.md": TEXT, "b.md": lfs_pointer(size)}))
    assert corpus.fingerprint == fingerprint(tmp_path, TEXT)
    assert corpus.notes == ("Skipped, as each is a Git LFS pointer (run `git lfs pull`): b.md.",)
    with pytest.raises(BadInput, match="Most of"):
        prepare(folder(tmp_path, {"b.md": lfs_pointer(size + 1)}))


def test_a_folder_that_is_mostly_skipped_is_refused_with_a_pattern_that_works(tmp_path):
    root = folder(tmp_path, {"docs/a.md": TEXT, "film.mp4": bytes(100_000)})
    with pytest.raises(BadInput, match=r"Most of .* Skipped, as not text: film\.mp4") as error:
        prepare(root)
    assert prepare(str(error.value).split("'")[1]).fingerprint == fingerprint(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("name", "message"), [("a.arrow", "convert other formats"), ("a.bin", "set tokenizer")]
)
def test_a_readme_does_not_stand_in_for_a_smaller_shard(tmp_path, name, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        prepare(folder(tmp_path, {"README.md": CARD, name: bytes(1000)}))


def test_a_readme_does_not_stand_in_for_an_empty_download(tmp_path):
    with pytest.raises(BadInput, match=r"0 bytes of text.*metadata: README\.md"):
        prepare(folder(tmp_path, {"README.md": CARD, "novels.txt": ""}))


def test_a_hub_cache_is_read_once(tmp_path):
    root = folder(tmp_path, {"blobs/0f3a": RECORD, "refs/main": "9c1d", "snapshots/9c1d/README.md": CARD})
    (root / "snapshots/9c1d/a.jsonl").symlink_to("../../blobs/0f3a")
    assert prepare(root).fingerprint == fingerprint(tmp_path, TEXT)


@pytest.fixture
def tree(tmp_path):
    names = ["a.md", "b.py", "[c].md", ".hidden.md", "en/1.md", "en/deep/2.md", "fr/3.txt", ".git/4.md"]
    root = folder(tmp_path / "odd [name]", dict.fromkeys(names, "text"))
    (root / "en" / "circle").symlink_to(root)
    return root


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.md", "[c].md a.md"),
        ("**/*.md", "[c].md a.md en/1.md en/deep/2.md"),
        ("**/**/[2-9].*", "en/deep/2.md fr/3.txt"),
        ("?.{md,py}", "a.md b.py"),
        ("f*", "fr/3.txt"),
        (".h*", ".hidden.md"),
        ("[c].md", "[c].md"),
    ],
)
def test_patterns(tree, pattern, names):
    assert find_files(tree / pattern) == [tree / name for name in names.split()]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a" * 300, "name too long"),
        ("*.rst", "matches no file"),
        ("**/../*", "before its first wildcard"),
        ("{a,b}" * 40, "at most 100"),
    ],
)
def test_bad_patterns(tree, pattern, message):
    with pytest.raises(BadInput, match=message):
        prepare(tree / pattern)
