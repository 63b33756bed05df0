import os
from pathlib import Path

import pytest
import torch
from tiny import make_model, write_tasks

torch.set_num_threads(1)  # tiny models gain nothing from more, and lose much when a core is busy


@pytest.fixture(scope="session")
def test_data():
    """The folder with `data/`, `reference/` and `tokenizers/`, which are other people's work and not shipped."""
    folder = os.environ.get("MINICL_TEST_DATA")
    if not folder or not Path(folder, "data").is_dir():
        pytest.skip("set MINICL_TEST_DATA to the folder with the benchmark data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(params=["t5", "llama"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def tasks(tmp_path):
    return write_tasks(tmp_path / "data")
