"""Run a script on the simulated device: `python tests/on_simulated.py train.py FLAGS`."""

import runpy
import sys

import pytest
import simulated

if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch, simulated.Factories():
        simulated.install(patch)
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
