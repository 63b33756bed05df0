from functools import partial
from types import SimpleNamespace
from urllib.request import Request

import pytest
from fake_hub import FILES, contents, fake_hub

from minicl.core.messages import MiniclError
from minicl.hub import download as downloading
from minicl.hub.repository import WEIGHTS

download = partial(downloading.download, verify=lambda path: None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with fake_hub(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize("ranges", [True, False])
def test_download_survives_transient_faults(hub, tmp_path, ranges):
    hub.faults[WEIGHTS], hub.ranges = ["cut", 503, "hang up", "cut"], ranges
    download(hub.weights_url, tmp_path / "out" / "file")
    assert contents(tmp_path / "out") == {"file": FILES[WEIGHTS]}
    assert hub.pauses == [0.5, 7, 2, 0.5 if ranges else 4]  # progress starts the count again
    assert hub.cdn.seen[-1][2]["Range"] == f"bytes={76800 if ranges else 51200}-"


def test_download_goes_on_while_it_makes_progress(hub, tmp_path):
    hub.faults[WEIGHTS] = ["cut"] * 9
    download(hub.weights_url, tmp_path / "file")
    assert contents(tmp_path) == {"file": FILES[WEIGHTS]}


def test_download_waits_as_long_as_the_rate_limit_says(hub, tmp_path):
    hub.faults[WEIGHTS] = ["limit"]
    download(hub.weights_url, tmp_path / "file")
    assert hub.pauses == [56]


def test_download_gives_up_and_keeps_the_old_file(hub, tmp_path):
    hub.faults[WEIGHTS], hub.ranges = ["cut"] * 9, False
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(MiniclError, match=r"the connection closed"):
        download(hub.weights_url, tmp_path / "file")
    assert contents(tmp_path) == {"file": b"old"}
    assert len(hub.cdn.seen) == 5


def test_timeout_is_honoured(hub, tmp_path, monkeypatch):
    hub.faults[WEIGHTS] = ["stall"] * 5
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.05")
    with pytest.raises(MiniclError, match="timed out"):
        download(hub.weights_url, tmp_path / "file")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "soon")
    with pytest.raises(MiniclError, match=r"'soon'.*HF_HUB_DOWNLOAD_TIMEOUT"):
        download(hub.weights_url, tmp_path / "file")


def test_verify_runs_before_the_file_appears(hub, tmp_path):
    def verify(path):
        assert path.read_bytes() == FILES[WEIGHTS]
        assert not (tmp_path / "file").exists()
        raise MiniclError("wrong hash")

    with pytest.raises(MiniclError, match="wrong hash"):
        download(hub.weights_url, tmp_path / "file", verify=verify)
    assert contents(tmp_path) == {}


def test_lasting_faults_are_not_retried(hub, tmp_path):
    (tmp_path / "file").write_text("in the way")
    hub.redirects = {"/loop": "/loop", "/local": (tmp_path / "file").as_uri()}
    for url, message in [
        (f"{hub.url}/loop", "HTTP 302"),
        (f"{hub.url}/local", "HTTP 302"),
        (f"{hub.url}/files/main/absent", "HTTP 404"),
        (hub.redirects["/local"], "not an http"),
    ]:
        with pytest.raises(MiniclError, match=message):
            download(url, tmp_path / "new")
    with pytest.raises(MiniclError, match="access token") as error:
        download(hub.weights_url, tmp_path / "new", token="sec\nret")
    assert "sec" not in str(error.value)
    assert hub.pauses == []
    assert list(contents(tmp_path)) == ["file"]


@pytest.mark.parametrize(
    ("target", "keeps_token"),
    [
        ("https://a.test/y", True),
        ("https://b.test/x", False),
        ("https://a.test:444/x", False),
        ("http://a.test/x", False),
    ],
)
def test_the_token_follows_a_redirect_only_within_its_server(target, keeps_token):
    old = Request("https://a.test/x", headers={"Authorization": "Bearer x"}, method="HEAD")
    response = SimpleNamespace(headers={})
    new = downloading.Redirects().redirect_request(old, response, 302, "Found", {}, target)
    assert (new.method, new.has_header("Authorization")) == ("HEAD", keeps_token)


def test_another_part_than_was_asked_for_is_not_appended(hub, tmp_path):
    hub.faults[WEIGHTS] = ["cut", "wrong part"]
    download(hub.weights_url, tmp_path / "file")
    assert contents(tmp_path) == {"file": FILES[WEIGHTS]}
    assert "Range" not in hub.cdn.seen[-1][2]
