"""A remembered hash is that of the files as they are now."""

import hashlib
import os
import time

import pytest
from tiny import edit_weights, make_model, trained

from minicl import Learner, MiniclError
from minicl.hub import hashes


@pytest.fixture(autouse=True)
def reads(tmp_path, monkeypatch):
    """The times that files were hashed."""
    found, real = [], hashes.sha256
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashes, "FEWEST_BYTES", 0)
    monkeypatch.setattr(hashes, "SETTLED_NANOSECONDS", 0)
    monkeypatch.setattr(hashes, "sha256", lambda *paths: found.append(paths) or real(*paths))
    return found


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").write_bytes(b"one")
    return tmp_path / "weights"


def is_right(file):
    return hashes.remembered_sha256([file]) == hashlib.sha256(file.read_bytes()).hexdigest()


def test_a_run_opens_without_reading_the_weights_until_they_change(tmp_path, reads):
    model = make_model(tmp_path / "model", "t5")
    trained(model, "olora", ["pets"]).save(tmp_path / "run")
    Learner.load(tmp_path / "run")
    assert reads.count((model / "model.safetensors",)) == 1
    edit_weights(model, lambda weights: weights["shared.weight"].add_(1))
    with pytest.raises(MiniclError, match="weights"):
        Learner.load(tmp_path / "run")


def test_a_change_that_keeps_the_size_and_the_date_is_seen(file):
    before = file.stat()
    assert is_right(file)
    time.sleep(0.02)  # the kernel's clock is coarse
    file.write_bytes(b"two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_right(file)


def test_a_file_that_was_just_written_is_not_remembered(file, reads, monkeypatch):
    monkeypatch.setattr(hashes, "SETTLED_NANOSECONDS", 60 * 10**9)
    assert [is_right(file), is_right(file), len(reads)] == [True, True, 2]


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"abc"])
def test_a_damaged_entry_is_replaced(file, tmp_path, reads, content):
    assert is_right(file)
    (entry,) = (tmp_path / "cache/minicl/hashes").iterdir()
    entry.write_bytes(content)
    assert [is_right(file), is_right(file), len(reads)] == [True, True, 2]


def test_the_cache_need_not_be_writable(file, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert is_right(file)
