"""hf: sources and remote headers, against loopback servers that answer as the Hugging Face hub does."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from mock_hub import COMMIT, SOURCE, url
from support import GGKIT, TINY_MODEL, ggkit, read_gguf, refusal


def test_only_needed_files_are_downloaded_and_only_once(hub):
    hub.files |= dict.fromkeys(["pytorch_model.bin", "vocab.json", "LICENSE"], b"unused")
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
    blob = hashlib.sha256(hub.files["model.safetensors"]).hexdigest()
    assert str((hub.snapshot / "model.safetensors").readlink()) == f"../../blobs/{blob}"
    assert hub.ref() == COMMIT and (hub.cache / ".no_exist" / COMMIT / "tokenizer_config.json").exists()


def test_a_new_commit_fetches_only_what_changed(hub):
    hub.convert()
    hub.new_commit()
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
    steps = [dict(type="Whitespace"), dict(type="ByteLevel")]
    hub.publish(hub.model.edit("tokenizer.json", pre_tokenizer=dict(type="Sequence", pretokenizers=steps)))
    assert "Whitespace" in hub.refusal() and "Whitespace" in refusal("quantize", SOURCE, hub.out, "q8_0", env=hub.env)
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
    hub.limits, hub.ranges = [1000], ranges
    hub.fail("GET", "model.safetensors", 0, 0, 403)
    assert "403" in hub.refusal()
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


def test_templates_and_the_weights_that_the_config_names_are_fetched(hub):
    hub.publish(hub.model.edit(transformers_weights="sub/mine.safetensors"))
    hub.files["sub/mine.safetensors"] = hub.files["model.safetensors"]
    extras = {"chat_template.json": b'{"chat_template": "a"}', "additional_chat_templates/tool use.jinja": b"b"}
    hub.files |= extras | {"additional_chat_templates/notes.md": b"unused"}
    hub.convert()
    assert hub.downloads() == {"config.json", "tokenizer.json", "sub/mine.safetensors", *extras}
    assert all((hub.snapshot / name).read_bytes() == data for name, data in extras.items())
    hub.convert(HF_HUB_OFFLINE="1")
    for name in extras:
        (hub.snapshot / name).unlink()
        assert f"the cache lacks {name}" in hub.refusal(HF_HUB_OFFLINE="1")
        hub.convert()


# ---- Failures that pass


@pytest.mark.parametrize("method, name", [("HEAD", "config.json"), ("GET", "model.safetensors")])
def test_a_request_is_repeated_five_times(hub, method, name):
    hub.fail(method, name, *[503] * 6)
    assert "503" in hub.refusal() and not hub.failures[method, name]
    hub.fail(method, name, 429, 408, 500, 502, 504)
    assert hub.convert().stderr.count("trying again in 0 s") == 5 and hub.converted_right()


@pytest.mark.parametrize(
    "headers, outcome",
    [
        ({}, "trying again in 1 s"),
        ({"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}, "trying again in 0 s"),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, "asks for a wait of"),
        ({"Retry-After": "7200"}, "asks for a wait of 120 minutes"),
        ({"RateLimit": '"resolvers";r=0;t=0', "Retry-After": "7200"}, "trying again in 0 s"),
        ({"RateLimit": '"resolvers";r=9;t=7200', "Retry-After": "0"}, "trying again in 0 s"),
    ],
)
def test_the_wait_is_the_servers(hub, headers, outcome):
    hub.failures["HEAD", "config.json"] = [(429, headers)]
    assert outcome in ggkit("convert", SOURCE, hub.out, env=hub.env, status=int("asks" in outcome)).stderr


def test_a_whole_cache_serves_at_once_and_a_partial_one_waits_for_the_hub(hub):
    hub.convert("--vocab-only")
    hub.fail("HEAD", "config.json", 503, 503)
    assert "already in the cache" not in hub.convert().stderr and hub.converted_right()
    hub.fail("HEAD", "config.json", 503, 503)
    assert "already in the cache" in hub.convert().stderr and len(hub.log) == 1 and hub.converted_right()


def test_a_download_waits_for_the_lock_that_the_python_client_takes(hub):
    data = hub.files["model.safetensors"]
    name = hashlib.sha256(data).hexdigest()
    lock = hub.home / "hub" / ".locks" / hub.cache.name / f"{name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        command = [GGKIT, "convert", SOURCE, hub.out]
        process = subprocess.Popen(command, env=os.environ | hub.env, stderr=subprocess.PIPE, text=True)
        assert any("waiting for another program" in line for line in process.stderr)
        (hub.cache / "blobs" / name).write_bytes(data)
    process.communicate()
    assert process.returncode == 0 and "model.safetensors" not in hub.downloads() and hub.converted_right()


# ---- What the cache holds


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_partly_filled_cache_is_not_a_whole_one(hub, method):
    hub.files["tokenizer_config.json"] = b'{"chat_template": "a"}'
    hub.fail(method, "tokenizer_config.json", 403)
    hub.refusal()
    assert "not in the cache" in hub.refusal(HF_HUB_OFFLINE="1")
    assert "tokenizer_config.json" in hub.refusal(f"{SOURCE}@{COMMIT}", HF_HUB_OFFLINE="1")


def test_a_ref_moves_only_when_all_its_files_are_there(hub):
    hub.convert("--dry-run")
    assert not (hub.cache / "refs").exists()
    hub.convert()
    before = hub.out.read_bytes()
    hub.new_commit()
    hub.fail("HEAD", "tokenizer.json", 403)
    assert "403" in hub.refusal()
    hub.convert("--dry-run")
    hub.convert("--vocab-only")
    ggkit("inspect", SOURCE, env=hub.env)
    ggkit("quantize", SOURCE, hub.out, "q8_0", "--dry-run", "--force", env=hub.env)
    hub.convert(HF_HUB_OFFLINE="1")
    assert hub.ref() == COMMIT and hub.out.read_bytes() == before
    hub.convert()
    assert hub.ref() == hub.commit != COMMIT


def test_the_python_clients_list_of_files_says_what_is_absent(hub):
    hub.convert()
    shutil.rmtree(hub.cache / ".no_exist")
    assert f"naming {hub.snapshot}" in hub.refusal(HF_HUB_OFFLINE="1")
    files = {name: dict(size=len(data)) for name, data in hub.files.items()}
    (hub.cache / "trees").mkdir()
    (hub.cache / "trees" / f"{COMMIT}.json").write_text(json.dumps(dict(format_version=1, files=files)))
    hub.convert(HF_HUB_OFFLINE="1")
    assert hub.converted_right()


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("no_links", ["0", "1"])
@pytest.mark.parametrize("damage", [flip_last_bit, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_damaged_cached_file_is_refused_or_fetched_again(hub, name, damage, no_links):
    hub.env["HF_HUB_DISABLE_SYMLINKS"] = no_links
    hub.convert()
    assert (hub.snapshot / name).is_symlink() == (no_links == "0")
    damage(hub.snapshot / name)
    cause = f"{name}: this download does not match its hash"
    assert cause in hub.refusal(HF_HUB_OFFLINE="1") and cause in hub.refusal(hub.snapshot)
    hub.convert()
    assert hub.downloads() == {name} and hub.converted_right()
    damage(hub.snapshot / name)
    ggkit("quantize", SOURCE, hub.out, "q8_0", "--force", env=hub.env)
    assert (hub.snapshot / name).read_bytes() == hub.files[name]


def test_large_weights_are_checked_as_they_are_written(hub):
    """A mask that conversion never reads makes the file large, and holds the damage."""
    hub.publish(hub.model.change_weights(lambda w: w.update({"causal_mask": np.ones(65 << 20, "?")})))
    hub.convert()
    flip_last_bit(hub.snapshot / "model.safetensors")
    assert "does not match its hash" in hub.refusal(hub.snapshot) and not hub.out.exists()
    hub.convert()
    assert hub.downloads() == {"model.safetensors"} and hub.converted_right()


def test_a_blobs_name_is_its_hash_whatever_it_links_to(hub, tmp_path):
    hub.convert()
    shutil.rmtree(hub.cache / ".hashes")
    blob, shared = (hub.snapshot / "model.safetensors").resolve(), hub.home / "hub" / "blobs" / "ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.symlink_to(blob.rename(shared))
    (tmp_path / "test").symlink_to(hub.snapshot)
    hub.convert(source=tmp_path / "test")
    assert hub.converted_right()
    flip_last_bit(shared)
    assert "does not match its hash" in hub.refusal(tmp_path / "test")


def test_a_cached_gguf_without_hashes_of_its_own_is_checked(hub):
    model = read_gguf(TINY_MODEL)
    model.values = {key: value for key, value in model.values.items() if not key.startswith("ggkit.")}
    hub.files["m.gguf"] = model.to_bytes()
    ggkit("quantize", SOURCE + "/m.gguf", hub.out, "copy", env=hub.env)
    flip_last_bit(hub.snapshot / "m.gguf")
    assert "this download" in refusal("quantize", hub.snapshot / "m.gguf", hub.out, "copy", "--force")


def test_a_blob_is_copied_where_it_cannot_be_linked(hub):
    hub.convert()
    hub.new_commit()
    hub.convert(HF_HUB_DISABLE_SYMLINKS="1")
    assert hub.downloads() == {"config.json"} and hub.converted_right()
    assert (hub.snapshot / "model.safetensors").exists()


def test_a_damaged_part_of_a_download_is_not_built_on(hub):
    (hub.cache / "blobs").mkdir(parents=True)
    (hub.cache / "blobs" / f"{hashlib.sha256(hub.files['model.safetensors']).hexdigest()}.incomplete").write_text("?")
    hub.convert()
    assert hub.converted_right()


# ---- The environment


@pytest.mark.parametrize("variable, value", [("HF_HUB_OFFLINE", "Yes"), ("TRANSFORMERS_OFFLINE", "ON")])
def test_offline_holds_in_every_command(hub, variable, value):
    hub.files["m.gguf"] = TINY_MODEL.read_bytes()
    offline = hub.env | {variable: value}
    for source in SOURCE, SOURCE + "/m.gguf", f"{url(hub.network)}/signed/m.gguf":
        assert "HF_HUB_OFFLINE" in refusal("inspect", source, env=offline)
    assert "HF_HUB_OFFLINE" in refusal("quantize", SOURCE + "/m.gguf", hub.out, "copy", env=offline) and not hub.log
    ggkit("quantize", SOURCE + "/m.gguf", hub.out, "copy", env=hub.env)
    hub.log.clear()
    assert "llama" in ggkit("inspect", SOURCE + "/m.gguf", env=offline).stdout and not hub.log


@pytest.mark.parametrize("value", ["no", "off", "2"])
def test_other_values_do_not_mean_offline(hub, value):
    hub.convert(HF_HUB_OFFLINE=value, TRANSFORMERS_OFFLINE="1")
    assert hub.converted_right()


@pytest.mark.parametrize(
    "env, place",
    [
        (dict(), ".cache/huggingface/hub"),
        (dict(XDG_CACHE_HOME="~/x"), "x/huggingface/hub"),
        (dict(HF_HOME="$HOME/${PART}/$UNSET_", PART="a b"), "a b/$UNSET_/hub"),
        (dict(HF_HOME="~/a", HUGGINGFACE_HUB_CACHE="~/b"), "b"),
        (dict(HF_HUB_CACHE="~/c/", HUGGINGFACE_HUB_CACHE="~/b"), "c"),
    ],
)
def test_where_the_cache_is(hub, env, place):
    hub.convert("--vocab-only", **dict(HOME=str(hub.home), HF_HOME="", XDG_CACHE_HOME="") | env)
    assert (hub.home / place / hub.cache.name / "refs" / "main").exists()


def test_where_the_token_is(hub, tmp_path):
    hub.token = "secret"
    (tmp_path / "mine").write_bytes(b" secret\r\n")
    for env in dict(HUGGING_FACE_HUB_TOKEN="secret\n"), dict(HF_TOKEN=" ", HF_TOKEN_PATH="$TMPDIR/mine"):
        hub.convert("--dry-run", **env)
    (tmp_path / "mine").rename(hub.home / "token")
    hub.convert("--dry-run", HF_ENDPOINT=url(hub.front) + "//")
    assert "401" in hub.refusal(HF_HUB_DISABLE_IMPLICIT_TOKEN="1")


def test_a_timeout_that_is_no_number(hub):
    assert "HF_HUB_ETAG_TIMEOUT is soon" in hub.refusal(status=2, HF_HUB_ETAG_TIMEOUT="soon")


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
