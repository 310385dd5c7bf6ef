"""List the kernel catalog with what each built kernel uses."""

import csv
from typing import TextIO

from .._cuda.runtime.installed import KERNELS
from .._kernels.catalog import matching

_COLUMNS = ("threads", "registers", "shared_bytes", "spill_bytes")


def list_kernels(pattern: str, as_csv: bool, out: TextIO) -> None:
    """Registers are per thread at launch. A kernel that is not installed has empty figures."""
    rows: list[tuple[str, ...]] = [("kernel", *_COLUMNS)]
    for variant in matching(pattern):
        manifest = KERNELS[variant].manifest if variant in KERNELS else {}
        rows.append((variant.name, *(str(manifest.get(column, "")) for column in _COLUMNS)))
    if as_csv:
        csv.writer(out, lineterminator="\n").writerows(rows)
        return
    width = max(len(row[0]) for row in rows)
    for name, *figures in rows:
        cells = (
            f"{figure or '-':>{len(c) + 2}}" for figure, c in zip(figures, _COLUMNS, strict=True)
        )
        print(name.ljust(width), *cells, sep="", file=out)
