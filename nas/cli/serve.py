"""Commands that run until they are stopped."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from nas.cli.options import Db, count_option
from nas.errors import BadInput
from nas.logs import start_logging


def serve(
    host: Annotated[str, typer.Option(help="Any address but loopback needs NAS_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    jobs: Annotated[
        int, typer.Option(min=0, help="Searches to run at once; 0 leaves them to `nas worker`.")
    ] = 1,
    data_dir: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A folder that specs may read. Paths start in the first."),
    ] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A plug-in file that specs may use.")
    ] = None,
    commands: Annotated[
        Path | None, typer.Option(metavar="FILE", help="[objective.NAME] tables that specs may use by name.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name that the service goes by.")
    ] = None,
    max_trials: Annotated[int, count_option("The most trials in a search.")] = 1_000,
    max_params: Annotated[int, count_option("The largest model.", show_default="10B")] = 10**10,
    db: Db = None,
) -> None:
    """Run the REST API, the dashboard and a job runner."""
    from nas.service import app
    from nas.service.policy import Policy
    from nas.store import Store

    for flag, limit in (("--max-trials", max_trials), ("--max-params", max_params)):
        if limit < 1:
            raise BadInput(f"{flag} must be at least 1, not {limit}")
    policy = Policy.of(data_dir or (), plugin or (), commands, max_trials, max_params)
    start_logging()
    app.serve(Store(db, pooled=True), policy, host, port, jobs, allow_host or ())


def worker(
    jobs: Annotated[int, typer.Option(min=1, help="Searches to run at once.")] = 1, db: Db = None
) -> None:
    """Run the jobs that wait in a database's queue."""
    from nas.engine.search.runner import Runner
    from nas.store import Store

    store = Store(db, pooled=True)
    store.database.exists()
    start_logging()
    logging.getLogger(__name__).info("Running the jobs of %s", store.database)
    Runner(store, jobs).run_until_signalled()
