import pytest
from tiny import make_model


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    """One layer is faster, and a model's depth cannot matter to a command."""
    return make_model(tmp_path_factory.mktemp("t5"), "t5", num_layers=1)
