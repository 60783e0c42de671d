"""Downloads, from a small hub on loopback."""

import hashlib
import http.server
import json
import threading
import time
import traceback
import urllib.parse

import pytest
from huggingface_hub import constants, errors, hf_hub_download

import jaxshard as js
from jaxshard.io.convert import convert, export
from jaxshard.io.sources.source import Source
from tests.support import assert_close, tiny, wide
from tests.support.adapters import with_lora

COMMIT, LATER = "c" * 40, "d" * 40
REFUSALS = {"gated": (403, "GatedRepo"), "misspelt": (404, "RepoNotFound")}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        commit, files = COMMIT, self.server.files
        if self.server.later and self.server.fetched and COMMIT not in path:
            commit, files = LATER, self.server.later
        name = path.partition("/resolve/")[2].partition("/")[2]
        status, error = next((r for kind, r in REFUSALS.items() if kind in path), (200, ""))
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(c), "oid": tag(c)} for n, c in files.items()
            ]
        else:
            listing = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        if name and name not in files:
            status, error = 404, "EntryNotFound"
        body = files.get(name, b"") if name else json.dumps(listing).encode()
        if self.server.fails(path):
            status, body = self.server.status, json.dumps({"error": "\x1b[2Jslow down"}).encode()
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": tag(body)}
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.server.fetched += [name] * bool(name)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module")
def served(saved, tmp_path_factory):
    export(saved[0], folder := tmp_path_factory.mktemp("served"), max_shard_size="60KB")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(served, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's own attempts
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = dict(served)
        server.fails = lambda path: False
        server.later = {}  # the files of a commit that is pushed during the first download
        server.fetched, address = [], f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_fetched_and_then_opens_offline(hub, saved, tmp_path, monkeypatch):
    needed = sorted(hub.files)
    hub.files |= dict.fromkeys(("pytorch_model.bin", "onnx/model.onnx", "README.md", "x.py"), b"no")
    assert_close(js.state_dict(js.from_pretrained("a/b")), saved[1], 0)
    assert sorted(hub.fetched) == needed
    next(tmp_path.glob("cache/*/snapshots/*/tokenizer.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, COMMIT):
        assert_close(js.state_dict(js.from_pretrained("a/b", revision=revision)), saved[1], 0)
    with pytest.raises(FileNotFoundError, match="no local folder.*cached.*HF_HUB_OFFLINE"):
        js.from_pretrained("a/other")


def test_an_adapter_by_its_hub_id(hub, tmp_path):
    js.save_lora(model := with_lora(tiny(), targets="c_fc"), tmp_path / "adapter", base=False)
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    js.load_lora(other := tiny(), "a/b", revision="main")
    assert_close(js.state_dict(other), js.state_dict(model), 0)


def test_an_old_repository_falls_back_to_its_bin(hub):
    pointer = b"version https://git-lfs.github.com/spec/v1"
    hub.files = {"config.json": hub.files["config.json"], "pytorch_model.bin": pointer}
    with pytest.raises(ValueError, match="pytorch_model.bin is only a Git LFS pointer"):
        js.from_pretrained("a/b")


def test_refusals(hub):
    with pytest.raises(ValueError, match="is a URL"):
        js.from_pretrained("a/b", cache_dir="gs://bucket/cache")
    with pytest.raises(OSError, match="Cannot access gated repo"):
        js.from_pretrained("a/gated")
    with pytest.raises(FileNotFoundError, match="(?s)no local folder.*Repository Not Found"):
        js.from_pretrained("a/misspelt")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(FileNotFoundError, match="(?s)no local folder.*internet connection"):
        js.from_pretrained("a/b")


@pytest.mark.parametrize(
    ("status", "failing"),
    [
        (429, "all but cached"),
        (500, "all"),
        wide(429, "weights"),
        wide(503, "weights"),
    ],
)
def test_the_hub_s_trouble_is_reported_as_such(status, failing, hub, saved):
    if failing == "all but cached":
        Source.find("a/b")
    hub.status, hub.fails = status, lambda path: failing != "weights" or path.endswith("tensors")
    with pytest.raises(OSError) as caught:
        js.from_pretrained("a/b")
    report = "".join(traceback.format_exception(caught.value))
    assert f"{status} {http.HTTPStatus(status).phrase}" in report and "\x1b" not in report
    hub.fails = lambda path: False
    js.from_pretrained("a/b")
    hub.fails = lambda path: True
    assert_close(js.state_dict(js.from_pretrained("a/b")), saved[1], 0)


@pytest.mark.parametrize(
    "name", [wide("config.json"), "adapter_config.json", wide("jaxshard.json")]
)
def test_a_file_that_decides_what_to_load_must_come(name, hub):
    hub.files.setdefault(name, b"{}")
    hub.status, hub.fails = 503, lambda path: path.endswith(f"/{name}")
    for _ in range(2):  # the second time with what the first left in the cache, and no hub at all
        with pytest.raises(FileNotFoundError, match="could not be fetched"):
            js.from_pretrained("a/b")
        hub.fails = lambda path: True


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_a_companion_that_fails_to_come_is_an_error(name, hub):
    hub.status, hub.fails = 503, lambda path: path.endswith(name)
    with pytest.raises(FileNotFoundError, match="could not be fetched"):
        js.from_pretrained("a/b")


def test_all_files_and_an_adapter_s_base_come_from_one_commit(hub, saved, tmp_path):
    hub.later = {name: content + b" " for name, content in hub.files.items()}
    model = with_lora(js.from_pretrained("a/b"), targets="c_fc")
    js.save_lora(model, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == COMMIT
    assert_close(js.state_dict(js.from_pretrained(tmp_path / "adapter")), js.state_dict(model), 0)
    assert model.origin.files["tokenizer.json"] == b'{"mine": true}'


def test_what_the_cache_lacks_is_not_taken_to_be_absent(hub, tmp_path, monkeypatch):
    hub.files["tokenizer_config.json"] = b"{}"
    js.from_pretrained("a/b")
    (cached,) = tmp_path.glob("cache/*/snapshots/*")
    for path in cached.glob("tokenizer*"):
        path.unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        model = js.from_pretrained("a/b")
        with pytest.raises(FileNotFoundError, match="tokenizer of 'a/b' is not in the cache"):
            js.save_pretrained(model, tmp_path / "out")
    js.save_pretrained(model, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"mine": true}'
    (cached / "generation_config.json").unlink()
    with pytest.raises(FileNotFoundError, match="generation_config.json of 'a/b'"):
        js.from_pretrained("a/b", local_files_only=True)


def test_a_file_that_the_repository_lacks_is_not_missed_offline(hub):
    del hub.files["generation_config.json"]
    for is_offline in (False, True):  # the first tells the cache that there is none
        js.from_pretrained("a/b", local_files_only=is_offline)


def test_a_cache_that_was_filled_file_by_file_opens_offline(hub, saved):
    """That is how transformers fills it, with no listing of the repository."""
    del hub.files["generation_config.json"]
    for name in hub.files:
        hf_hub_download("a/b", name)
    with pytest.raises(FileNotFoundError, match="generation_config.json of 'a/b'"):
        js.from_pretrained("a/b", local_files_only=True)
    with pytest.raises(errors.EntryNotFoundError):  # the cache now marks it as absent
        hf_hub_download("a/b", "generation_config.json")
    assert_close(js.state_dict(js.from_pretrained("a/b", local_files_only=True)), saved[1], 0)


def test_a_converted_folder_on_the_hub_opens_and_then_opens_offline(hub, saved, tmp_path):
    convert(saved[0], folder := tmp_path / "converted")
    paths = (path for path in folder.rglob("*") if path.is_file())
    hub.files = {f"v[1]/{path.relative_to(folder)}": path.read_bytes() for path in paths}
    for offline in (False, True):
        model = js.from_pretrained("a/b", subfolder="v[1]", local_files_only=offline)
        assert_close(js.state_dict(model), saved[1], 0)
