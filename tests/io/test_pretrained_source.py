"""The real hub client, against a hub of our own on this machine."""

import functools
import hashlib
import http.server
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import measureformer as mf
from measureformer import studies
from measureformer.inspection import _probe
from measureformer.io._pretrained import commit, prepare_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TINY = Path(__file__).parents[1] / "data" / "pretrained"
RECORDED = dict(np.load(TINY / "recorded.npz"))
COMMIT, OLDER = "0123456789" * 4, "abcdef0123" * 4
REASON = "The owner has not yet granted access"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/", 5)
        is_older = revision == "older"
        path = TINY / ("gpt2" if is_older else name) / file
        content = path.read_bytes() if path.exists() else b""
        status, headers = 200, {"ETag": hashlib.sha1(content).hexdigest()}
        headers["X-Repo-Commit"] = OLDER if is_older else COMMIT
        if file in self.server.statuses:
            status, headers = self.server.statuses[file], {"X-Error-Message": REASON}
        elif not path.exists():
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(header, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def statuses(monkeypatch, tmp_path):
    """The status with which the hub answers for a file, in place of the truth."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.statuses = {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server.statuses
        server.shutdown()


@pytest.fixture
def go_offline(monkeypatch, statuses):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "preprocessor_config.json"])
def test_a_refusal_is_no_missing_file(statuses, file):
    statuses[file] = 403
    with pytest.raises(OSError, match=f"{file} could not be downloaded: .*403.*{REASON}"):
        mf.from_pretrained("tiny/vit")
        prepare_image("tiny/vit", RECORDED["picture"])


def test_being_offline_is_no_missing_file(go_offline):
    mf.from_pretrained("tiny/vit")
    go_offline()
    with pytest.raises(OSError, match=r"preprocessor_config\.json could not .* offline mode"):
        prepare_image("tiny/vit", RECORDED["picture"])


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokenizer_settings_that_cannot_be_fetched_are_announced(statuses, file):
    statuses[file] = 403
    with pytest.warns(
        UserWarning, match=f"without any settings in {file}.*403.*{REASON}"
    ) as caught:
        assert mf.tokenize("tiny/bert", "Alice").ids.tolist() == [1, 11, 2]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_read_out_that_cannot_be_fetched_is_announced(statuses):
    statuses["modules.json"] = 403
    with pytest.warns(UserWarning, match="without any read-out in modules.json.*403") as caught:
        assert mf.from_pretrained("tiny/dinov2", head=True).head[0].kind == "first"
    assert caught[0].filename == __file__


def test_what_was_used_once_works_offline(go_offline):
    def use():
        ids = mf.tokenize("tiny/llama", "she was").ids
        model, pixels = mf.from_pretrained("tiny/llama"), prepare_image("tiny/vit", picture)
        return ids, np.asarray(model.embed.tokens), pixels, commit("tiny/llama")

    picture = RECORDED["picture"]
    online = use()
    go_offline()
    np.testing.assert_equal(use(), online)


def test_a_mirrors_plain_404_is_a_missing_file(statuses):
    statuses["model.safetensors"] = 404
    assert len(mf.from_pretrained("tiny/llama").body) == 3
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors on the hub"):
        mf.from_pretrained("tiny/bert")


def test_the_revision_is_the_commit_that_the_files_came_from(statuses):
    snapshot = Path(huggingface_hub.hf_hub_download("tiny/bert", "config.json")).parent
    assert commit("tiny/bert") == commit(snapshot) == COMMIT
    assert commit(TINY / "bert") is None


def test_every_file_comes_from_the_revision(statuses):
    assert mf.tokenize("tiny/bert", "she").ids.tolist() == [1, 7, 2]
    assert mf.tokenize("tiny/bert", "she", revision="older").ids.tolist() == [7]
    assert isinstance(mf.from_pretrained("tiny/bert", revision="older").head, mf.TiedHead)
    with pytest.raises(ValueError, match="no revisions"):
        mf.from_pretrained(TINY / "bert", revision="older")


def test_a_report_records_the_revision(statuses, monkeypatch):
    monkeypatch.setattr(_probe, "examine", lambda *_: (None, None))
    monkeypatch.setattr(_probe, "measure_blocks", lambda *_: [])
    config = studies.probe_model("tiny/bert", text="she", revision="older").config
    assert (config["revision"], config["tokens"]) == (OLDER, 1)
