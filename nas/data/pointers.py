"""Recognising the small files and links that stand for data which was never fetched."""

import re
from dataclasses import dataclass
from pathlib import Path

from nas.text import unreadable

_HEAD = 1024
# What each is called, how to fetch its data, and its text or its link's target.
_KINDS = (
    (
        "Git LFS pointer",
        "run `git lfs pull`",
        r"version https://(git-lfs|hawser)\.github\.com/spec/v1\s(.*?\ssize (?P<size>\d+))?.*",
    ),
    (
        "git-annex pointer",
        "run `git annex get`",
        r"(\S*\.git\S*)?/annex/objects/(\w+/\w+/)?\w+(-s(?P<size>\d+))?-\S+",
    ),
    ("DVC pointer", "run `dvc pull`", r"outs:\s+- md5: (.*?\ssize: (?P<size>\d+))?.*"),
    ("broken link into a Hugging Face cache", "run `hf download` again", r"(\S*/)?blobs/[0-9a-f]+"),
)


@dataclass(frozen=True)
class Pointer:
    """`size` is that of the data, in bytes, if the pointer states it."""

    path: Path
    kind: str
    remedy: str
    size: int | None

    def __str__(self) -> str:
        return f"{self.path} is a {self.kind}, not the data itself; {self.remedy}"


def read_pointer(path: Path) -> Pointer | None:
    """What this file or broken link stands for; None if it is not a pointer."""
    try:
        if path.suffix == ".dvc" and path.with_suffix("").exists():  # it stays beside the fetched data
            return None
        if path.is_symlink() and not path.exists():
            text = str(path.readlink())
        elif path.is_file():
            with path.open("rb") as file:
                # Pointers are ASCII, whatever an editor has saved them as.
                text = file.read(_HEAD).decode("ascii", errors="ignore").replace("\x00", "")
        else:
            return None
    except OSError as error:
        raise unreadable(path, error) from None
    for kind, remedy, pattern in _KINDS:
        if match := re.fullmatch(pattern, text.strip(), re.DOTALL):
            size = match.groupdict().get("size")
            return Pointer(path, kind, remedy, min(int(size), 2**63) if size else None)
    return None
