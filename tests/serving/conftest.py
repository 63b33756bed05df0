import shutil
import warnings

import pytest
from routed_run import make_routed_run


@pytest.fixture(scope="session")
def routed(llama, tmp_path_factory):
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", ".*(held out for testing|answers were cut|no better than)"
        )
        return make_routed_run(tmp_path_factory.mktemp("served"), llama)


@pytest.fixture
def own_run(routed, tmp_path):
    return shutil.copytree(routed, tmp_path / "run")
