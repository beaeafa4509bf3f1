"""Models by name: GGUF repositories, converted checkpoints and Ollama's store."""

import fcntl
import hashlib
import json
import os
import shlex
import subprocess

import pytest
from mock_hub import SOURCE
from support import DATA, GGKIT, TINY_MODEL, ggkit, read_gguf, refusal

GREEDY = ["-p", "a b", "-n", 6, "--temp", 0]


def labelled(name):
    return read_gguf(TINY_MODEL).set("general.name", name, "string").to_bytes()


def publish(hub, *names):
    hub.files = {name: labelled(name) for name in names}


def chosen(hub, suffix="", **env):
    return ggkit("inspect", SOURCE + suffix, "--get", "general.name", env=hub.env | env).stdout.strip()


def run(*model, env):
    return ggkit("run", *model, *GREEDY, env=env)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# ---- GGUF repositories

FILES = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-f16-Q5_0.gguf", "m.q4_k.gguf", "m_q6_k.gguf", "Q2_K/m.gguf"]
FILES += ["m-UD-Q3_K_XL.gguf", "a-mmproj-Q8_0.gguf", "a-imatrix-Q8_0.gguf", "mtp-Q8_0.gguf", "sub/m-Q8_0.gguf"]


@pytest.mark.parametrize("listing", ["tree", "revision"])
def test_a_tag_chooses_its_file(hub, listing):
    publish(hub, *FILES)
    hub.listing = listing
    expected = {
        "": "m-Q4_K_M.gguf",
        ":latest": "m-Q4_K_M.gguf",
        ":q4_k_m@main": "m-Q4_K_M.gguf",
        ":Q4_K": "m.q4_k.gguf",
        ":F16": "m-F16.gguf",
        ":Q6_K": "m_q6_k.gguf",
        ":Q2_K": "Q2_K/m.gguf",
        ":Q8_0": "sub/m-Q8_0.gguf",
        ":Q3_K_XL": "m-UD-Q3_K_XL.gguf",
        ":ud-q3_k_xl": "m-UD-Q3_K_XL.gguf",
    }
    assert {tag: chosen(hub, tag) for tag in expected} == expected


@pytest.mark.parametrize("tag", ["Q4", "K_M", "Q3_K", "Q4.K.M", "mmproj"])
def test_an_unknown_tag_lists_those_that_exist(hub, tag):
    publish(hub, "m-Q4_K_M.gguf", "m-UD-Q3_K_XL.gguf", "mmproj-F16.gguf")
    assert refusal("run", f"{SOURCE}:{tag}", env=hub.env).endswith("choose from: Q4_K_M, Q3_K_XL")
    assert not hub.downloads()


@pytest.mark.parametrize(
    "names", [["z-Q8_0.gguf", "a-Q4_0.gguf"], ["z-Q3_K_M.gguf", "a-IQ2_XS.gguf"], ["z.gguf", "a-IQ1_S.gguf"]]
)
def test_the_default_is_a_file_of_good_quality(hub, names):
    publish(hub, *names)
    hub.files["config.json"] = b'{"model_type": "llama"}'
    assert f"{SOURCE} is {names[0]}" in run(SOURCE, env=hub.env).stderr and hub.downloads() == {names[0]}


def test_the_flags_of_llama_cpp(hub):
    publish(hub, "m-Q4_K_M.gguf", "sub/m-Q8_0.gguf", "other.gguf")
    text = run(TINY_MODEL, env={}).stdout
    for flags, name in [
        (["-hf", "acme/test"], "m-Q4_K_M.gguf"),
        (["--hf-repo=acme/test:q8_0"], "sub/m-Q8_0.gguf"),
        (["-hff", "other.gguf", "-hf", "acme/test:Q8_0@main"], "other.gguf"),
    ]:
        hub.log.clear()
        assert run(*flags, env=hub.env).stdout == text and hub.downloads() == {name}
        hub.log.clear()
        assert run(*flags, "--offline", env=hub.env).stdout == text and not hub.log
    assert "-hf ORG/REPO" in refusal("run", "-hff", "other.gguf", status=2)
    assert "not both" in refusal("run", "-hf", "acme/test", "-m", TINY_MODEL, env=hub.env, status=2)


def test_a_split_set_in_a_folder(hub, tmp_path):
    ggkit("split", TINY_MODEL, tmp_path / "m-Q4_0", "--split-max-tensors", 8)
    hub.files = {f"Q4_0/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    assert run(SOURCE + ":q4_0", env=hub.env).stdout == run(TINY_MODEL, env={}).stdout
    assert len(hub.files) > 1 and hub.downloads() == set(hub.files)


@pytest.mark.parametrize("suffix", [":Q4_0", "/m-Q4_0-00001-of-00003.gguf"])
def test_merging_and_exporting_a_split_set(hub, tmp_path, suffix):
    ggkit("split", TINY_MODEL, tmp_path / "m-Q4_0", "--split-max-tensors", 8)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("m-*")}
    here = tmp_path / "here"
    here.mkdir()
    ggkit("merge", SOURCE + suffix, env=hub.env, cwd=here)
    assert [read_gguf(path).tensors for path in here.iterdir()] == [read_gguf(TINY_MODEL).tensors]
    for source, name in (SOURCE + suffix, "a.bin"), (TINY_MODEL, "b.bin"):
        ggkit("export", "--format", "ggjt3", source, here / name, env=hub.env)
    assert (here / "a.bin").read_bytes() == (here / "b.bin").read_bytes()


def test_a_name_means_the_same_offline_after_the_revision_has_moved(hub):
    publish(hub, "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-F16.gguf")
    run(SOURCE, env=hub.env)
    run(SOURCE + ":q4_k_m", env=hub.env)
    hub.commit = hub.revisions[1] = "d1" * 20
    run(SOURCE + ":Q8_0", env=hub.env)
    for tag, name in ("", "m-Q4_K_M.gguf"), (":Q4_K_M", "m-Q4_K_M.gguf"), (":q8_0", "m-Q8_0.gguf"):
        assert chosen(hub, tag, HF_HUB_OFFLINE="1") == name
    assert "HF_HUB_OFFLINE" in refusal("run", SOURCE + ":F16", env=hub.env | {"HF_HUB_OFFLINE": "1"})
    hub.token = "withdrawn"
    assert "already in the cache" in run(SOURCE, env=hub.env).stderr


def test_a_cut_off_file_in_the_cache_is_fetched_again(hub):
    publish(hub, "m-Q4_K_M.gguf")
    text = run(SOURCE, env=hub.env).stdout
    os.truncate(hub.snapshot / "m-Q4_K_M.gguf", 5000)
    assert run(SOURCE, env=hub.env).stdout == text


def test_a_mirror_that_lists_nothing(hub):
    hub.listing = None
    assert run("-hf", "acme/test", env=hub.env).stdout == run(SOURCE, env=hub.env).stdout
    publish(hub, "m-Q8_0.gguf")
    assert "name the file" in refusal("run", SOURCE + ":Q8_0", env=hub.env)
    run(SOURCE + "/m-Q8_0.gguf", env=hub.env)
    run(SOURCE + ":Q8_0", env=hub.env)


def test_a_repository_with_both_kinds(hub):
    hub.files["m-Q8_0.gguf"] = labelled("gguf")
    assert chosen(hub) == "test" and chosen(hub, ":latest") == "gguf"


# ---- Checkpoints


def conversions(tmp_path):
    return sorted((tmp_path / "cache" / "ggkit").rglob("*.gguf"))


def test_a_checkpoint_on_the_hub_is_converted_once_for_each_commit(hub, tmp_path):
    first = run(SOURCE, env=hub.env)
    [file] = conversions(tmp_path)
    assert str(file) in first.stderr and file.read_bytes() == hub.model.bytes()
    made = file.stat().st_mtime_ns
    for env, requests in ({}, 1), ({"HF_HUB_OFFLINE": "1"}, 0):
        hub.log.clear()
        again = run(SOURCE, env=hub.env | env)
        assert again.stdout == first.stdout and str(file) in again.stderr and len(hub.log) == requests
    assert file.stat().st_mtime_ns == made
    hub.new_commit()
    run(SOURCE, env=hub.env)
    assert [path.read_bytes() for path in conversions(tmp_path)] == [hub.model.bytes()]


def flip_a_weight_and_keep_the_time(model):
    path = model.folder / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        flip_a_weight_and_keep_the_time,
        lambda model: model.edit(rms_norm_eps=0.5),
        lambda model: (model.folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
    ],
)
def test_a_folder_is_converted_again_when_it_changes(hub, tmp_path, change):
    folder = hub.model.folder
    run(folder, env=hub.env)
    before = conversions(tmp_path)[0].read_bytes()
    (folder / "notes.txt").write_text("unread")
    assert "converting" not in run(f"{folder}/../{folder.name}/", env=hub.env).stderr
    change(hub.model)
    run(folder, env=hub.env)
    [file] = conversions(tmp_path)
    ggkit("convert", folder, hub.out)
    assert before != file.read_bytes() == hub.out.read_bytes()


def test_two_at_once_convert_once_and_a_cut_off_file_is_replaced(hub, tmp_path):
    text = run(hub.model.folder, env=hub.env).stdout
    [file] = conversions(tmp_path)
    os.truncate(file, 5000)
    with (file.parent / ".lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        command = [GGKIT, "run", hub.model.folder, *map(str, GREEDY)]
        pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace")
        processes = [subprocess.Popen(command, env=os.environ | hub.env, **pipes) for _ in range(3)]
        assert all("waiting for another program" in process.stderr.readline() for process in processes)
        processes[2].terminate()
        assert "interrupted" in processes.pop().communicate()[1]
    results = [process.communicate() for process in processes]
    assert [out for out, _ in results] == [text, text] and sum("converting it once" in err for _, err in results) == 1


def test_a_cache_that_cannot_be_made(hub):
    hub.out.write_text("")
    assert "XDG_CACHE_HOME" in refusal("run", hub.model.folder, env={"XDG_CACHE_HOME": str(hub.out)})


def test_tokenizing_fetches_no_weights(hub):
    hub.model.convert()
    assert ggkit("tokenize", SOURCE, "a b", env=hub.env).stdout == ggkit("tokenize", hub.model.out, "a b").stdout
    assert "model.safetensors" not in hub.downloads()
    run(SOURCE, env=hub.env)


# ---- Ollama


class Store:
    def __init__(self, folder):
        self.folder, self.env = folder, {"OLLAMA_MODELS": str(folder)}
        (folder / "blobs").mkdir(parents=True)

    def layer(self, kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (self.folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        return dict(mediaType=f"application/vnd.ollama.image.{kind}", digest=f"sha256:{digest}", size=len(data))

    def add(self, *layers, place="manifests/registry.ollama.ai/library/tiny/latest", **fields):
        (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / place).write_text(json.dumps(dict(schemaVersion=2, layers=layers, **fields)))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / ".ollama" / "models")


def test_the_names_of_ollama(store, tmp_path):
    places = {
        "manifests/registry.ollama.ai/library/tiny/latest": ["tiny", "Tiny:LATEST", "registry.ollama.ai/library/tiny"],
        "manifests/registry.ollama.ai/library/tiny/1b": ["tiny:1b", "library/tiny:1b"],
        "manifests/registry.ollama.ai/me/tiny/latest": ["me/tiny"],
        "manifests/hf.co/org/repo/Q4_0": ["hf.co/org/repo:q4_0"],
        "manifests/registry.ollama.ai/library/new/latest": [],
        "manifests-v2/ollama.com/library/new/latest": ["new"],
        "manifests-v2/host%3A5000/me/tiny/latest": ["host:5000/me/tiny"],
    }
    for place in places:
        store.add(store.layer("model", labelled(place)), place=place)
    for place, names in places.items():
        for name in names:
            assert ggkit("inspect", f"ollama:{name}", "--get", "general.name", env=store.env).stdout.strip() == place
    ggkit("inspect", "ollama:tiny", env={"OLLAMA_MODELS": "", "HOME": str(tmp_path)})
    for name in "other", "tiny:2b", "", "../library/tiny":
        listed = refusal("run", f"ollama:{name}", env=store.env).split("choose from: ")[1].split(", ")
        assert len(listed) == 6 and {"tiny:1b", "me/tiny:latest", "hf.co/org/repo:Q4_0"} < set(listed)


def test_a_list_of_manifests(store):
    child = dict(layers=[store.layer("model", TINY_MODEL.read_bytes())])
    store.add(manifests=[dict(digest="sha256:" + "0" * 64), store.layer("", json.dumps(child).encode())])
    run("ollama:tiny", env=store.env)


def test_layers_that_change_the_answer_are_named(store):
    extras = dict(system=b"Be brief.", params=b'{"temperature":0.1}', template=b"{{ .Prompt }}", new=b"b")
    layers = {kind: store.layer(kind, data) for kind, data in (extras | dict(license=b"MIT")).items()}
    config = store.layer("", b'{"renderer": "qwen3-coder"}')
    store.add(*layers.values(), store.layer("model", TINY_MODEL.read_bytes()), config=config)
    notes = [line for line in run("ollama:tiny", env=store.env).stderr.splitlines() if "note: ollama:" in line]
    words = ["-sys: Be brief.", '"temperature":0.1', "Go template", layers["new"]["digest"][7:], "qwen3"]
    assert all(word in note for word, note in zip(words, notes, strict=True))


def test_a_model_with_an_adapter_is_refused_with_the_command_that_merges_it(tmp_path):
    store, base, adapter = Store(tmp_path / "Ann's store"), tmp_path / "base.gguf", tmp_path / "adapter.gguf"
    ggkit("migrate", DATA / "legacy/small-ggjt1-q4_0.bin", base, "--no-trial")
    ggkit("migrate", DATA / "legacy/small-ggla.bin", adapter, "--base", base)
    store.add(store.layer("adapter", adapter.read_bytes()), store.layer("model", base.read_bytes()))
    message = refusal("run", "ollama:tiny", *GREEDY, env=store.env)
    assert "LoRA adapter" in message and refusal("quantize", "ollama:tiny", "COPY", env=store.env) == message
    ggkit(*shlex.split(message.split("with: ggkit ")[1]), env=store.env, cwd=tmp_path)
    for name, *options in [["direct.gguf", "--lora", adapter], ["bare.gguf"]]:
        ggkit("quantize", base, tmp_path / name, "Q8_0", "--allow-requantize", *options)
    merged, direct, bare = (read_gguf(tmp_path / f"{name}.gguf").tensors for name in ["merged", "direct", "bare"])
    assert merged == direct != bare


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda layer: [layer | dict(digest="sha256:../../" + "a" * 58)], "for a SHA-256 digest"),
        (lambda layer: [layer, dict(mediaType="application/vnd.ollama.image.system", digest="../x")], "SHA-256"),
        (lambda layer: [layer | dict(digest="sha256:" + "a" * 64)], "is missing"),
        (lambda layer: [layer | dict(size=5)], "not the manifest's 5"),
        (lambda layer: [layer, layer], "several layers"),
        (lambda layer: [None], "no GGUF weights"),
    ],
)
def test_a_faulty_manifest(store, change, cause):
    assert "set OLLAMA_MODELS" in refusal("run", "ollama:tiny", env=store.env)
    store.add(*change(store.layer("model", TINY_MODEL.read_bytes())))
    assert cause in refusal("run", "ollama:tiny", env=store.env)


# ---- Every command


@pytest.mark.parametrize("kind", ["ollama", "gguf", "checkpoint"])
def test_every_command_takes_a_name_and_writes_to_the_current_folder(hub, store, tmp_path, kind):
    name, stem = dict(ollama=("ollama:tiny", "tiny"), gguf=(SOURCE + ":F16", "test"), checkpoint=(SOURCE, "test"))[kind]
    model = hub.model.bytes()
    store.add(store.layer("model", model))
    if kind == "gguf":
        hub.files = {"m-F16.gguf": model}
    here, text = tmp_path / "here", tmp_path / "text.txt"
    here.mkdir()
    text.write_text("a b c d " * 40)
    before, corpus = contents(store.folder), ["-f", text, "-c", 16, "--chunks", 2]
    for command, *rest in [
        ["run", *GREEDY],
        ["chat", "--chat-template", "chatml", "-n", 1],
        ["perplexity", *corpus],
        ["bench", "-p", 2, "-n", 0],
        ["tokenize", "a"],
        ["inspect"],
        ["verify"],
        ["hash"],
        ["quantize", "Q8_0"],
        ["imatrix", *corpus],
        ["compare", name],
        ["split", "--split-max-tensors", 12],
        ["edit", "-o", "edited.gguf", "--set", "general.name=x"],
        ["migrate", "copy.gguf"],
    ]:
        ggkit(command, name, *rest, env=hub.env | store.env, cwd=here)
    ggkit("selftest", "-m", name, "--device", "cpu", "--only", "model:", env=hub.env | store.env)
    assert (here / f"{stem}-Q8_0.gguf").exists() and len(list(here.glob(f"{stem}*-of-00002.gguf"))) == 2
    assert len(list(here.iterdir())) == 6 and contents(store.folder) == before


def test_nothing_is_written_in_a_cache_or_store(hub, store, tmp_path):
    store.add(store.layer("model", TINY_MODEL.read_bytes()))
    run(SOURCE, env=hub.env)
    publish(hub, "m.gguf")
    run(SOURCE + "/m.gguf", env=hub.env)
    here, folders = tmp_path / "here", [store.folder, hub.home, tmp_path / "cache"]
    here.mkdir()
    before, options = [contents(folder) for folder in folders], dict(env=hub.env | store.env, cwd=here)
    assert "-o" in refusal("edit", "ollama:tiny", "--set", "general.name=x", status=2, **options)
    for i, file in enumerate([*(store.folder / "blobs").iterdir(), hub.snapshot / "m.gguf", *conversions(tmp_path)]):
        (tmp_path / f"link{i}").symlink_to(file)
        for path in file, tmp_path / f"link{i}":
            assert "-o" in refusal("edit", path, "--set", "general.name=x", status=2, **options)
        for command in ["quantize", TINY_MODEL, file.parent / "x.gguf", "COPY"], ["split", file, file.parent / "x"]:
            assert "name an output outside it" in refusal(*command, **options)
        assert "outside it" in refusal("edit", TINY_MODEL, "-o", file, "--force", **options)
        ggkit("quantize", file, "COPY", **options)
    assert len(list(here.iterdir())) == 3 and [contents(folder) for folder in folders] == before


@pytest.mark.parametrize("name", ["hf:acme/test", "ollama:tiny"])
def test_a_path_wins_over_a_name(hub, store, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(TINY_MODEL.read_bytes())
    options = dict(env=hub.env | store.env, cwd=tmp_path)
    ggkit("edit", name, "--set", "general.name=string:local", **options)
    ggkit("run", name, *GREEDY, **options)
    assert ggkit("inspect", name, "--get", "general.name", **options).stdout == "local\n" and not hub.log
