"""The `pullback` command. Each subcommand has a module."""

import argparse
import io
import os
import sys
from functools import partial

import pullback as pb
from pullback._command import export, generate, info

EXPECTED = ImportError, IndexError, MemoryError, OSError, RuntimeError, TypeError, ValueError


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break with the next flag that starts like it.
    exact = partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="pullback", description=pb.__doc__)
    parser.add_argument("--version", action="version", version=f"pullback {pb.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=exact)  # type: ignore[call-overload]
    for command in (info, generate, export):
        command.add_parser(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack some characters
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except EXPECTED as error:
        print(f"pullback: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
