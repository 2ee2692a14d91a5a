"""The `nas` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nas.cli import advise, export, hardware, plugins, queries, scaling, search, serve, shape
from nas.cli.output import guarded_streams
from nas.errors import BadInput, NasError, explain_bad_path, shortened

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


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """No flag has one dash, so `-x` is a search's name, unless a flag is misspelt or help is meant."""
        flags = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        typed = {word.partition("=")[0] for word in args if word.startswith("--") or word == "-h"}
        takes_a_name = bool(flags & {"name", "sources", "runs"})
        ctx.ignore_unknown_options = takes_a_name and typed <= flags
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            error.message = shortened(error.message)
            raise


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Our own errors and Ctrl-C become a message and an exit status."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            try:
                command(**arguments)
            except (OSError, BadInput) as error:
                explain_bad_path(error)
                raise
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
    "advise": advise.advise,
    "objectives": plugins.objectives,
    "spaces": plugins.spaces,
    "runtimes": plugins.runtimes,
    "hardware": hardware.hardware,
    "calibrate": hardware.calibrate,
    "doctor": hardware.doctor,
    "serve": serve.serve,
    "worker": serve.worker,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, cls=_Command)(_reporting(_command))


def main() -> None:
    gc.set_threshold(50_000)  # at the default, collecting takes a tenth of a short command's time
    with guarded_streams():
        app(prog_name="nas")
