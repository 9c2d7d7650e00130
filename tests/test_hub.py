"""What each answer of the hub means, against a stand-in for it."""

import functools
import http.server
import threading
import time

import huggingface_hub
import pytest

from tpuframe.cli import main
from tpuframe.hub import ModelFiles, asking_once


@pytest.fixture
def hub(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            self.send_response(server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=url)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Between the client's retries.
        yield server
        server.shutdown()


@pytest.mark.parametrize(("answer", "status"), [(429, 1), (500, 1), (503, 1), (401, 2), (403, 2)])
@pytest.mark.parametrize("key", ["model.pretrained", "data.tokenizer"])
def test_an_outage_exits_1_and_a_refusal_2(hub, tmp_path, capsys, key, answer, status):
    hub.status = answer
    assert main(["train", "quickstart", f"run_dir={tmp_path / 'run'}", f"{key}=a/b"]) == status
    assert ("cannot be reached" in capsys.readouterr().err) == (status == 1)


def test_a_command_asks_for_each_file_once_and_the_next_asks_again(hub):
    hub.status = 404
    counts = []
    for repeats in (1, 3):
        hub.asked.clear()
        with asking_once():
            for name in ("a/b", "a/b@v2", "a/c") * repeats:
                assert ModelFiles(name).find("modules.json") is None
        counts.append(len(hub.asked))
        assert len(set(hub.asked)) == 3
    assert counts[0] == counts[1]


def test_a_mirrors_plain_404_is_a_missing_file(hub):
    hub.status = 404
    assert ModelFiles("a/b").find("special_tokens_map.json") is None
