"""The `weightsmith` program: its commands, and how failures become exit statuses."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from weightsmith.cli.flags import list_flags, name_flags
from weightsmith.cli.legacy import translate_old_flags
from weightsmith.cli.overview import COMMANDS, Overview
from weightsmith.cli.slips import check_repeated_flags, correct_refused
from weightsmith.cli.terminal import say
from weightsmith.errors import WeightsmithError
from weightsmith.version import __version__

REFUSED, INTERRUPTED, BROKEN_PIPE = 2, 130, 141  # the last two as a shell reports SIGINT and SIGPIPE


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"weightsmith {__version__}")
        raise typer.Exit


def _accept_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Take the options that come before a command."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=Overview,
        callback=_accept_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in COMMANDS.split():
        command = importlib.import_module(f"weightsmith.cli.commands.{name.replace('-', '_')}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run the program and return its exit status."""
    try:
        return _run_and_report(arguments)
    except BrokenPipeError:  # as in `| head`: the reader has what it wanted
        return BROKEN_PIPE


def _run_and_report(arguments: Sequence[str]) -> int:
    program = typer.main.get_command(build_app())
    arguments = translate_old_flags(arguments)
    try:
        try:
            check_repeated_flags(arguments)
            program.main(arguments, "weightsmith", windows_expand_args=False)
        except SystemExit as done:
            if isinstance(done.__context__, BrokenPipeError):  # typer turns it into status 1
                return BROKEN_PIPE
            print(end="", flush=True)  # a short output meets a closed pipe only now
            return int(done.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        raise
    except (WeightsmithError, OSError, MemoryError) as error:
        message = correct_refused(arguments, program) or name_flags(str(error), list_flags(program))
        say(f"error: {message or 'out of memory'}")
    except Exception:  # status 1 would read as "diff found a difference"
        sys.excepthook(*sys.exc_info())
        say("error: this is a bug in weightsmith. Please report it with the traceback above.")
    return REFUSED


def main() -> None:
    gc.set_threshold(200_000)  # imports and plans make many objects and next to no garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would only spin while the program starts
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    status = run(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, complain, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # spares the interpreter a last collection
    sys.exit(status)
