"""Programs written for the release keep working, and what they stored still opens.

released.json is the output of support/released.py for commit 77bd8b2. Add to it, and change
nothing.
"""

import base64
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from support import released

RECORD = json.loads(Path(__file__).with_name("released.json").read_text())
FLAGS = {
    "-m jax_sparse_attn": "--version --timeout check kernels",
    "-m jax_sparse_attn check": "sm100 sm90 portable reference",
    "-m jax_sparse_attn kernels": "filter --csv",
    "-m jax_sparse_attn._kernels.build": "output --filter --jobs",
}


@pytest.mark.parametrize("name", RECORD["signatures"])
def test_signatures_only_gain_optional_parameters(name):
    old, new = RECORD["signatures"][name] or [], released.signatures()[name] or []
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert all(parameter in new for parameter in old)
    assert all("_empty" not in parameter[2] for parameter in new if parameter not in old)


@pytest.mark.parametrize("name", RECORD["pickles"])
def test_stored_objects_have_the_same_leaves_and_load(name):
    today, loaded = (
        released.stored_objects()[name],
        pickle.loads(base64.b64decode(RECORD["pickles"][name])),
    )
    for found in (loaded, pickle.loads(pickle.dumps(today))):
        assert type(found) is type(today)
        assert released.leaves(found) == released.leaves(today) == RECORD["leaves"][name]
        assert jax.tree.structure(found) == jax.tree.structure(today)
        assert repr(found) == repr(today)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    usage = subprocess.check_output([sys.executable, "-P", *command.split(), "--help"], text=True)
    assert not [flag for flag in FLAGS[command].split() if flag not in usage]
