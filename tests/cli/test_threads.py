"""The commands shorten OpenMP's spinning, and nothing else does."""

import pytest
from processes import start

SCRIPT = """
import os, sys
import minicl.cli

class Watcher:
    def find_spec(self, name, *others):
        if name == "torch":
            print(before, os.environ.get("GOMP_SPINCOUNT"), flush=True)
            os._exit(0)

before = os.environ.get("GOMP_SPINCOUNT")
sys.meta_path.insert(0, Watcher())
minicl.cli.main(["--version"])
"""


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, "None 4000"),
        ({"OMP_WAIT_POLICY": "active"}, "None None"),
        ({"GOMP_SPINCOUNT": "7"}, "7 7"),
    ],
)
def test_spinning_is_shortened_before_torch_loads_unless_the_user_chose(own, expected):
    assert start("-c", SCRIPT, **own).communicate()[0].strip() == expected
