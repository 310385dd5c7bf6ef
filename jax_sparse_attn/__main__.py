"""`python -m jax_sparse_attn` checks this machine; `python -m jax_sparse_attn kernels` lists."""

import argparse
import sys

from . import __version__
from ._listing import list_kernels
from ._self_check import self_check


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jax_sparse_attn",
        description="Without a command: show the device and its kernels, check them and time them.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command")
    listing = commands.add_parser("kernels", help="list kernels with registers, memory and spills")
    listing.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    listing.add_argument("--csv", action="store_true", help="print CSV instead of a table")
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        return 0 if self_check() else 1
    try:
        list_kernels(arguments.filter, arguments.csv, sys.stdout)
    except ValueError as error:
        listing.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
