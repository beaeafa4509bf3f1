"""Every writing command, with each of its allocations failing, each write failing, and a kill at each write."""

import itertools
import shutil
import signal
import subprocess

import pytest
from fuzz.seeds import adapters, micro_gguf, old_files
from quantize_models import outline, tensor
from support import BUILD, DATA, GGKIT, TINY_MODEL, ggkit, read_gguf

FAULTS = BUILD / "tests" / "faults.so"
pytestmark = pytest.mark.skipif(not FAULTS.exists(), reason="this build cannot have faults preloaded")

COMMANDS = {
    "migrate": "migrate {0}/llama.bin out",
    "migrate-family": "migrate {0}/neox.bin out",
    "migrate-adapter": "migrate {0}/adapter.bin out --base {0}/tiny.gguf",
    "export": "export --format ggjt3 {0}/migrated.gguf out",
    "convert": f"convert {DATA}/convert/models/qwen2 out",
    "convert-adapter": f"convert {DATA}/adapters/qwen2+output out --base {{0}}/qwen2.gguf --metadata {{0}}/about.json",
    "quantize-set": "quantize {0}/micro.gguf . Q8_0,F16 --allow-requantize",
    "quantize": "quantize {0}/micro.gguf out Q8_0 --allow-requantize",
    "quantize-again": "quantize {0}/huge.gguf out F16 --tensor-type (attn|ffn)_q=q8_0",
    "imatrix": "imatrix -m {0}/micro.gguf -f {0}/text -c 8 --chunks 1 -o out",
    "imatrix-own": "imatrix {0}/micro.gguf --self-calibrate -c 8 --chunks 2 --in-file {0}/imatrix.gguf -o out",
    "edit": "edit {0}/micro.gguf --set general.name=string:x -o out",
    "split": "split {0}/micro.gguf out --split-max-tensors 8",
    "merge": "merge {0}/micro-00001-of-00002.gguf out",
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    old = list(old_files())
    for name, content in {"llama.bin": old[2], "neox.bin": old[5], "adapter.bin": next(adapters())}.items():
        (folder / name).write_bytes(content)
    (folder / "text").write_text("ab a b " * 20)
    shutil.copy(TINY_MODEL, folder / "tiny.gguf")
    micro_gguf("llama", "llama", "Q4_0").write(folder / "micro.gguf")
    huge = outline(1, columns=32, kinds=["attn_q"])
    huge.tensors["blk.0.attn_q.weight"] = tensor([[1e9] * 32] * 2)
    huge.write(folder / "huge.gguf")
    ggkit("convert", DATA / "convert/models/qwen2", folder / "qwen2.gguf", "--vocab-only")
    (folder / "about.json").write_text('{"general.tags": ["a"], "general.base_models": ["a/b"]}')
    ggkit("split", folder / "micro.gguf", "--split-max-tensors", 8)
    ggkit("imatrix", "micro.gguf", "-f", "text", "-c", 8, cwd=folder)
    ggkit("migrate", folder / "llama.bin", folder / "migrated.gguf")
    return folder


def faulty_runs(words, fault, folder, mark, prepare, **env):
    """Yields the result with the first call failing, then the second, and so on to the last."""
    for number in itertools.count(1):
        prepare()
        mark.unlink(missing_ok=True)
        env |= {"LD_PRELOAD": str(FAULTS), "FAULT": f"{fault}:{number}", "FAULT_MARK": str(mark)}
        result = ggkit(*words, "-t", 1, status=None, cwd=folder, env=env)
        if not mark.exists():
            assert result.returncode == 0 and number > 3, result.stderr
            return
        assert result.returncode in ([-signal.SIGKILL] if fault == "kill" else [0, 1]), f"{number}: {result.stderr}"
        assert (result.stderr.count("ggkit: ") == 1) == (result.returncode == 1), f"{number}: {result.stderr}"
        yield result


@pytest.mark.parametrize("fault", ["alloc", "write", "kill", "kill without nameless files"])
@pytest.mark.parametrize("command", COMMANDS)
def test_each_output_is_the_old_one_or_the_whole_new_one(command, fault, inputs, tmp_path):
    words = [word.replace("{0}", str(inputs)) for word in COMMANDS[command].split()] + ["--force"]
    folder = tmp_path / "work"
    folder.mkdir()
    ggkit(*words, cwd=folder)
    new, before = contents(folder), contents(inputs)

    def put_old_outputs():
        for name in new:
            (folder / name).write_bytes(b"old")

    env = {"FAULT_NO_TMPFILE": "1"} if "nameless" in fault else {}
    for result in faulty_runs(words, fault.split()[0], folder, tmp_path / "mark", put_old_outputs, **env):
        now = contents(folder)
        # A late failure leaves a change of shards for the next command to finish, as test_safety.py shows.
        allowed_old = result.returncode != 0
        allowed_new = result.returncode != 1 or len(new) > 1
        for name, whole in new.items():
            assert (allowed_old and now[name] == b"old") or (allowed_new and now[name][4:] == whole[4:]), result.stderr
        assert len(now) <= len(new) * (2 if fault.startswith("kill") or len(new) > 1 else 1)
    assert contents(folder) == new
    assert contents(inputs) == before


@pytest.mark.parametrize("fault", ["alloc", "write", "kill"])
@pytest.mark.parametrize("name", ["fits", "does not fit" * 1000], ids=["in place", "rewritten"])
def test_an_edit_leaves_the_old_metadata_or_the_new(name, fault, inputs, tmp_path):
    model = tmp_path / "work" / "model.gguf"
    model.parent.mkdir()
    ggkit("edit", inputs / "micro.gguf", "--set", "general.name=string:old", "-o", model)
    old, tensors = model.read_bytes(), read_gguf(model).tensors
    seen = set()
    words = ["edit", model, "--set", f"general.name={name}"]
    for result in faulty_runs(words, fault, model.parent, tmp_path / "mark", lambda: model.write_bytes(old)):
        seen.add(model.read_bytes()[:4])
        assert "changed since" not in ggkit("verify", model).stdout
        value = ggkit("inspect", model, "--get", "general.name").stdout
        assert value == name + "\n" or (value == "old\n" and result.returncode != 0)
        ggkit("edit", model, "--set", "general.name=next")
        assert read_gguf(model).tensors == tensors
    assert seen == ({b"GGUF", b"GGUJ"} if name == "fits" and fault != "alloc" else {b"GGUF"})
    assert list(contents(model.parent)) == [model.name]


@pytest.mark.parametrize("fault", ["alloc", "write", "kill"])
def test_a_prompt_cache_is_the_old_one_or_the_whole_new_one(fault, inputs, tmp_path):
    cache, model = tmp_path / "work" / "cache", inputs / "micro.gguf"
    cache.parent.mkdir()
    words = ["run", model, "-n", 3, "--temp", 0, "--ignore-eos", "--prompt-cache", cache, "-md", model, "-p"]
    ggkit(*words, "ab a")
    old = cache.read_bytes()
    words.append("ab ab")
    text, new = ggkit(*words).stdout, cache.read_bytes()
    assert new != old
    for result in faulty_runs(words, fault, cache.parent, tmp_path / "mark", lambda: cache.write_bytes(old)):
        assert cache.read_bytes() in ([old, new] if result.returncode else [new]), result.stderr
        assert result.returncode or result.stdout == text
    assert list(contents(cache.parent)) == [cache.name]


@pytest.mark.parametrize(
    "constraint",
    [["--grammar", 'root ::= [ab]{3} x\nx ::= "a" !<s>'], ["-j", '{"items": {"const": "a"}, "maxItems": 1}']],
    ids=["grammar", "schema"],
)
def test_a_constrained_reply_is_the_same_or_an_error(constraint, tmp_path):
    words = ["run", TINY_MODEL, "a", "-c", 16, "-n", 6, "--temp", 0, *constraint]
    text = ggkit(*words).stdout
    for result in faulty_runs(words, "alloc", tmp_path, tmp_path / "mark", lambda: None):
        assert result.returncode or result.stdout == text, result.stderr


def test_a_mapped_file_that_shrinks_ends_in_a_message(tmp_path):
    model = shutil.copy(TINY_MODEL, tmp_path / "model.gguf")
    command = [GGKIT, "run", model, "The", "-n", "-1", "--ignore-eos", "-t", "1"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(20)
        model.write_bytes(b"")
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and b"shrank" in errors
