"""The ``massmap`` command. Each subcommand imports the library only when it runs."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from massmap.cli.map import run_map_command
from massmap.cli.study import run_init_command, run_report_command, run_study_command
from massmap.utils.errors import InputError, MissingFilesError
from massmap.utils.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("map")(run_map_command)
app.command("study")(run_study_command)
app.command("report")(run_report_command)
app.command("init")(run_init_command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Weak-lensing mass maps, their statistics and cosmological inference."""
    if version:
        print(f"massmap {__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command. An InputError or OSError is reported in one line."""
    # The libraries make a million long-lived objects. Searching them for cycles, as they load and
    # again at exit, would take a quarter of the time of `massmap map`.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="massmap")
    except InputError as error:
        if isinstance(error, MissingFilesError):
            print(*error.paths, sep="\n")
        sys.exit(f"massmap: {' '.join(str(error).split())}")
    except OSError as error:
        location = f" ({error.filename})" if error.filename else ""
        sys.exit(
            f"massmap: {error.strerror or error}{location}; correct that and run the command again"
        )
