"""`python -m jax_sparse_attn` checks this machine; `python -m jax_sparse_attn kernels` lists."""

import argparse
import sys

from . import __version__
from ._diagnostics.calls import CALLS
from ._diagnostics.listing import list_kernels
from ._diagnostics.report import report
from ._diagnostics.self_check import check_family
from ._kernels.variant import FAMILIES


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jax_sparse_attn",
        description="Without a command: show the device and its kernels, check them and time them.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds for each kernel family (default: 300)"
    )
    commands = parser.add_subparsers(dest="command")
    check = commands.add_parser("check", help="check one kernel family, in this process")
    check.add_argument("family", choices=[*(family.name for family in FAMILIES), "reference"])
    check.add_argument("calls", nargs="*", metavar="CALL", help=f"default: {' '.join(CALLS)}")
    listing = commands.add_parser("kernels", help="list kernels with registers, memory and spills")
    listing.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    listing.add_argument("--csv", action="store_true", help="print CSV instead of a table")
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        if not 0 < arguments.timeout < 1e6:
            parser.error(f"--timeout must be a positive number of seconds, got {arguments.timeout}")
        return 0 if report(arguments.timeout) else 1
    if arguments.command == "check":
        if unknown := [name for name in arguments.calls if name not in CALLS]:
            check.error(f"unknown call {unknown[0]!r}; choose from {', '.join(CALLS)}")
        return 0 if check_family(arguments.family, arguments.calls or list(CALLS)) else 1
    try:
        list_kernels(arguments.filter, arguments.csv, sys.stdout)
    except ValueError as error:
        listing.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
