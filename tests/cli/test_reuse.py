"""Drafts, the prompt cache and the q8_0 cache. unit/test_families.c tries the first two with every architecture."""

import json
import re

import numpy as np
import pytest
from quantize_models import tensor
from support import DATA, TINY_MODEL, Gguf, Tensor, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
VERSE = "KING:\nWhat news, my lord, from the far north?\n\nQUEEN:\nNone that is good.\n\n"
SAMPLERS = ["--temp 0", "--temp 0.3 -s 4 --repeat-penalty 1.05", "--mirostat 2 --mirostat-ent 0.5 -s 9"]


def run(*flags, prompt=VERSE * 2, model=TINY_MODEL, count=40):
    return ggkit("run", model, "-p", prompt, "-n", count, "--ignore-eos", "-s", 1, "-t", 1, *flags)


def restored(result):
    return int(re.search(r"(\d+) more from the prompt cache", result.stderr)[1])


def altered(folder):
    """The same model but for one bit of one weight, under the same name."""
    model = read_gguf(TINY_MODEL)
    old = model.tensors["blk.0.ffn_down.weight"]
    model.tensors["blk.0.ffn_down.weight"] = Tensor(old.type, old.shape, old.data[:-1] + bytes([old.data[-1] ^ 1]))
    return model.write(folder / TINY_MODEL.name)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_drafts_leave_the_text_as_it_is(sampler):
    """The prompt ends as the model went on from it before, and the context is short enough to shift."""
    prompt = run("--temp", 0, prompt="KING:", count=30).stdout
    flags = [*sampler.split(), "-c", 96]
    plain, *others = (
        run(*flags, *how, prompt=f"{prompt}\n\n{prompt[:40]}", count=150)
        for how in (["--no-draft"], [], ["--draft-max", 2], ["-md", TINY_MODEL], ["-b", 3])
    )
    assert "drafts" not in plain.stderr and "older text was forgotten" in plain.stderr
    assert [other.stdout for other in others] == [plain.stdout] * len(others)


def test_a_repetition_is_drafted():
    result = run("--temp", 0, "-l", "300+1000", prompt="a", count=200)
    drafted, accepted = map(int, re.search(r"drafts +(\d+) tokens +(\d+) accepted", result.stderr).groups())
    assert drafted == accepted > 0


def test_drafts_take_the_flags_of_llama_cpp():
    flags = ["--spec-draft-model", TINY_MODEL, "-ngld", 99, "-td", 2, "-cd", 512, "--spec-type", "draft-simple"]
    result = run(*flags, "--spec-draft-n-max", 128, "--spec-draft-n-min", 2, "--spec-default")
    assert result.stdout == run("--no-draft").stdout and result.stderr.count("has no effect") == 5
    assert "drafts" not in run("--temp", 0, "-l", "300+1000", "--spec-draft-n-max", 0, prompt="a").stderr


def test_a_draft_model_needs_the_same_vocabulary(tmp_path):
    model = read_gguf(TINY_MODEL)
    tokens = model.values["tokenizer.ggml.tokens"]
    other = model.set("tokenizer.ggml.tokens", tokens[:259] + tokens[:258:-1], "string[]").write(tmp_path / "o.gguf")
    assert "vocabulary is not that of" in refusal("run", TINY_MODEL, "a", "-n", 1, "-md", other)


def test_a_prompt_cache_gives_the_same_text(tmp_path):
    path = tmp_path / "my prompt.cache"
    length = len(ggkit("tokenize", TINY_MODEL, "-p", VERSE * 2, "--ids").stdout.split())
    first, saved = run("--prompt-cache", path), path.stat()
    again = run("--prompt-cache", path)
    assert (restored(first), restored(again)) == (0, length - 1)
    assert first.stdout == again.stdout == run().stdout
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (saved.st_ino, saved.st_mtime_ns)
    assert VERSE * 2 + run("--prompt-cache", path, prompt="").stdout == first.stdout

    for prompt, flags in [(VERSE + "DUKE:", []), (VERSE * 3, []), (VERSE, ["-c", 64, "-b", 7])]:
        result = run("--prompt-cache", path, "--prompt-cache-ro", *flags, prompt=prompt)
        assert 20 < restored(result) < length and result.stdout == run(*flags, prompt=prompt).stdout
    assert path.stat().st_mtime_ns == saved.st_mtime_ns

    for flags in (["-ctk", "q8_0"], ["--device", "scalar"]):
        result = run("--prompt-cache", path, *flags)
        assert restored(result) == 0 and result.stdout == run(*flags).stdout


def test_a_prompt_cache_may_hold_the_reply_or_be_made_without_one(tmp_path):
    path = tmp_path / "cache"
    path.touch()
    flags = ["--prompt-cache", path, "--temp", 0, "-ctk", "q8_0", "-ctv", "q8_0"]
    run(*flags, count=0)
    first = run(*flags, "--prompt-cache-all", count=10)
    second = run(*flags, prompt="", count=10)
    assert restored(second) == restored(first) + 10 > 50
    assert first.stdout + second.stdout == run(*flags[2:], count=20).stdout


def test_chat_uses_a_prompt_cache(tmp_path):
    args = ["chat", TINY_MODEL, "--chat-template", "chatml", "-sys", VERSE, "-n", 9, "-s", 1]
    ggkit(*args, "--prompt-cache", tmp_path / "cache", input="Hello\n")
    result = ggkit(*args, "--prompt-cache", tmp_path / "cache", input="Who?\nWhy?\n")
    assert restored(result) > 30 and result.stdout == ggkit(*args, input="Who?\nWhy?\n").stdout


def test_a_foreign_or_damaged_prompt_cache_is_refused_and_kept(tmp_path):
    path = tmp_path / "cache"
    run("--prompt-cache", path)
    whole = path.read_bytes()

    def refuse(content, *flags, model=TINY_MODEL):
        path.write_bytes(content)
        message = refusal("run", model, VERSE, "-n", 1, "--prompt-cache", path, *flags)
        assert path.read_bytes() == content and str(path) in message
        return message

    assert "another model" in refuse(whole, model=altered(tmp_path))
    assert "another model" in refuse(whole, "--rope-freq-base", 500)
    for at in (4, 9, 17, 25, 29, 33, 45, len(whole) // 2, len(whole) - 1):
        assert "damaged" in refuse(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        assert "damaged" in refuse(whole[:at])
    assert "not one of ggkit's prompt caches" in refuse(b"My only notes.\n")
    assert "not one of ggkit's prompt caches" in refuse(TINY_MODEL.read_bytes())
    assert "absent" in refusal("run", TINY_MODEL, "a", "--prompt-cache", tmp_path / "absent" / "cache")
    assert "--prompt-cache FILE" in refusal("run", TINY_MODEL, "a", "--prompt-cache-all", status=2)


def test_a_prompt_cache_knows_every_factor_of_an_adapter_and_its_place(tmp_path):
    model = read_gguf(TINY_MODEL).set("llama.expert_count", 2, "u32").set("llama.expert_used_count", 2, "u32")
    for layer in range(2):
        model.tensors[f"blk.{layer}.ffn_gate_inp.weight"] = tensor(np.zeros((2, 128)))
        for role in ("gate", "up", "down"):
            one = model.tensors.pop(f"blk.{layer}.ffn_{role}.weight")
            model.tensors[f"blk.{layer}.ffn_{role}_exps.weight"] = Tensor(one.type, (*one.shape, 2), one.data * 2)
    model = model.write(tmp_path / "experts.gguf")

    def adapted(layer, second_expert):
        adapter = Gguf().set("general.architecture", "llama", "string").set("general.type", "adapter", "string")
        adapter.set("adapter.type", "lora", "string").set("adapter.lora.alpha", 1, "f32")
        name = f"blk.{layer}.ffn_up_exps.weight"
        adapter.tensors[f"{name}.lora_a"] = tensor(np.full((2, 1, 128), 0.1))
        adapter.tensors[f"{name}.lora_b"] = tensor([np.full((384, 1), 0.1), np.full((384, 1), second_expert)])
        return ["--prompt-cache", tmp_path / "cache", "--lora", adapter.write(tmp_path / "lora.gguf")]

    first, again = (run(*adapted(0, 0.1), model=model) for _ in range(2))
    assert restored(again) > 50
    assert first.stdout == again.stdout == run(*adapted(0, 0.1)[2:], "--no-draft", model=model).stdout
    for other in [(0, 0.2), (1, 0.1)]:
        assert "other adapters" in refusal("run", model, VERSE, "-n", 1, *adapted(*other))


def test_a_q8_0_cache_is_smaller_and_nearly_as_exact():
    def measure(*flags):
        result = ggkit("perplexity", TINY_MODEL, "-f", TEXT, "-c", 128, "--chunks", 2, "--json", *flags)
        return json.loads(result.stdout)["perplexity"], float(re.search(r"([\d.]+) KiB of cache", result.stderr)[1])

    (exact, size), keys, both = measure(), measure("-ctk", "q8_0"), measure("-ctk", "Q8_0", "--cache-type-v", "q8_0")
    assert len({exact, keys[0], both[0]}) == 3 and both[0] == pytest.approx(exact, rel=0.005)
    assert (keys[1] / size, both[1] / size) == pytest.approx((49 / 64, 34 / 64), rel=0.01)
    assert measure("-ctk", "q4_0") == keys
    assert "'q9'" in refusal("run", TINY_MODEL, "a", "-ctv", "q9", status=2)


def test_a_large_key_bias_costs_the_cache_nothing(tmp_path):
    def perplexity(model):
        flags = ["-f", TEXT, "-c", 32, "--chunks", 2, "--json", "-ctk", "q8_0"]
        return json.loads(ggkit("perplexity", model, *flags).stdout)["perplexity"]

    ggkit("convert", DATA / "convert" / "models" / "gpt2", plain := tmp_path / "plain.gguf")
    model = read_gguf(plain)
    bias = model.tensors["blk.0.attn_qkv.bias"]
    bias.data = (np.frombuffer(bias.data, "<f4").reshape(3, -1) + np.float32([[0], [1000], [0]])).tobytes()
    assert perplexity(model.write(tmp_path / "biased.gguf")) == perplexity(plain)
