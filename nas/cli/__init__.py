"""The `nas` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any

import typer

from nas.cli import export, plugins, queries, scaling, search, serve, shape
from nas.cli.output import reader_may_leave
from nas.errors import NasError

INTERRUPTED = 130

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("aspect-nas"))
        raise typer.Exit


@app.callback()
def _nas(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Search for the transformer shapes that are not beaten on loss, latency and KV-cache size."""


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Our own errors and Ctrl-C become a message and an exit status."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with reader_may_leave():
                command(**arguments)
        except NasError as error:
            print(f"error: {error}" if error.exit_status < 3 else error, file=sys.stderr)
            raise typer.Exit(error.exit_status) from None
        except KeyboardInterrupt as interruption:
            print("Interrupted.", *getattr(interruption, "__notes__", ()), file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None

    return run


_COMMANDS: dict[str, Callable[..., None]] = {
    "search": search.search,
    "resume": search.resume,
    "wait": search.wait,
    "cancel": search.cancel,
    "list": queries.list_searches,
    "show": queries.show,
    "trials": queries.trials,
    "front": queries.front,
    "pick": queries.pick,
    "compare": queries.compare,
    "savings": queries.savings,
    "check": queries.check,
    "report": export.report,
    "study": export.study,
    "delete": queries.delete,
    "evaluate": search.evaluate,
    "time": search.time_shapes,
    "export": export.export,
    "shape": shape.shape,
    "fit": scaling.fit,
    "predict": scaling.predict,
    "advise": scaling.advise,
    "objectives": plugins.objectives,
    "spaces": plugins.spaces,
    "serve": serve.serve,
    "worker": serve.worker,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_reporting(_command))


def main() -> None:
    app(prog_name="nas")
