"""Downloads, against a hub of our own on this machine: what is absent, what is refused, and what needs no network."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, file_download, hf_hub_download, hf_hub_url
from safetensors.torch import load, save
from support import config, refusal, spawn, train_arguments

from semalign.models.pretrained.hub import model_file
from semalign.models.text_encoder import class_embeddings
from semalign.models.timm_networks import create_network
from semalign.setup.build import build_backbone

MODEL = "someone/clip"
PROMPTS = {"cat": ["a cat."], "dog": ["a dog."]}
# By name: the status and the headers of the hub's answer, and words that the refusal must have.
FAILURES = {
    "drop": (None, {}, "Check the network"),
    "stall": (None, {}, "no answer within HF_HUB_ETAG_TIMEOUT"),
    "rate limit": (429, {"Retry-After": "300"}, "rate limit"),
    "outage": (503, {"X-Error-Message": "Under maintenance"}, "503 (Under maintenance)"),
    "bad token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "HF_TOKEN"),
    "forbidden": (403, {}, "answered 403"),
    "gated": (403, {"X-Error-Code": "GatedRepo"}, "Accept its terms"),
    "unknown model": (401, {"X-Error-Code": "RepoNotFound"}, "Check the name"),
    "unknown model, logged in": (404, {"X-Error-Code": "RepoNotFound"}, "Check the name"),
    "unknown revision": (404, {"X-Error-Code": "RevisionNotFound"}, "answered 404"),
    "a proxy's login page": (200, {}, "Check the network"),
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit, self.is_a_mirror, self.closing = "1" * 40, False, threading.Event()
        self.models = {}  # the bytes of each file of each model
        self.failures = {}  # by file name, or "*" for all files
        self.requests = []

    def downloads(self):
        return [name for method, name in self.requests if method == "GET"]


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        model, _, rest = self.path[1:].partition("/resolve/")
        name = rest.partition("/")[2]
        hub.requests.append((self.command, name))
        failure = hub.failures.get(name) or hub.failures.get("*") or (model not in hub.models and "unknown model")
        if failure == "stalled download" and self.command == "HEAD":
            failure = None
        if failure in ("stall", "stalled download"):
            hub.closing.wait()
        elif failure and failure != "drop":
            self.send(*FAILURES[failure][:2])
        elif not failure and name in hub.models[model]:
            content = hub.models[model][name]
            self.send(200, {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(content).hexdigest()}, content)
        elif not failure:
            self.send(404, {} if hub.is_a_mirror else {"X-Repo-Commit": hub.commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_clip, tmp_path, monkeypatch):
    """It serves the tiny CLIP, and all caches start empty."""
    server = Hub()
    server.models[MODEL] = {file.name: file.read_bytes() for file in tiny_clip[0].iterdir()}
    monkeypatch.setenv("SEMALIGN_CACHE", str(tmp_path / "cache"))
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": 10,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # Before version 1, huggingface_hub has a second copy of this constant.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", constants.HUGGINGFACE_CO_URL_TEMPLATE, False)
    assert hf_hub_url(MODEL, "config.json").startswith(server.url)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def using(name):
    return config("", {"MODEL.BACKBONE.NAME": name, "MODEL.BACKBONE.PRETRAINED": True}, base={})


def load_backbone():
    return build_backbone(using(MODEL)).state_dict()


def encode_text(prompts=PROMPTS):
    return class_embeddings(MODEL, prompts)


def with_bin_weights(hub, tmp_path):
    torch.save(load(hub.models[MODEL].pop("model.safetensors")), tmp_path / "weights.bin")
    hub.models[MODEL]["pytorch_model.bin"] = (tmp_path / "weights.bin").read_bytes()


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    ("action", "name"),
    [
        (load_backbone, "config.json"),
        (load_backbone, "preprocessor_config.json"),
        (load_backbone, "model.safetensors"),
        (encode_text, "tokenizer_config.json"),
        (lambda: build_backbone(using("test_resnet")), "model.safetensors"),
    ],
)
@pytest.mark.slow
def test_a_failure_for_one_file_is_refused_at_once_with_its_cure(hub, monkeypatch, action, name, failure):
    hub.failures[name] = failure
    if failure == "stall":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    message = refusal(action)
    assert f"Cannot get {name} of" in message
    assert FAILURES[failure][2] in message
    assert "to a local copy" in message
    assert hub.requests.count(("HEAD", name)) <= 2  # no retries, which take minutes


@pytest.mark.slow
def test_the_download_of_a_config_has_a_deadline_too(hub, monkeypatch):
    hub.failures["config.json"] = "stalled download"
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    assert "no answer within HF_HUB_DOWNLOAD_TIMEOUT" in refusal(using, MODEL)


@pytest.mark.parametrize("failure", [name for name in FAILURES if name != "stall"])
def test_a_failure_is_not_remembered(hub, failure):
    hub.failures["preprocessor_config.json"] = failure
    refusal(using, MODEL)
    hub.failures.clear()
    assert using(MODEL).INPUT.SIZE == (32, 32)


@pytest.mark.parametrize("is_a_mirror", [False, True])
def test_a_404_means_absent_and_a_cached_model_asks_nothing(hub, tmp_path, is_a_mirror):
    hub.is_a_mirror = is_a_mirror
    with_bin_weights(hub, tmp_path)
    del hub.models[MODEL]["preprocessor_config.json"]
    assert using(MODEL).INPUT.SIZE == (224, 224)
    weights, rows = load_backbone(), encode_text()
    assert len(hub.downloads()) == len(set(hub.downloads()))
    hub.requests.clear()
    torch.testing.assert_close(load_backbone(), weights)
    torch.testing.assert_close(encode_text({"dog": PROMPTS["dog"]}), rows[1:])
    assert hub.requests == []


def test_a_file_that_a_half_filled_cache_lacks_is_unknown_and_not_absent(hub):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(MODEL, name)
    hub.failures["*"] = "drop"
    assert "Cannot get preprocessor_config.json" in refusal(using, MODEL)
    assert "Cannot get tokenizer.json" in refusal(encode_text)
    hub.failures.clear()
    assert using(MODEL).INPUT.SIZE == (32, 32)


def test_cached_bin_weights_are_used_without_asking_for_safetensors(hub, tmp_path):
    with_bin_weights(hub, tmp_path)
    for name in hub.models[MODEL]:
        hf_hub_download(MODEL, name)
    hub.failures["*"] = "drop"
    assert build_backbone(using(MODEL)).width == 16


def test_a_model_that_changed_since_it_was_half_cached_loads_from_one_revision(hub, tiny_clip):
    load_backbone()
    hub.commit = "2" * 40
    torch.testing.assert_close(encode_text(), class_embeddings(str(tiny_clip[0]), PROMPTS))
    assert hub.downloads().count("model.safetensors") == 1


def test_a_text_encoder_may_have_its_weights_in_several_files(hub, tiny_clip, tmp_path):
    tiny_clip[1].save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    del hub.models[MODEL]["model.safetensors"]
    hub.models[MODEL] |= {file.name: file.read_bytes() for file in (tmp_path / "shards").iterdir()}
    torch.testing.assert_close(encode_text(), class_embeddings(str(tiny_clip[0]), PROMPTS))
    assert "model.safetensors.index.json" in hub.downloads()


def test_timms_weights_come_through_the_hub_and_its_config_needs_none(hub):
    cfg = using("test_vit")
    assert hub.requests == []
    tensors = create_network("test_vit", cfg.INPUT.SIZE).state_dict()
    hub.models["timm/test_vit.r160_in1k"] = {"model.safetensors": save(tensors)}
    torch.testing.assert_close(build_backbone(cfg).network.state_dict(), tensors)
    hub.requests.clear()
    torch.testing.assert_close(build_backbone(cfg).network.state_dict(), tensors)
    assert hub.requests == []
    model_file("timm/test_vit.r160_in1k", "model.safetensors").write_text("cut")
    assert "model.safetensors is damaged" in refusal(build_backbone, cfg)


def test_a_model_without_weights_and_a_name_that_is_no_id(hub):
    del hub.models[MODEL]["model.safetensors"]
    assert "has no model.safetensors or pytorch_model.bin" in refusal(load_backbone)
    assert "has no weights" in refusal(encode_text)
    assert "neither a local file or folder nor a Hugging Face id" in refusal(using, "/no/such/folder")


@pytest.mark.parametrize(("variables", "cause"), [({}, "no answer within"), ({"HF_HUB_OFFLINE": "1"}, "offline mode")])
@pytest.mark.slow
def test_a_command_ends_in_two_lines_and_obeys_the_hubs_variables(hub, images, tmp_path, variables, cause):
    hub.failures["*"] = "stall"
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    ours = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1"}
    changes = {"MODEL.BACKBONE.NAME": MODEL, "MODEL.BACKBONE.PRETRAINED": True}
    ended = spawn("train", *train_arguments(images, tmp_path / "run", changes), env=others | ours | variables)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 2)
    assert cause in ended.stderr
    assert not (tmp_path / "run").exists()
