"""The log of the service and its job runners, on standard error."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from nas.errors import unknown

_STYLES = ("json", "text")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonLines(logging.Formatter):
    """One object a line. What a call gives as `extra` becomes further keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def start_logging() -> None:
    """As NAS_LOG says; by default text on a terminal, and JSON elsewhere."""
    style = os.environ.get("NAS_LOG") or ("text" if sys.stderr.isatty() else "json")
    if style not in _STYLES:
        raise unknown("NAS_LOG", style, _STYLES)
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonLines() if style == "json" else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("nas").setLevel(logging.INFO)
