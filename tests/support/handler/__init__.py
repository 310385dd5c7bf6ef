"""Build the C++ handler under AddressSanitizer, with a test double for the driver, and run it."""

import os
import shutil
import subprocess
from pathlib import Path

import nvidia

_HERE, _SOURCES = Path(__file__).parent, Path(__file__).parents[3] / "csrc"
_SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def build(directory, planted=None):
    """Return a function that runs lines for main.cc. `planted` is (file, text, its replacement)."""
    sources = shutil.copytree(_SOURCES, directory / "csrc")
    if planted:
        path, old, new = sources / planted[0], *planted[1:]
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    header = next(path for root in nvidia.__path__ for path in Path(root).glob("*/include/cuda.h"))
    compiler = "c++", "-std=c++20", "-g", *_SANITIZERS, f"-I{header.parent}", f"-I{sources}", "-o"
    program = _HERE / "main.cc", sources / "kernels.cc", sources / "program.cc", "-ldl"
    subprocess.run([*compiler, directory / "main", *program], check=True)
    double = "-shared", "-fPIC", _HERE / "driver_double.cc"
    subprocess.run([*compiler, directory / "libcuda.so.1", *double], check=True)

    def run(*lines, arguments=(), timeout=120, **settings):
        settings |= {"LD_LIBRARY_PATH": directory, "ASAN_OPTIONS": "detect_leaks=0"}
        child = subprocess.run(
            [directory / "main", *arguments],
            input="\n".join(" ".join(map(str, line)) for line in lines),
            env=os.environ | {name: str(value) for name, value in settings.items()},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert (child.returncode, child.stderr) == (0, "")
        return child.stdout.splitlines()

    return run
