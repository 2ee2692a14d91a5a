"""Starting a driver's process."""

import psutil
import pytest

from nas.engine.search.driver import run_driver


class InterruptedWhileSent:
    def __reduce__(self):
        raise KeyboardInterrupt


def test_ctrl_c_while_the_request_is_sent_leaves_no_driver(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        run_driver(str(tmp_path / "nas.db"), "search", InterruptedWhileSent(), print)
    assert set(psutil.Process().children()) <= before
