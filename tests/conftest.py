import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    """The folder with `data/`, `reference/` and `tokenizers/`, which are other people's work and not shipped."""
    folder = os.environ.get("MINICL_TEST_DATA")
    if not folder or not Path(folder, "data").is_dir():
        pytest.skip("set MINICL_TEST_DATA to the folder with the benchmark data")
    return Path(folder).resolve()
