"""hf: sources and remote headers, against loopback servers that answer as the Hugging Face hub does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from checkpoints import Checkpoint
from support import TINY_MODEL, ggkit, read_gguf, refusal

COMMIT = "c0" * 20
SOURCE = "hf:acme/test"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=(), body=b"", limit=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.hub.sent += len(body[:limit])
            self.wfile.write(body[:limit])

    def send_file(self, name, headers):
        hub = self.server.hub
        data = hub.damaged.get(name, hub.files[name])
        limit = hub.limits.pop(0) if hub.limits and name.endswith(".safetensors") else None
        if not (hub.ranges and "Range" in self.headers):
            return self.reply(200, headers, data, limit)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        place = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self.reply(206, {**headers, "Content-Range": place}, data[first : last + 1], limit)

    def do_GET(self):
        hub, content_network = self.server.hub, self.server is self.server.hub.network
        *_, revision, name = map(unquote, self.path.split("/", 5 if not content_network else 2))
        hub.log.append((content_network, self.command, name, self.headers["Authorization"], self.headers["Range"]))
        if content_network:  # Its addresses are signed for GET.
            return self.send_file(name, {"ETag": '"not-a-hash"'}) if self.command == "GET" else self.reply(403)
        if self.path.startswith("/acme/old-name/"):
            return self.reply(307, {"Location": self.path.replace("old-name", "test")})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if not self.path.startswith("/acme/test/resolve/") or revision not in hub.revisions or name not in hub.files:
            return self.reply(404)
        data, headers = hub.files[name], {"X-Repo-Commit": hub.commit}
        if name.endswith((".safetensors", ".gguf")):
            headers |= {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
            return self.reply(302, {**headers, "Location": f"{url(hub.network)}/signed/{name}"})
        git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        self.send_file(name, {**headers, "ETag": hub.etag or f'W/"{git_hash}"'})

    do_HEAD = do_GET


def url(server):
    return f"http://127.0.0.1:{server.server_port}"


@pytest.fixture(scope="module")
def servers():
    pair = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in pair:
        server.handle_error = lambda *_: None  # A client may hang up once it has enough.
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield pair
    for server in pair:
        server.shutdown()


class Hub:
    """One repository. Large files are redirected to a second server, which stands for the content network."""

    def __init__(self, servers, folder):
        self.front, self.network = servers
        self.front.hub = self.network.hub = self
        self.model = Checkpoint(folder / "model")
        self.publish(self.model)
        self.revisions, self.commit, self.token, self.etag, self.ranges = ["main", COMMIT], COMMIT, None, None, True
        self.log, self.sent, self.limits, self.damaged = [], 0, [], {}
        self.out, self.home = folder / "out.gguf", folder / "home"
        self.env = dict.fromkeys(["HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"], "")
        self.env |= dict(HF_ENDPOINT=url(self.front), HF_HOME=str(self.home), no_proxy="*", TMPDIR=str(folder))

    def publish(self, model):
        self.files = {path.name: path.read_bytes() for path in model.folder.iterdir()}

    def convert(self, *flags, source=SOURCE, **env):
        self.log.clear()
        return ggkit("convert", source, self.out, "--force", *flags, env=self.env | env)

    def refusal(self, source=SOURCE, **options):
        return refusal("convert", source, self.out, env=self.env, **options)

    def downloads(self):
        return {name for _, method, name, *_ in self.log if method == "GET"}

    def converted_right(self):
        return self.out.read_bytes() == self.model.bytes()


@pytest.fixture
def hub(servers, tmp_path):
    return Hub(servers, tmp_path)


def test_only_needed_files_are_downloaded_and_only_once(hub):
    hub.files |= dict.fromkeys(["pytorch_model.bin", "vocab.json", "README.md"], b"unused")
    hub.convert()
    assert hub.downloads() == {"config.json", "tokenizer.json", "model.safetensors"} and hub.converted_right()
    hub.convert()
    assert not hub.downloads() and hub.converted_right()


def test_shards_at_a_revision(hub):
    hub.publish(hub.model.shard())
    hub.revisions[0] = "refs/pr/1"
    hub.convert(source=SOURCE + "@refs/pr/1")
    assert hub.converted_right()


def test_the_cache_has_the_hubs_own_layout(hub):
    hub.convert()
    cache = hub.home / "hub" / "models--acme--test"
    blob = hashlib.sha256(hub.files["model.safetensors"]).hexdigest()
    assert str((cache / "snapshots" / COMMIT / "model.safetensors").readlink()) == f"../../blobs/{blob}"
    assert (cache / "refs" / "main").read_text() == COMMIT


def test_a_new_commit_fetches_only_what_changed(hub):
    hub.convert()
    hub.publish(hub.model.edit(rms_norm_eps=0.5))
    hub.commit = hub.revisions[1] = "d1" * 20
    hub.convert()
    assert hub.downloads() == {"config.json"} and hub.converted_right()


def test_the_cache_serves_without_the_hub(hub):
    hub.convert()
    hub.convert(HF_HUB_OFFLINE="1")
    assert not hub.log and hub.converted_right()
    hub.token = "withdrawn"
    assert "already in the cache" in hub.convert().stderr and hub.converted_right()


@pytest.mark.parametrize("flag", ["--vocab-only", "--dry-run"])
def test_weights_are_not_fetched_needlessly(hub, flag):
    hub.convert(flag)
    assert hub.downloads() == {"config.json", "tokenizer.json"}


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    hub.publish(hub.model.edit(model_type="mamba"))
    assert "mamba" in hub.refusal() and hub.downloads() == {"config.json"}


def test_an_unsupported_tokenizer_is_refused_before_the_weights(hub):
    hub.publish(hub.model.edit("tokenizer.json", normalizer=dict(type="Lowercase")))
    assert "Lowercase" in hub.refusal() and "Lowercase" in refusal("quantize", SOURCE, hub.out, "q8_0", env=hub.env)
    assert "model.safetensors" not in hub.downloads()
    hub.convert("--pre-tokenizer", "gpt-2")


def test_a_missing_shard_is_found_before_any_is_fetched(hub):
    hub.publish(hub.model.shard())
    del hub.files["model-00002-of-00002.safetensors"]
    assert "00002-of-00002" in hub.refusal() and "model-00001-of-00002.safetensors" not in hub.downloads()


def test_convert_does_not_fetch_a_single_file(hub):
    assert "write hf:acme/test," in hub.refusal(SOURCE + "/model.safetensors", status=2) and not hub.log


def test_a_renamed_repository(hub):
    hub.convert("--name", "test", source="hf:acme/old-name")
    assert hub.converted_right()


def test_quantize_gives_what_convert_gives(hub):
    ggkit("quantize", SOURCE, hub.out, "q8_0", env=hub.env)
    assert hub.out.read_bytes() == hub.model.bytes("--outtype", "q8_0")


def test_every_part_of_a_split_file_is_fetched(hub, tmp_path):
    hub.model.convert()
    ggkit("split", hub.model.out, tmp_path / "m", "--split-max-tensors", 12)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("m-*")}
    ggkit("quantize", f"{SOURCE}/{min(hub.files)}", hub.out, "q8_0", env=hub.env)
    assert len(hub.files) == 2 and hub.downloads() == set(hub.files)


def test_the_token_goes_to_the_hub_alone(hub):
    hub.token = "secret"
    assert "HF_TOKEN" in hub.refusal()
    hub.convert(HF_TOKEN="secret")
    assert {(network, token) for network, _, _, token, _ in hub.log} == {(False, "Bearer secret"), (True, None)}
    hub.log.clear()
    hub.files["m.gguf"] = TINY_MODEL.read_bytes()
    ggkit("inspect", f"{url(hub.network)}/signed/m.gguf", env=hub.env | {"HF_TOKEN": "secret"})
    assert {token for *_, token, _ in hub.log} == {None}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_is_resumed(hub, ranges):
    hub.limits, hub.ranges = [1000, 0], ranges
    assert "try again" in hub.refusal()
    hub.limits = [2000]
    assert "resuming" in hub.convert().stderr and hub.converted_right()
    starts = [place.split("-")[0] for network, *_, place in hub.log if network]
    assert starts == ["bytes=1000", "bytes=3000" if ranges else "bytes=2000"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_damaged_download_is_discarded(hub, name):
    hub.damaged[name] = hub.files[name][:-1] + b"?"
    assert "was discarded" in hub.refusal()
    hub.damaged.clear()
    hub.convert()
    assert hub.converted_right()


def test_a_download_of_another_size(hub):
    hub.damaged["model.safetensors"] = hub.files["model.safetensors"] + b"more"
    assert "bytes that it announced" in hub.refusal()


def test_names_from_the_server_stay_in_the_cache(hub, tmp_path):
    hub.commit, hub.etag = "../../../../escaped", '"../../../../escaped"'
    assert "only its size is checked" in hub.convert().stderr and hub.converted_right()
    hub.out.unlink()
    hub.publish(hub.model.shard().edit("model.safetensors.index.json", weight_map={"x": "../../../../../escaped"}))
    assert "not a plain file name" in refusal(
        "convert", SOURCE, hub.out, env=hub.env | {"HF_HOME": str(hub.home / "2")}
    )
    assert not list(tmp_path.rglob("escaped*"))


@pytest.mark.parametrize("source", ["hf:gpt2", "hf:acme/../x", "hf:acme/test@../x", "hf:/a", "hf:acme/test@"])
def test_malformed_source(hub, source):
    assert "hf:ORG/REPO" in hub.refusal(source, status=2) and not hub.log


@pytest.mark.parametrize("source", ["hf:acme/other", "hf:acme/test@v9"])
def test_unknown_repository_or_revision(hub, source):
    assert "check the name and the revision" in hub.refusal(source)


# ---- Headers


def large_model():
    """Its header takes several ranges, and its last tensor is far longer."""
    model = read_gguf(TINY_MODEL).set("big.strings", [f"word {i}" for i in range(20000)], "string[]")
    model.set("big.numbers", [1] * 100000, "u32[]").set("last", "the end", "string")
    tensor = model.tensors["token_embd.weight"]
    tensor.shape, tensor.data = (tensor.shape[0], tensor.shape[1] * 200), tensor.data * 200
    return model.to_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_inspect_fetches_only_the_header(hub, tmp_path, ranges):
    hub.files["sub/m.gguf"], hub.ranges = large_model(), ranges
    (tmp_path / "m.gguf").write_bytes(hub.files["sub/m.gguf"])
    local = json.loads(ggkit("inspect", tmp_path / "m.gguf", "--json").stdout)
    remote = json.loads(ggkit("inspect", SOURCE + "/sub/m.gguf", "--json", env=hub.env).stdout)
    assert remote["metadata"] == local["metadata"]
    assert [t | {"offset": 0} for t in remote["tensors"]] == [t | {"offset": 0} for t in local["tensors"]]
    assert hub.sent == 1 << 20 or not ranges
    assert not list(tmp_path.glob("ggkit-*"))


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda data: data[:-5000], "cut off"),
        (lambda data: b"<html>" + b" " * len(data), "HTML"),
        (lambda data: data[:9], "cut off"),
    ],
)
def test_inspect_names_a_remote_fault_without_downloading(hub, change, cause):
    hub.files["m.gguf"] = change(large_model())
    message = refusal("inspect", SOURCE + "/m.gguf", env=hub.env)
    assert SOURCE + "/m.gguf: " in message and cause in message and hub.sent <= 1 << 20


def test_inspect_a_checkpoint_repository(hub):
    result = ggkit("inspect", SOURCE, env=hub.env)
    assert "llama" in result.stdout and "of weights" in result.stdout + result.stderr
    assert hub.downloads() == {"config.json", "tokenizer.json"}
