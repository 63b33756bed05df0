"""The examples in the README and in docs/ run."""

import sys

import pytest
from tiny import python_blocks, run_cli


@pytest.mark.filterwarnings("ignore::minicl.MiniclWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_examples_run(page, t5, tmp_path, monkeypatch):
    """On a tiny model. tests/test_real.py runs them as they stand."""
    monkeypatch.chdir(tmp_path)
    blocks, names = python_blocks(page), {}
    for block in blocks:
        exec(block.replace("google/flan-t5-small", str(t5)), names)
    assert blocks and names["learner"].tasks


def test_the_manual_takes_a_researcher_from_an_empty_file_to_a_matrix(
    t5, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    method, comparison = python_blocks("docs/own-method.md")
    (tmp_path / "mine.py").write_text(method)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    exec(comparison.replace("google/flan-t5-small", str(t5)), names := {})
    assert len(names["results"]["matrix"]) == 3 and "Anchor &" in capsys.readouterr().out
    flags = ["--method", "mine.py:Anchor", "--model", t5]
    sizes = ["--strength", 0.5, "--out", "short", "--epochs", 1, "--max-train", 16, "--max-test", 4]
    assert "already learned" in run_cli(capsys, "train", *flags, *sizes)[1]
    assert "AP" in run_cli(capsys, "eval", "short", *flags)[0]
