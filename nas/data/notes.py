"""What the user should know about how their corpus was read."""

from pathlib import Path

_SHOWN = 3


class Notes:
    """Gathers a remark about many files into one sentence."""

    def __init__(self) -> None:
        self._files: dict[str, dict[Path, None]] = {}

    def add(self, remark: str, file: Path | None = None) -> None:
        files = self._files.setdefault(remark, {})
        if file is not None:
            files[file] = None

    def sentences(self) -> tuple[str, ...]:
        return tuple(_sentence(remark, list(files)) for remark, files in self._files.items())


def _sentence(remark: str, files: list[Path]) -> str:
    if not files:
        return f"{remark}."
    # A file's name need not be valid Unicode, and notes get printed and stored.
    names = ", ".join(file.name.encode(errors="replace").decode() for file in files[:_SHOWN])
    more = f" and {len(files) - _SHOWN:,} more" if len(files) > _SHOWN else ""
    return f"{remark}: {names}{more}."
