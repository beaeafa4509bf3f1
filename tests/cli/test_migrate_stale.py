"""ggkit migrate on GGUF files and adapters, and the way back with ggkit export."""

import json

import numpy as np
import pytest
import support
from old_files import (
    EXPECTED,
    LEGACY,
    OldFile,
    Record,
    Weights,
    migrate,
    public_vocabulary,
    small_llama,
    tensors_sha256,
)
from support import TINY_MODEL, Gguf, Tensor, ggkit, read_gguf, refusal


def foreign_model():
    """An architecture that we do not run, with keys that we do not know."""
    rng = np.random.default_rng(3)
    model = Gguf().set("general.architecture", "other", "string").set("other.block_count", 1, "u32")
    model.set("other.secret", 2**40, "u64").set("custom.small", 7, "i64")
    model.set("custom.list", [1.5, 2.5], "f64[]")
    for type in ("F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"):
        model.tensors[type.lower()] = Weights(rng, type, (96, 8)).tensor()
    return model


def assert_restored(source, model, folder):
    result, report = migrate(source, folder)
    assert report["status"] == "upgraded" and result.tensors == model.tensors
    for key, value in model.values.items():
        assert (result.values[key], result.types[key]) == (value, model.types[key])
    assert "already canonical" in ggkit("migrate", folder / "out.gguf").stdout
    return result


def test_canonical_file_is_left_alone(tmp_path):
    source = foreign_model().write(tmp_path / "in.gguf")
    assert "already canonical" in ggkit("migrate", source).stdout and list(tmp_path.iterdir()) == [source]
    assert "already canonical" in ggkit("migrate", source, tmp_path / "copy.gguf").stdout
    assert read_gguf(tmp_path / "copy.gguf").tensors == foreign_model().tensors


@pytest.mark.parametrize("version, alignment", [(1, 32), (2, 32), (3, 8), (3, 256)])
def test_versions_and_alignments(version, alignment, tmp_path):
    stale = foreign_model().set("general.alignment", alignment, "u32")
    assert_restored(stale.write(tmp_path / "in.gguf", version=version, alignment=alignment), foreign_model(), tmp_path)


def test_gaps(tmp_path):
    stale = foreign_model()
    stale.tensors["f16"].data += bytes(64)
    assert_restored(stale, foreign_model(), tmp_path)


# The numbers in a block of each type.
FIELDS = {"F32": "f4", "F16": "f2", "BF16": "u2", "Q4_0": "f2,16u1", "Q4_1": "f2,f2,16u1", "Q5_0": "f2,u4,16u1"}
FIELDS |= {"Q5_1": "f2,f2,u4,16u1", "Q8_0": "f2,32u1", "Q2_K": "80u1,f2,f2", "Q3_K": "108u1,f2", "Q4_K": "f2,f2,140u1"}
FIELDS |= {"Q5_K": "f2,f2,172u1", "Q6_K": "208u1,f2", "IQ4_NL": "f2,16u1", "IQ4_XS": "f2,u2,132u1"}


def write_big_endian(model, path, fields=FIELDS, **options):
    for tensor in model.tensors.values():
        tensor.data = np.frombuffer(tensor.data, fields[tensor.type]).byteswap().tobytes()
    return model.write(path, order=">", **options)


def test_big_endian(tmp_path):
    stale, model = foreign_model(), foreign_model()
    for type in FIELDS.keys() - {tensor.type for tensor in model.tensors.values()}:
        _, weights, size = support.TENSOR_TYPES[type]
        data = np.random.default_rng(4).integers(0, 120, 1024 // weights * size, "u1").tobytes()  # All finite.
        stale.tensors[type], model.tensors[type] = Tensor(type, (512, 2), data), Tensor(type, (512, 2), data)
    assert_restored(write_big_endian(stale, tmp_path / "in.gguf"), model, tmp_path)


def interleave(tensor, rows, piece, flip=0x88):
    blocks = np.frombuffer(tensor.data, np.uint8).reshape(-1, rows, tensor.shape[0] // 32, 18).swapaxes(1, 2)
    codes = blocks[..., 2:].reshape(-1, rows, 16 // piece, piece).swapaxes(1, 2) ^ flip
    columns = np.hstack([blocks[..., :2].reshape(-1, 2 * rows), codes.reshape(-1, 16 * rows)])
    return Tensor("ARM", tensor.shape, columns.tobytes())


@pytest.mark.parametrize("id, rows, piece", [(31, 4, 4), (32, 4, 8), (33, 8, 8), (36, 4, 4)])
def test_interleaved_rows(id, rows, piece, tmp_path, monkeypatch):
    monkeypatch.setitem(support.TENSOR_TYPES, "ARM", (id, 32, 18))
    stale, model = foreign_model(), foreign_model()
    stale.tensors["q4_0"] = interleave(model.tensors["q4_0"], rows, piece, 0 if id == 36 else 0x88)
    model.tensors["q4_0"].type = "IQ4_NL" if id == 36 else "Q4_0"
    assert_restored(stale, model, tmp_path)


def test_stale_in_every_way_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(support.TENSOR_TYPES, "ARM", (33, 32, 18))
    stale, model = foreign_model(), foreign_model()
    stale.set("general.alignment", 24, "u64").set("other.block_count", 1, "i64").set("general.file_type", 35, "i32")
    stale.set("tokenizer.ggml.tokens", ["a", "a"], "string[]")
    model.set("tokenizer.ggml.tokens", ["a", "[PAD1]"], "string[]").set("general.file_type", 2, "u32")
    experts = [Weights(np.random.default_rng(number), "Q4_0", (96, 16)).tensor() for number in range(3)]
    for layer in range(2):
        for number, expert in enumerate(experts):
            stale.tensors[f"blk.{layer}.ffn_gate.{number}.weight"] = interleave(expert, 8, 8)
        stack = b"".join(expert.data for expert in experts)
        model.tensors[f"blk.{layer}.ffn_gate_exps.weight"] = Tensor("Q4_0", (96, 16, 3), stack)
    source = write_big_endian(stale, tmp_path / "in.gguf", FIELDS | {"ARM": "8f2,128u1"}, version=2, alignment=24)
    assert_restored(source, model, tmp_path)


SMALL_K = {
    "Q2_K": [("S", "4u1"), ("Q", "16u1"), ("d", "f2"), ("m", "f2")],
    "Q3_K": [("H", "8u1"), ("Q", "16u1"), ("S", "2u1"), ("d", "f2")],
    "Q4_K": [("d", "f2"), ("m", "f2"), ("S", "2u1"), ("Q", "32u1")],
    "Q5_K": [("d", "f2"), ("S", "4i1"), ("H", "8u1"), ("Q", "32u1")],
    "Q6_K": [("Q", "32u1"), ("H", "16u1"), ("S", "4i1"), ("d", "f2")],
}


def small_k_tensor(type, shape):
    """Random blocks of 64 weights, and the values that spec/legacy-blocks.md gives them."""
    rng, layout = np.random.default_rng(5), np.dtype(SMALL_K[type])
    blocks = np.frombuffer(rng.bytes(np.prod(shape) // 64 * layout.itemsize), layout).copy()
    for name in sorted({"d", "m"} & set(layout.names)):
        blocks[name] = rng.uniform(1e-4, 1e-3, len(blocks))

    def plane(name, bits):
        return np.hstack([blocks[name].astype(int) >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)])

    d, scales = blocks["d"].astype(float)[:, None], blocks["S"].astype(int)
    if type == "Q3_K":
        scales = np.dstack([scales & 15, scales >> 4]).reshape(-1, 4) - 8
    scales = scales.repeat(64 // scales.shape[1], 1)
    low = plane("Q", 2 if type < "Q4_K" else 4)
    if "m" in layout.names:
        values = d * (scales & 15) * low - blocks["m"].astype(float)[:, None] * (scales >> 4)
    else:
        unit, bits = {"Q3_K": (4, 1), "Q5_K": (16, 1), "Q6_K": (16, 2)}[type]
        values = d * scales * (low + unit * (plane("H", bits) - bits))
    return Tensor(type, shape, blocks.tobytes()), values.ravel()


@pytest.mark.parametrize("type", SMALL_K)
def test_k_quants_of_64_weights(type, tmp_path):
    for width, big_endian in [(192, False), (256, False), (256, True)]:
        stale = Gguf().set("general.architecture", "other", "string")
        stale.tensors["k"], values = small_k_tensor(type, (width, 64))
        source = write_big_endian(stale, tmp_path / "in.gguf", SMALL_K) if big_endian else stale
        exact = migrate(source, tmp_path, "--widen", "F32")[0].tensors["k"]
        assert np.allclose(np.frombuffer(exact.data, "<f4"), values, rtol=1e-6, atol=1e-8)
        wide = migrate(source, tmp_path)[0].tensors["k"]
        assert wide.type == ("Q6_K" if width == 256 and type not in ("Q2_K", "Q4_K") else "Q8_0")


@pytest.mark.parametrize("width", [192, 256])
def test_k_quants_of_64_weights_in_a_file_of_the_wrong_size(width, tmp_path):
    stale, source = foreign_model(), tmp_path / "in.gguf"
    stale.tensors |= {name: small_k_tensor("Q6_K", (width, 64))[0] for name in ("j", "k")}
    source.write_bytes(stale.to_bytes()[:-100])
    assert "cut off" in refusal("migrate", source)
    source.write_bytes(stale.to_bytes() + bytes(100))
    assert migrate(source, tmp_path)[0].tensors["k"].type == ("Q6_K" if width == 256 else "Q8_0")


def test_experts_are_stacked_in_numeric_order(tmp_path):
    stale, model = foreign_model().set("other.expert_count", 11, "u32"), foreign_model()
    for number in sorted(range(11), key=str):
        stale.tensors[f"blk.0.ffn_up.{number}.weight"] = Tensor("F16", (2, 1), bytes([number]) * 4)
    model.tensors["blk.0.ffn_up_exps.weight"] = Tensor("F16", (2, 1, 11), bytes(sorted([*range(11)] * 4)))
    assert_restored(stale, model, tmp_path)
    del stale.tensors["blk.0.ffn_up.10.weight"]
    assert "experts of blk.0.ffn_up" in refusal("migrate", stale.write(tmp_path / "in.gguf"))


def test_keys(tmp_path):
    stale, model = foreign_model().set("other.rope.scale_linear", 4, "f64"), foreign_model()
    model.set("other.rope.scaling.factor", 4, "f32").set("other.rope.scaling.type", "linear", "string")
    for key, value, old, new in [
        ("other.block_count", 1, "i32", "u32"),
        ("other.rope.freq_base", 500000, "u64", "f32"),
        ("other.attention.head_count_kv", [2, 4], "u64[]", "u32[]"),
        ("tokenizer.ggml.eos_token_id", 2, "i64", "u32"),
        ("tokenizer.ggml.token_type", [1, 3], "u8[]", "i32[]"),
        ("tokenizer.ggml.add_bos_token", 1, "u8", "bool"),
    ]:
        stale.set(key, value, old), model.set(key, value, new)
    result = assert_restored(stale.set("tokenizer.ggml.padding_token_id", -1, "i32"), model, tmp_path)
    assert not {"other.rope.scale_linear", "tokenizer.ggml.padding_token_id"} & result.values.keys()
    stale.set("other.block_count", 2**32, "u64")
    assert "other.block_count does not fit" in refusal("migrate", stale.write(tmp_path / "in.gguf"))


def test_nested_arrays_are_kept_with_a_warning(tmp_path):
    model, report = migrate(foreign_model().set("custom.list", [[1], [2, 3]], "u8[][]"), tmp_path)
    assert model.values["custom.list"] == [[1], [2, 3]] and "custom.list" in report["warnings"][0]


def test_early_code_llama_gets_its_rope_base(tmp_path):
    model = Gguf().set("general.architecture", "llama", "string").set("tokenizer.ggml.model", "llama", "string")
    model.set("tokenizer.ggml.tokens", [f"t{number}" for number in range(32016)], "string[]")
    model.set("llama.attention.layer_norm_rms_epsilon", 1e-5, "f32")
    counts = {"context_length": 16384, "embedding_length": 4096, "block_count": 32, "feed_forward_length": 11008}
    for key, value in {**counts, "attention.head_count": 32}.items():
        model.set(f"llama.{key}", value, "u32")
    values = migrate(model.write(tmp_path / "in.gguf", version=1), tmp_path)[0].values
    assert values["llama.rope.freq_base"] == 1e6 and values["tokenizer.ggml.eos_token_id"] == 2


def test_tokens(tmp_path):
    def with_tokens(tokens, types):
        model = foreign_model().set("tokenizer.ggml.tokens", tokens, "string[]")
        return model.set("tokenizer.ggml.token_type", types, "i32[]").set("tokenizer.ggml.model", "gpt2", "string")

    stale = with_tokens(["a", "a", "[PAD1]", "<0xA>", "a"], [1, 1, 1, 6, 4])
    assert_restored(stale, with_tokens(["a", "[PAD1.2]", "[PAD1]", "<0x0A>", "[PAD4]"], [1, 5, 1, 6, 5]), tmp_path)
    assert "--pre-tokenizer" in migrate(stale, tmp_path)[1]["warnings"][0]
    assert_restored(
        with_tokens([b"\xa1", " a", "<a b>"], [1, 1, 3]), with_tokens(["¡", "Ġa", "<a b>"], [1, 1, 3]), tmp_path
    )


# ---- Vocabularies

KEY = "tokenizer.ggml."
SPM = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "bc", "ab", "▁", "a", "b", "c"]
SPM_TYPES = [2, 3, 3] + [6] * 256 + [1] * 6
BPE = ["<|endoftext|>", *map(chr, range(33, 127)), "Ġ", "Ċ", "ab", "Ġab", "<a", "<a>"]
BPE_MERGES = ["a b", "Ġ ab", "< a", "<a >"]


def vocabulary(kind, added=(), rows=None, template=None, **ids):
    """A sound vocabulary, and then `added`, as pairs of text and type."""
    tokens, types = (SPM, SPM_TYPES) if kind == "llama" else (BPE, [3] + [1] * (len(BPE) - 1))
    model = Gguf().set("general.architecture", "other", "string").set(KEY + "model", kind, "string")
    model.set(KEY + "tokens", tokens + [text for text, _ in added], "string[]")
    model.set(KEY + "token_type", types + [type for _, type in added], "i32[]")
    if kind == "llama":
        model.set(KEY + "scores", [-max(0.0, id - 259) for id in range(len(SPM) + len(added))], "f32[]")
    else:
        model.set(KEY + "merges", BPE_MERGES, "string[]").set(KEY + "pre", "gpt-2", "string")
        ids = {"bos": 0, "eos": 0} | ids
    for name, id in ids.items():
        model.set(f"{KEY}{name}_token_id", id, "u32")
    if template:
        model.set("tokenizer.chat_template", template, "string")
    if rows:
        model.tensors["token_embd.weight"] = Tensor("F32", (1, rows), np.ones(rows, "<f4").tobytes())
    return model


def complaints(source, folder):
    path = source.write(folder / "checked.gguf") if isinstance(source, Gguf) else source
    [report] = json.loads(ggkit("verify", "--json", path, status=None).stdout)
    return str([finding for finding in report["findings"] if finding["verdict"] in ("warning", "failed")] or "")


def assert_mended(stale, sound, complaint, folder):
    assert complaint in complaints(stale, folder) and not complaints(sound, folder)
    result = assert_restored(stale, sound, folder)
    assert {key for key in result.values if not key.startswith("ggkit.")} == sound.values.keys()
    assert not complaints(folder / "out.gguf", folder)


@pytest.mark.parametrize("score", [0, -1000, None])
def test_flat_scores(score, tmp_path):
    stale = vocabulary("llama").set(KEY + "scores", [score] * len(SPM), "f32[]")
    if score is None:
        del stale.values[KEY + "scores"]
    assert_mended(stale, vocabulary("llama"), "token scores", tmp_path)


def test_flat_scores_of_the_real_llama_vocabulary(shared, tmp_path):
    stale = public_vocabulary(shared, "llama-spm", tmp_path).set(KEY + "scores", [0] * 32000, "f32[]")
    assert_mended(stale, public_vocabulary(shared, "llama-spm", tmp_path), "restored exactly", tmp_path)


def mislabel(model, *missing):
    model.set(KEY + "model", "llama", "string").set(KEY + "add_space_prefix", True, "bool")
    model.set(KEY + "scores", [0] * len(model.values[KEY + "tokens"]), "f32[]")
    for name in missing:
        del model.values[KEY + name]
    return model


@pytest.mark.parametrize("missing", [(), ("merges", "bos_token_id", "eos_token_id")])
def test_bpe_labelled_as_sentencepiece(missing, tmp_path):
    assert_mended(mislabel(vocabulary("gpt2"), *missing), vocabulary("gpt2"), "labelled llama", tmp_path)


def test_the_real_gpt2_vocabulary_labelled_as_sentencepiece(shared, tmp_path):
    stale = mislabel(public_vocabulary(shared, "gpt-2", tmp_path), "merges").set(KEY + "pre", "default", "string")
    assert_mended(stale, public_vocabulary(shared, "gpt-2", tmp_path), "labelled llama", tmp_path)


def test_more_tokens_than_rows(tmp_path):
    stale = vocabulary("llama", [("<pad>", 4)], len(SPM), padding=len(SPM)).set("other.vocab_size", len(SPM) + 1, "u32")
    sound = vocabulary("llama", rows=len(SPM)).set("other.vocab_size", len(SPM), "u32")
    assert_mended(stale, sound, "no embedding row", tmp_path)
    stale = vocabulary("gpt2", [("abab", 1), ("<|end|>", 3)], len(BPE), eos=len(BPE) + 1)
    stale.set(KEY + "merges", [*BPE_MERGES, "ab ab"], "string[]")
    assert_mended(stale, vocabulary("gpt2", rows=len(BPE)), "no embedding row", tmp_path)
    foreign = vocabulary("gpt2", rows=50)
    assert "--vocab-dir" in complaints(foreign, tmp_path)
    assert "only 50 embedding rows" in refusal("migrate", tmp_path / "checked.gguf")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_special_tokens_stored_as_ordinary_ones(kind, tmp_path):
    added = [("<|user|>", 3), ("<pad>", 3), ("<think>", 4), ("<unused7>", 1)]
    stale = vocabulary(kind, added)
    stale.set(KEY + "token_type", [1] * len(stale.values[KEY + "tokens"]), "i32[]")
    assert_mended(stale, vocabulary(kind, added), "special tokens", tmp_path)


def closing_with(end, last=""):
    return "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}" + end + "\n{% endfor %}" + last


@pytest.mark.parametrize(
    "added, template",
    [
        ([("<|end_of_turn|>", 3)], None),
        ([("<|im_end|>", 4)], None),
        ([("<|turn|>", 3), ("<|done|>", 4)], closing_with("<|done|>")),
        ([("<|turn|>", 3), ("</answer>", 4), ("<|done|>", 3)], closing_with("</answer> <|done|>")),
    ],
)
def test_a_fine_tunes_own_end_of_turn(added, template, tmp_path):
    sound = vocabulary("llama", [*added[:-1], (added[-1][0], 3)], template=template, eot=len(SPM) + len(added) - 1)
    assert_mended(vocabulary("llama", added, template=template), sound, "end-of-turn token", tmp_path)


@pytest.mark.parametrize(
    "template",
    [
        closing_with("<|im_end|>"),
        closing_with("<|done|>{{ eos_token }}"),
        closing_with("", last="<|done|>"),
        closing_with(""),
        "{{ raise_exception('no') }}",
    ],
)
def test_templates_that_need_no_end_of_turn(template, tmp_path):
    added = [("<|turn|>", 3), ("<|im_end|>", 3), ("<|done|>", 3)]
    assert not complaints(vocabulary("llama", added, template=template), tmp_path)


def test_a_wrong_end_of_turn_names_its_repair(tmp_path):
    model = vocabulary("llama", [("<|turn|>", 3), ("<|done|>", 3)], template=closing_with("<|done|>"), eot=len(SPM))
    repair = f"{KEY}eot_token_id={len(SPM) + 1}"
    assert f"edit --set {repair}" in complaints(model, tmp_path)
    ggkit("edit", tmp_path / "checked.gguf", "--set", repair)
    assert not complaints(tmp_path / "checked.gguf", tmp_path)


def test_end_of_turn_in_an_old_file(tmp_path):
    old, _ = small_llama(pieces=(b" a", b"b", b"<|end_of_turn|>"))
    old.scores[-1] = -1000
    values = migrate(old, tmp_path)[0].values
    assert values[KEY + "eot_token_id"] == 261 and values[KEY + "token_type"][-1] == 3
    ggkit("export", "--format", "ggjt3", tmp_path / "out.gguf", tmp_path / "back.bin")
    assert migrate(tmp_path / "back.bin", tmp_path)[0].values[KEY + "tokens"] == values[KEY + "tokens"]


def test_sound_vocabularies_raise_no_alarm(shared, tmp_path):
    paths = [*(shared / "zoo").glob("*.gguf"), *(shared / "vectors").glob("*.gguf")]
    assert paths and not [path.name for path in paths if "migrate" in complaints(path, tmp_path)]


# ---- Adapters

ADAPTER, BASE = LEGACY / "small-ggla.bin", LEGACY / "small-ggjt1-q4_0.bin"


def test_adapter_of_the_old_converter(tmp_path):
    adapter, _ = migrate(ADAPTER, tmp_path, "--base", BASE)
    assert tensors_sha256(adapter) == EXPECTED[ADAPTER.name]["tensors_sha256"]
    assert adapter.values["adapter.lora.alpha"] == 8 and adapter.values["general.type"] == "adapter"


def test_adapter_needs_its_base(tmp_path):
    output = tmp_path / "out.gguf"
    assert "--base" in refusal("migrate", ADAPTER, output, status=2)
    assert "not a LoRA adapter" in refusal("migrate", BASE, output, "--base", BASE, status=2)
    assert "blk.0.attn_v.weight" in refusal("migrate", ADAPTER, output, "--base", TINY_MODEL)


def ggla(**pairs):
    """Rank 2 in the header. Each pair is (rank, inputs, outputs), and holds 0, 1, 2, ..."""
    adapter = OldFile("ggla", [2, 4])
    for name, (rank, *sizes) in pairs.items():
        for letter, size in zip("AB", sizes, strict=True):
            values = np.arange(rank * size, dtype="<f4").tobytes()
            adapter.records[f"{name.replace('__', '.')}.weight.lora{letter}"] = Record(0, (rank, size), values)
    return adapter


def test_only_adapters_from_peft_are_reordered(tmp_path):
    def first_column(adapter, name):
        tensor = adapter.tensors[name]
        return list(np.frombuffer(tensor.data, "<f4")[:: tensor.shape[0]])

    base = small_llama()[0].write(tmp_path / "base.bin")
    adapter, _ = migrate(ggla(blk__0__attn_k=(2, 64, 32)), tmp_path, "--base", base)
    rows = np.arange(32).reshape(2, 2, 8).swapaxes(1, 2).ravel()
    assert first_column(adapter, "blk.0.attn_k.weight.lora_b") == list(2 * rows)
    trained = ggla(blk__0__attn_k=(2, 64, 32), output_norm=(1, 64, 1), output=(1, 64, 262), token_embd=(2, 64, 262))
    adapter, _ = migrate(trained, tmp_path, "--base", base)
    assert first_column(adapter, "blk.0.attn_k.weight.lora_b") == list(range(0, 64, 2))
    assert first_column(adapter, "output.weight.lora_b")[:3] == [0, 0.5, 1]  # Half the header's rank.
    assert [adapter.tensors[f"token_embd.weight.lora_{side}"].shape for side in "ab"] == [(2, 262), (2, 64)]


# ---- Export


def test_export_gives_back_the_old_tools_bytes(tmp_path):
    migrate(LEGACY / "gqa-ggjt3-q4_0.bin", tmp_path, "--eps", "1e-5", "--chat-template", "alpaca")
    notes = ggkit("export", "--format", "ggjt3", tmp_path / "out.gguf", tmp_path / "back.bin").stderr
    assert (tmp_path / "back.bin").read_bytes() == (LEGACY / "gqa-ggjt3-q4_0.bin").read_bytes()
    assert all(part in notes for part in ("epsilon 1e-05", "4 heads per KV head", "tokenizer.chat_template"))


def test_export_unties_the_output(tmp_path):
    model, _ = migrate(small_llama()[0], tmp_path)
    del model.tensors["output.weight"]
    ggkit("export", "--format", "ggjt3", model.write(tmp_path / "tied.gguf"), tmp_path / "back.bin")
    assert migrate(tmp_path / "back.bin", tmp_path)[0].tensors["output.weight"] == model.tensors["token_embd.weight"]


def test_export_refuses_what_ggjt_cannot_hold(tmp_path):
    def message(source):
        return refusal("export", "--format", "ggjt3", source, tmp_path / "back.bin")

    assert "gpt2, not llama" in message(LEGACY / "gpt2-qv2-q5_1.bin")
    model, _ = migrate(small_llama()[0], tmp_path)
    model.tensors["output.weight"].type = "IQ4_NL"
    assert "output.weight is IQ4_NL" in message(model.write(tmp_path / "in.gguf"))
    model.tensors["output.weight"].type = "Q4_0"
    model.tensors["blk.0.attn_q.bias"] = Tensor("F32", (64,), bytes(256))
    assert "attn_q.bias" in message(model.write(tmp_path / "in.gguf"))
    assert "ggjt3" in refusal("export", "--format", "ggml", TINY_MODEL, tmp_path / "back.bin", status=2)
