import shutil

import pytest
from routed_run import make_routed_run


@pytest.fixture(scope="session")
def routed(llama, tmp_path_factory):
    return make_routed_run(tmp_path_factory.mktemp("served"), llama)


@pytest.fixture
def own_run(routed, tmp_path):
    return shutil.copytree(routed, tmp_path / "run")
