import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from tiny import make_model, write_tasks

pytest.register_assert_rewrite("naive", "processes", "readme", "short_run")
torch.set_num_threads(1)  # tiny models gain nothing from more, and lose much when a core is busy


def pytest_configure(config):
    """Hide the GPUs, unless test_cuda.py runs alone. Other tests expect the CPU's defaults."""
    if not all("test_cuda.py" in argument for argument in config.args):
        os.environ.setdefault("MINICL_HIDDEN_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # so that collections skip the many objects of the imported packages


@pytest.fixture(scope="session", autouse=True)
def empty_folder(tmp_path_factory):
    """Tests run in an empty folder, so that a `ckpt/` in the checkout cannot affect them."""
    folder = tmp_path_factory.mktemp("current")
    with pytest.MonkeyPatch.context() as patch:
        if "MINICL_TEST_DATA" in os.environ:
            patch.setenv("MINICL_TEST_DATA", os.path.abspath(os.environ["MINICL_TEST_DATA"]))
        patch.chdir(folder)
        patch.setattr("os.fsync", lambda descriptor: None)  # for speed
        yield folder


@pytest.fixture(autouse=True)
def leaves_nothing(empty_folder):
    yield
    left = list(empty_folder.iterdir())
    for path in left:  # so that only the test that wrote them fails
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert not left, "The test wrote into the current folder."


@pytest.fixture(scope="session")
def test_data():
    """The folder with the third-party `data/`, `reference/` and `tokenizers/` (not shipped)."""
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
