import pytest
from tickets import Commands
from tiny import edit_weights, make_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """With a larger output head, a branch can become confident."""
    folder = make_model(tmp_path_factory.mktemp("confident"), "llama")
    edit_weights(folder, lambda weights: weights["lm_head.weight"].mul_(5))
    return folder


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands(capsys)
