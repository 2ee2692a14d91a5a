"""The log of the service and its job runners, on standard error."""

import logging


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("nas").setLevel(logging.INFO)
