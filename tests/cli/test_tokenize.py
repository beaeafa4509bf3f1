"""The tokenizers, against the ids that tokenizers and sentencepiece give (tests/data/text/make.py)."""

import json
import os
import random
from itertools import pairwise
from pathlib import Path

import pytest
from support import DATA, TINY_MODEL, Gguf, ggkit, read_gguf, refusal

FIXTURE = json.loads((DATA / "text" / "tokenizers.json").read_text())
TEXTS, BPE, CHECKPOINTS = FIXTURE["texts"], FIXTURE["bpe"], FIXTURE["checkpoints"]
NORMAL, CONTROL, ADDED = 1, 3, 4
CUT = "<|cut|>"


def vocabulary(model, tokens, types, extra, **keys):
    """`extra` maps further tokens to their types. The last token is always CUT."""
    extra = {**extra, CUT: CONTROL}
    file = Gguf().set("tokenizer.ggml.model", model, "string")
    file.set("tokenizer.ggml.tokens", [*tokens, *extra], "string[]")
    file.set("tokenizer.ggml.token_type", [*types, *extra.values()], "i32[]")
    for key, (value, type) in keys.items():
        file.set(f"tokenizer.ggml.{key}", value, type)
    return file


def bpe(path, pre="gpt-2", extra=None, **keys):
    keys |= {"merges": (BPE["merges"], "string[]")} | ({"pre": (pre, "string")} if pre else {})
    return vocabulary("gpt2", BPE["tokens"], [NORMAL] * len(BPE["tokens"]), extra or {}, **keys).write(path / "v.gguf")


def pieces(path, name):
    v = FIXTURE["pieces"][name]
    return vocabulary(
        v["model"],
        v["tokens"],
        v["types"],
        {},
        scores=([*v["scores"], 0], "f32[]"),
        unknown_token_id=(0, "u32"),
        add_space_prefix=(v["prefix"], "bool"),
        remove_extra_whitespaces=(v["squeeze"], "bool"),
    ).write(path / "v.gguf")


def encode(model, text, *flags):
    data = text if isinstance(text, bytes) else text.encode()
    return json.loads(ggkit("tokenize", model, "--stdin", "--ids", "--no-bos", *flags, input=data, text=False).stdout)


def decode(model, ids, *flags):
    return ggkit("tokenize", model, "--stdin", "--decode", *flags, input=str(ids).encode(), text=False).stdout


def assert_encodes(model, texts, expected, cut):
    """One run takes all the texts, twice, since a word met again is copied and not encoded."""
    assert encode(model, CUT.join([*texts, *texts, ""]), "--special") == [
        i for ids in expected * 2 for i in [*ids, cut]
    ]


@pytest.mark.parametrize("names", BPE["ids"])
def test_byte_level_bpe(names, tmp_path):
    for pre in names.split() + [None] * (names == "default"):
        assert_encodes(bpe(tmp_path, pre), TEXTS, BPE["ids"][names], len(BPE["tokens"]))


@pytest.mark.parametrize("name", FIXTURE["pieces"])
def test_sentencepiece(name, tmp_path):
    v = FIXTURE["pieces"][name]
    assert_encodes(pieces(tmp_path, name), TEXTS, v["ids"], len(v["tokens"]))


def converted(path, files, **config):
    """A file with only the tokenizer of a checkpoint that has these files."""
    for name, content in (files | {"config.json": config}).items():
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    model = bpe(path)
    ggkit("edit", model, "--tokenizer-from", path)
    return model


def assert_like_checkpoint(model, name):
    for text, ids in zip(TEXTS + FIXTURE["odd_texts"], CHECKPOINTS[name]["ids"], strict=True):
        result = ggkit("tokenize", model, "--stdin", "--ids", "--special", input=text.encode(), text=False)
        assert json.loads(result.stdout) == ids, text


def test_gemma4(tmp_path):
    model = converted(tmp_path, {"tokenizer.json": CHECKPOINTS["gemma4"]["json"]}, model_type="gemma4_text")
    assert read_gguf(model).values["tokenizer.ggml.model"] == "gemma4"
    assert_like_checkpoint(model, "gemma4")
    text = "".join(TEXTS).encode() + b"\xff<|channel>"
    assert decode(model, encode(model, text + b"<turn|>", "--special")) == text


@pytest.mark.parametrize("name", ["uncased", "cased", "accented"])
def test_wordpiece(name, tmp_path):
    assert_like_checkpoint(converted(tmp_path, {"tokenizer.json": CHECKPOINTS[name]["json"]}), name)


@pytest.mark.parametrize(("name", "settings"), [("uncased", {}), ("cased", {"do_lower_case": False})])
def test_wordpiece_from_vocab_txt(name, settings, tmp_path):
    ids = CHECKPOINTS[name]["json"]["model"]["vocab"]
    lines = "".join(token + "\r\n" for token in sorted(ids, key=ids.get))
    model = converted(tmp_path, {"vocab.txt": lines, "tokenizer_config.json": settings})
    assert_like_checkpoint(model, name)
    assert decode(model, encode(model, "the  ferry\tdock")) == b"the ferry dock"


def test_phi3_strips_after_special_tokens_unless_the_file_says_otherwise(tmp_path):
    model = (
        read_gguf(pieces(tmp_path, "llama")).set("general.name", "My Phi-3 mini", "string").write(tmp_path / "p.gguf")
    )
    assert encode(model, CUT + " \n x", "--special") == encode(model, CUT + "x", "--special")
    assert encode(model, "<s> x", "--special") != encode(model, "<s>x", "--special")
    model = with_keys(model, rstrip_ids=[])
    assert encode(model, CUT + " x", "--special") != encode(model, CUT + "x", "--special")


def test_public_vectors(shared):
    """GGKIT_VECTORS may name the `models` folder of llama.cpp, which has more sets."""
    inputs = sorted(Path(os.environ.get("GGKIT_VECTORS", shared / "vectors")).glob("*.gguf.inp"))
    assert inputs
    separator = b"\n__ggml_vocab_test__\n"
    for path in inputs:
        model, texts = path.with_suffix(""), path.read_bytes().removesuffix(separator).split(separator)
        lines = path.with_suffix(".out").read_text().split("\n")[:-1]
        assert [encode(model, text) for text in texts] == [list(map(int, line.split())) for line in lines], path.name


@pytest.mark.parametrize("kind", ["gpt-2", "qwen2", "falcon", "gpt-4o", "llama", "across-words"])
def test_any_bytes_come_back(kind, tmp_path):
    model = pieces(tmp_path, kind) if kind in FIXTURE["pieces"] else bpe(tmp_path, kind)
    rng = random.Random(5)
    source = "".join(TEXTS).encode() + CUT.encode() + bytes(range(256)) + b"\xed\xa0\x80\xf4\x90\x80\x80\xc0\xaf"
    text = b" " + b"".join(source[at : at + rng.randrange(9)] for at in rng.choices(range(len(source)), k=3000))
    assert decode(model, encode(model, text)) == text
    assert (
        decode(model, encode(model, text + CUT.encode() + text, "--special"), "--special") == text + CUT.encode() + text
    )


@pytest.mark.parametrize(
    "kind", ["gpt-2", "gpt-4o", "tiny_aya", "afmoe", "deepseek-llm", "exaone-moe", "kimi-k2", "llama", "replit"]
)
def test_long_runs_do_not_take_quadratic_time(kind, tmp_path):
    """Quadratic time would be minutes, and so fail by the timeout."""
    model = pieces(tmp_path, kind) if kind in FIXTURE["pieces"] else bpe(tmp_path, kind)
    text = "".join(unit * 100_000 + "." for unit in ["ab", "A", " ", "\n ", "7", "<|"])
    assert int(ggkit("tokenize", model, "--stdin", "--count", input=text, timeout=60).stdout) > 100_000


@pytest.mark.parametrize("length", [700, 701, 702])
def test_the_end_of_a_long_word_can_decide_its_start(length, tmp_path):
    """Each pair of neighbours outranks the one to its left, so pairs form from the right, however far that is."""
    letters = [chr(0x4E00 + i) for i in range(length)]
    tokens = letters + [a + b for a, b in pairwise(letters)]
    keys = {"scores": ([*range(len(tokens) + 1)], "f32[]"), "add_space_prefix": (False, "bool")}
    model = vocabulary("llama", tokens, [NORMAL] * len(tokens), {}, **keys).write(tmp_path / "v.gguf")
    assert encode(model, "".join(letters)) == [0] * (length % 2) + [*range(length + length % 2, len(tokens), 2)]


def test_special_tokens(tmp_path):
    extra = {"<a>": CONTROL, "<a>b": ADDED, "   ": ADDED, "    ": ADDED, "<|im_end|>": NORMAL, "<s>": ADDED}
    control, tag, three, four, end, start = range(len(BPE["tokens"]), len(BPE["tokens"]) + 6)
    model = bpe(tmp_path, extra=extra, bos_token_id=(start, "u32"))
    x = encode(model, "x")
    assert encode(model, "x<a>b       x") == [*x, tag, four, three, *x]
    assert encode(model, "<a><a>bx<|im_end|>", "--special") == [control, tag, *x, end]
    assert max(encode(model, "<a><|im_end|><s>")) < control
    assert decode(model, [control, tag, three, end]) == b"<a>b   "


def with_keys(path, **keys):
    """Adds keys of ours to a file."""
    file = read_gguf(path)
    for key, value in keys.items():
        file.set(f"ggkit.tokenizer.{key}", value, "bool" if isinstance(value, bool) else "i32[]")
    return file.write(path)


def test_normalizing_keeps_invalid_bytes(tmp_path):
    model = bpe(tmp_path, **{"normalizer.nfc": (True, "bool")})
    text = b"e\xcc\x81\xff\xcc\x81\0\xcce\xcc\x81\xe1"
    assert decode(model, encode(model, text)) == text.replace(b"e\xcc\x81", "\u00e9".encode())


def test_normalizing_and_stripping_take_linear_time(tmp_path):
    line = len(BPE["tokens"])
    model = with_keys(bpe(tmp_path, extra={"\n": ADDED}), nfkc=True, lstrip_ids=[line], rstrip_ids=[line])
    text = "a" + "\u0301\u0323" * 200_000 + "\u0f73" * 200_000 + " \n" * 200_000
    assert int(ggkit("tokenize", model, "--stdin", "--count", input=text, timeout=60).stdout) > 200_000


def test_faulty_tokenizer_keys(tmp_path):
    def cause(key, value, type):
        return refusal("tokenize", bpe(tmp_path, **{key: (value, type)}), "a")

    assert "none of never, first and always" in cause("metaspace.prepend_scheme", "last", "string")
    assert "cannot apply tokenizer.ggml.normalizer.lowercase" in cause("normalizer.lowercase", True, "bool")
    assert "cut off" in cause("precompiled_charsmap", [0, 1, 0, 0, 7], "u8[]")
    assert "rstrip_ids has an id" in refusal("tokenize", with_keys(bpe(tmp_path), rstrip_ids=[-1]), "a")


def test_start_and_end_tokens(tmp_path):
    def ids(pre, **keys):
        model = bpe(tmp_path, pre, bos_token_id=(7, "u32"), eos_token_id=(8, "u32"), **keys)
        return ggkit("tokenize", "-m", model, "-p", "", "--ids").stdout

    assert ids("gpt-2") == "[]\n"
    assert ids("llama-bpe") == "[7]\n"
    assert ids("llama-bpe", add_bos_token=(False, "bool"), add_eos_token=(True, "bool")) == "[8]\n"


def test_text_is_literal_and_output_is_inert(tmp_path):
    text = "a\\n\x1b[2J\r\n"
    (tmp_path / "my text").write_bytes(b"\xef\xbb\xbf" + text.encode())
    table = ggkit("tokenize", TINY_MODEL, text).stdout
    assert table == ggkit("tokenize", "-m", TINY_MODEL, "-f", tmp_path / "my text").stdout
    assert table.startswith("     1  <s>\n") and "'\\x1b'" in table and "\x1b" not in table
    listed = json.loads(ggkit("tokenize", TINY_MODEL, text, "--json").stdout)
    assert decode(TINY_MODEL, [token["id"] for token in listed]) == text.encode()


def test_refusals(tmp_path):
    assert "'made-up' is not supported; ggkit has gpt-2" in refusal("tokenize", bpe(tmp_path, "made-up"), "a")
    assert "ggkit migrate" in refusal("tokenize", bpe(tmp_path, extra={"a": NORMAL}), "a")
    assert "the limit is 1024" in refusal("tokenize", bpe(tmp_path, extra={"<" * 2000: ADDED}), "a")
    assert "no token 99999" in refusal("tokenize", TINY_MODEL, "--decode", "1 99999", status=2)
    assert "'2x' is not a token id" in refusal("tokenize", TINY_MODEL, "--decode", "[1, 2x]", status=2)
    assert "give the text once" in refusal("tokenize", TINY_MODEL, status=2)
