"""The README's shell commands and Python examples work when they are pasted in order."""

import pytest
from readme import run_readme, run_readme_on


def test_the_readme_runs_on_a_tiny_model(t5, tmp_path):
    assert run_readme_on(t5, tmp_path) == []


@pytest.mark.download
@pytest.mark.slow
def test_the_readme_runs_without_warnings_on_the_real_model(tmp_path):
    assert run_readme(tmp_path) == []
