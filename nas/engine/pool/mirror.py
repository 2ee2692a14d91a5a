"""Keeping a measurement's folders in a bucket in step with those on the node that takes it."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nas.engine.checkpoints import Checkpoints

LOOK_SECONDS = 2.0

logger = logging.getLogger(__name__)

# By a file's path: its size, and when it last changed.
Listing = dict[str, tuple[int, int]]


@contextmanager
def mirrored(bucket: Checkpoints, folders: Sequence[str], local: Path) -> Iterator[None]:
    """Fetch the folders, and store what changes in them, both during the block and after it.

    A bucket that fails costs checkpoints, and never the measurement.
    """
    try:
        for name in (name for folder in folders for name in bucket.files(folder)):
            bucket.fetch(name, local / name)
    except OSError as error:
        logger.warning("could not fetch a checkpoint from %s, so the run starts anew: %s", bucket, error)
        for name in _listing(local):  # half of a checkpoint is worse than none
            (local / name).unlink()
    stored, over = _listing(local), threading.Event()

    def store(before: Listing | None) -> Listing:
        """A file that has changed since the look `before` is still being written, and is left for later."""
        now = _listing(local)
        earlier = now if before is None else before
        settled = (name for name in now if stored.get(name) != now[name] == earlier.get(name))
        try:
            for name in sorted(settled, key=lambda each: now[each][1]):  # a pointer after what it points to
                bucket.store(local / name, name)
                stored[name] = now[name]
            # An old checkpoint stays until the one that replaces it is there.
            for name in stored.keys() - now.keys() if now.items() <= stored.items() else ():
                bucket.remove(name)
                del stored[name]
        except OSError as error:
            logger.warning("could not store a checkpoint in %s: %s", bucket, error)
        return now

    def watch() -> None:
        seen = _listing(local)
        while not over.wait(LOOK_SECONDS):
            seen = store(seen)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        store(None)


def _listing(folder: Path) -> Listing:
    found = {}
    for path in folder.rglob("*"):
        with suppress(OSError):  # it has just been moved
            if path.is_file() and path.suffix != ".partial":
                facts = path.stat()
                found[path.relative_to(folder).as_posix()] = facts.st_size, facts.st_mtime_ns
    return found
