"""ggkit migrate on the families other than LLaMA, their relatives and their vocabularies."""

import json
import re
import struct

import numpy as np
import pytest
from old_files import FTYPES, LEGACY, OldFile, Record, Weights, migrate, public_vocabulary, read_ggml, small_llama
from support import ggkit, refusal

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_ORDER = PRINTABLE + [byte for byte in range(256) if byte not in PRINTABLE]
SPELLING = {chr(byte if byte in PRINTABLE else 256 + rank - 188): byte for rank, byte in enumerate(BYTE_ORDER)}
SINGLE_BYTES = [bytes([byte]) for byte in BYTE_ORDER]


def tiny_gpt2(tokens, transposed=False):
    rng = np.random.default_rng(2)
    shapes = {"wte": (8, len(tokens)), "wpe": (8, 4)}
    for norm in ("ln_f", "h0/ln_1", "h0/ln_2"):
        shapes |= {f"{norm}/g": (8,), f"{norm}/b": (8,)}
    for name, shape in {
        "attn/c_attn": (8, 24),
        "attn/c_proj": (8, 8),
        "mlp/c_fc": (8, 32),
        "mlp/c_proj": (32, 8),
    }.items():
        shapes |= {f"h0/{name}/w": shape, f"h0/{name}/b": shape[1:]}
    model = OldFile("ggml", [len(tokens), 4, 8, 2, 1, 1, len(tokens)], tokens)
    for name, shape in shapes.items():
        values = rng.normal(size=shape[::-1]).astype("<f2")
        if transposed and name.endswith("/w") and "mlp/c_proj" not in name:
            values = values.T
        model.records[f"model/{name}"] = Record(1, values.shape[::-1], values.tobytes())
    return model


def tokenizer_of(tokens, folder):
    model, report = migrate(tiny_gpt2(tokens), folder)
    return {key.removeprefix("tokenizer.ggml."): value for key, value in model.values.items()}, report


def lossy(token):
    return token.decode(errors="replace").encode()


def test_transposed_matrices(tmp_path):
    plain, _ = migrate(tiny_gpt2(SINGLE_BYTES), tmp_path)
    assert migrate(tiny_gpt2(SINGLE_BYTES, transposed=True), tmp_path)[0].tensors == plain.tensors
    assert {plain.tensors[name].type for name in ("position_embd.weight", "output_norm.bias")} == {"F32"}


def quantized_gpt2(type, generation, transposed=False, width=64):
    """The file, and the values of its matrices by name, as they are stored."""
    rng, model, values = np.random.default_rng(3), tiny_gpt2(SINGLE_BYTES, transposed), {}
    model.header[2], model.header[5] = width, FTYPES[type] + 1000 * max(generation - 1, 0)
    for name, record in model.records.items():
        shape = tuple(size * width // 8 if size in (8, 24, 32) else size for size in record.shape)
        quantized = name.endswith(("/w", "wte"))
        weights = Weights(rng, type if quantized else "F32", shape)
        weights.scales = weights.scales.astype("<f2").astype("<f4")
        model.records[name] = weights.record(generation)
        values[name] = weights.values().reshape(shape[::-1])
    return model, values


# At a width of 352, ffn_up takes two chunks in F32, and the second starts inside a block.
@pytest.mark.parametrize(
    "type, generation, width", [("Q4_0", 0, 64), ("Q4_1", 1, 64), ("Q4_2", 1, 64), ("Q5_1", 2, 64), ("Q8_0", 3, 352)]
)
def test_transposed_blocks_are_widened(type, generation, width, tmp_path):
    old, values = quantized_gpt2(type, generation, transposed=True, width=width)
    exact, (default, report) = migrate(old, tmp_path, "--widen", "F32")[0], migrate(old, tmp_path)
    for new, name in {"attn_qkv": "attn/c_attn", "attn_output": "attn/c_proj", "ffn_up": "mlp/c_fc"}.items():
        expected, key = values[f"model/h0/{name}/w"].T, f"blk.0.{new}.weight"
        assert exact.tensors[key].data == expected.tobytes()
        assert default.tensors[key].shape == expected.shape[::-1]
    assert default.tensors["blk.0.ffn_up.weight"].type == "Q8_0"
    assert default.tensors["blk.0.ffn_down.weight"].type == {"Q4_2": "Q6_K"}.get(type, type)
    assert sum(group["count"] for group in report["tensors"] if "transposed" in group["from"]) == 3


def test_an_embedding_that_serves_as_the_output_is_widened_to_f16(tmp_path):
    old, values = quantized_gpt2("Q4_2", 1)
    embedding = migrate(old, tmp_path)[0].tensors["token_embd.weight"]
    assert (embedding.type, embedding.data) == ("F16", values["model/wte"].astype("<f2").tobytes())


def test_a_norm_s_large_bias_widens_fused_queries_and_keys_to_f16(tmp_path):
    old, _ = quantized_gpt2("Q4_2", 1)
    assert migrate(old, tmp_path)[0].tensors["blk.0.attn_qkv.weight"].type == "Q8_0"
    old.records["model/h0/ln_1/b"].data = np.full(64, 20, "<f4").tobytes()
    assert migrate(old, tmp_path)[0].tensors["blk.0.attn_qkv.weight"].type == "F16"


PIECES = [b"  ", b" t", b"he", b" the", b"<>", b"\xc3\xa9", b"\xe2\x80", b"   ", b"  ", b"### End", b"<|endoftext|>"]
SPELLED = ["ĠĠ", "Ġt", "he", "Ġthe", "<>", "Ã©", "âĢ", "ĠĠĠ", "  ", "### End", "<|endoftext|>", "[PAD267]", "[PAD268]"]
MERGES = ["Ġ Ġ", "Ġ t", "h e", "Ġt he", "< >", "Ã ©", "â Ģ", "ĠĠ Ġ"]


@pytest.mark.parametrize("encode", [bytes, lambda token: token.decode("latin-1").encode()], ids=["raw", "code points"])
def test_types_and_merges(encode, tmp_path):
    values, _ = tokenizer_of([encode(token) for token in [*SINGLE_BYTES, *PIECES, PIECES[-1], b""]], tmp_path)
    assert values["tokens"] == [*SPELLING, *SPELLED] and values["merges"] == MERGES
    assert values["token_type"][256:] == [1] * 8 + [4, 3, 3, 5, 5]
    assert (values["bos_token_id"], values["eos_token_id"], values["eot_token_id"]) == (266, 266, 265)


def test_lossy_vocabulary(tmp_path):
    values, report = tokenizer_of([lossy(token) for token in SINGLE_BYTES + PIECES], tmp_path)
    assert values["tokens"][:263] == [*SPELLING, *SPELLED[:6], "[PAD262]"]
    assert values["merges"] == [merge for merge in MERGES if merge != "â Ģ"] and "garbled 1 " in report["warnings"][0]
    lacking = tiny_gpt2([lossy(token) for token in SINGLE_BYTES if token != b"\xf1"])
    assert "--vocab-dir" in refusal("migrate", lacking.write(tmp_path / "in.bin"))


def test_merges_of_the_real_gpt2_vocabulary(shared, tmp_path):
    real = public_vocabulary(shared, "gpt-2", tmp_path)
    tokens = real.values["tokenizer.ggml.tokens"]
    values, _ = tokenizer_of([bytes(SPELLING[letter] for letter in token) for token in tokens], tmp_path)
    assert values["merges"] == real.values["tokenizer.ggml.merges"] and values["tokens"] == tokens
    del real.values["tokenizer.ggml.pre"]
    assert migrate(real, tmp_path)[0].values["tokenizer.ggml.pre"] == "gpt-2"


def llama_with(tokens):
    """As llama.cpp's converter stored a byte-level vocabulary: raw bytes, each scored by its id."""
    old, _ = small_llama(pieces=[b""] * (len(tokens) - 259))
    old.tokens, old.scores = tokens, [-float(id) for id in range(len(tokens))]
    return old


def test_byte_level_vocabulary_in_a_llama_file(tmp_path):
    old = llama_with([b"<|endoftext|>", *SINGLE_BYTES, *PIECES[:8], b"[MASK]", b"</s>", b"an added word"])
    old.scores[-3:] = [-1000] * 3
    model, _ = migrate(old, tmp_path)
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in model.values.items()}
    assert (values["model"], values["pre"], values["merges"]) == ("gpt2", "gpt-2", MERGES)
    assert values["tokens"][257:] == [*SPELLED[:8], "[MASK]", "</s>", "an added word"] and "scores" not in values
    assert values["token_type"] == [3] + [1] * 264 + [3, 3, 4]
    assert (values["eos_token_id"], values["eot_token_id"], values["add_bos_token"]) == (0, 266, False)

    values = migrate(llama_with([b"<unk>", b"<s>", b"</s>", *SINGLE_BYTES, *PIECES[:8]]), tmp_path)[0].values
    assert [values[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos")] == [1, 2]
    assert "--vocab-dir" in refusal("migrate", llama_with([b"w%d" % n for n in range(300)]).write(tmp_path / "x.bin"))


def test_byte_level_vocabulary_without_some_bytes(tmp_path):
    """Training on text leaves out bytes that it never met, as in SmolLM's."""
    singles = [byte for byte in SINGLE_BYTES if byte[0] not in (4, 6, 0xC0, 0xC1, 0xFF)]
    values = migrate(llama_with([b"<|endoftext|>", *singles, *PIECES[:8]]), tmp_path)[0].values
    assert values["tokenizer.ggml.merges"] == MERGES


def assert_same_model(name, variant, folder):
    models = [migrate(source, folder)[0] for source in (LEGACY / name, variant)]
    values = [
        {k: v for k, v in model.values.items() if not k.startswith(("ggkit.", "general.name"))} for model in models
    ]
    assert models[0].tensors == models[1].tensors and values[0] == values[1]


@pytest.mark.parametrize("ftype", [2009, 9])
def test_rustformers_container(ftype, tmp_path):
    old = read_ggml("gpt2-qv2-q5_1.bin", 7, 0, 24)
    old.container, old.header[5] = "ggjt3", ftype
    assert_same_model("gpt2-qv2-q5_1.bin", old, tmp_path)


def test_gpt4all_replit(tmp_path):
    old = read_ggml("replit-qv2-q8_0.bin", 6, 4, 34, scored=True)
    old.container, old.header = "repl", [old.header[index] for index in (4, 1, 0, 2, 3, 5)]
    assert_same_model("replit-qv2-q8_0.bin", old, tmp_path)


def test_gpt4all_mpt(tmp_path):
    old = read_ggml("mpt-unmarked-qv1-q4_0.bin", 8, 4, 20)
    old.container, old.header = "ggmm", [old.header[index] for index in (4, 1, 3, 2, 0, 5, 6, 7, 4)]
    for record in old.records.values():
        if record.type:  # Back to the first generation's order of codes.
            blocks = np.frombuffer(record.data, np.uint8).reshape(-1, 20)
            codes = np.hstack([blocks[:, 4:] & 15, blocks[:, 4:] >> 4])
            record.data = np.hstack([blocks[:, :4], codes[:, 0::2] | codes[:, 1::2] << 4]).tobytes()
    content = bytearray(old.write(tmp_path / "flagged.bin").read_bytes())
    content[43] |= 0x80  # The first token is special.
    (tmp_path / "flagged.bin").write_bytes(content)
    assert_same_model("mpt-unmarked-qv1-q4_0.bin", tmp_path / "flagged.bin", tmp_path)


def test_unmarked_mpt_of_the_third_generation(tmp_path):
    old = read_ggml("mpt-unmarked-qv1-q4_0.bin", 8, 4, 20)
    for record in old.records.values():
        if record.type:
            blocks = np.frombuffer(record.data, [("d", "<f4"), ("codes", "u1", 16)])
            record.data = blocks.astype([("d", "<f2"), ("codes", "u1", 16)]).tobytes()
    assert_same_model("mpt-unmarked-qv1-q4_0.bin", old, tmp_path)


@pytest.mark.parametrize("parallel", [0, 1])
def test_long_neox_header(parallel, tmp_path):
    old = read_ggml("neox-short-header-qv0-q4_2.bin", 7, 0, 20)
    old.header.insert(6, parallel)
    assert migrate(old, tmp_path)[0].values["gptneox.use_parallel_residual"] == bool(parallel)


@pytest.mark.parametrize("container", ["ggmf-unscored", "ggjt1-unscored"])
def test_redpajama_cpp(container, tmp_path):
    old = read_ggml("neox-short-header-qv0-q4_2.bin", 7, 0, 20)
    old.container = container
    old.header.insert(6, 1)
    assert_same_model("neox-short-header-qv0-q4_2.bin", old, tmp_path)
    (tmp_path / "cut.bin").write_bytes((tmp_path / "in.bin").read_bytes()[:-1])
    assert "ends within tensor" in refusal("migrate", tmp_path / "cut.bin")


@pytest.mark.parametrize("name", ["model/h1/attn/c_attn/w", "model/h0/attn/c_attn/b"])
def test_starcoder_drops_only_true_copies(name, tmp_path):
    old = read_ggml("starcoder-qv2-q4_1.bin", 7, 0, 20)
    assert migrate(old, tmp_path)[0].values["starcoder.attention.head_count_kv"] == 1
    data = old.records[name].data
    old.records[name].data = data[:-1] + bytes([data[-1] ^ 1])
    assert "heads of blk." in refusal("migrate", old.write(tmp_path / "in.bin"))


def test_matrices_that_a_faulty_quantizer_blanked(tmp_path):
    old = read_ggml("gptj-planar-q4_0.bin", 8, 0, 20)
    for record in old.records.values():
        if record.type:
            record.data = (bytes(4) + b"\x88" * 16) * (len(record.data) // 20)
    assert "all zero" in refusal("migrate", old.write(tmp_path / "in.bin"))


# By transformers for the F16 file. For the others, by llama.cpp; their F16 sources give 92.1 and 86.8 in transformers.
@pytest.mark.parametrize(
    "name, perplexity",
    [("falcon40-ggmf-f16.bin", 713.52), ("falcon-ggcc-q4_0.bin", 99.27), ("bloom-planar-q4_1.bin", 89.73)],
)
def test_falcon_and_bloom(name, perplexity, tmp_path):
    migrate(LEGACY / name, tmp_path)
    result = ggkit("perplexity", tmp_path / "out.gguf", "-f", LEGACY / "eval.txt", "-c", 256, "--chunks", 4, "--json")
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(perplexity, rel=0.002)


def test_bert_gives_the_vector_of_transformers(tmp_path):
    model, _ = migrate(LEGACY / "bert-f16.bin", tmp_path)
    assert model.values["tokenizer.ggml.token_type_count"] == 2  # llama.cpp needs both.
    assert model.values["tokenizer.ggml.seperator_token_id"] == 3
    text = "Café NAÏVE isn't 中 42; believe me, sir, they butt together well. Ay, but not frighted me."
    [vector] = json.loads(ggkit("embed", tmp_path / "out.gguf", "-p", text, "--json").stdout)
    assert vector[:8] == pytest.approx([-0.269, 0.0155, -0.0295, 0.0021, -0.0441, 0.1051, -0.1056, -0.1172], abs=0.001)


@pytest.mark.parametrize("model_type, name", [(2, "ChatGLM"), (1025, "Baichuan")])
def test_files_of_chatglm_cpp_are_named(model_type, name, tmp_path):
    (tmp_path / "in.bin").write_bytes(b"ggml" + struct.pack("<6I", model_type, 1, 2, 65024, 4096, 32) + bytes(999))
    assert name in refusal("migrate", tmp_path / "in.bin")


@pytest.mark.parametrize(
    "family, source",
    [
        (
            "Whisper",
            struct.pack("<14I", 0x67676D6C, 51864, 1500, 384, 6, 4, 448, 384, 6, 4, 80, 1, 80, 201) + bytes(999),
        ),
        ("RWKV", struct.pack("<6I", 0x67676D66, 101, 50277, 768, 12, 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_relatives_are_named(family, source, tmp_path):
    path = tmp_path / "in.bin"
    path.write_bytes(source)
    assert f"a {family} model" in refusal("migrate", path)
    assert family in ggkit("inspect", path).stdout


def words(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


NOISE = np.random.default_rng(6).normal(size=4096).astype("<f4").tobytes()
MEL_FILTERS = (bytes(1000) + NOISE[:28]) * 16
WORD_LIST = b"".join(words(len(word)) + word for word in [b"word%d" % number for number in range(100)])
FOREIGN = {
    "voice detector": b"lmgg" + words(10) + b"silero-16k" + words(5, 1, 2, 512, 64, 4) + NOISE,
    "a header like NeoX's": b"lmgg" + words(8192, 5000, 1024, 8, 24, 128, 1, 512, 8, 256, 9, 640) + MEL_FILTERS,
    "a vocabulary and merges": b"lmgg" + words(100, 24, 16, 1024, 4096, 1024, 1, 100) + WORD_LIST + words(9) + NOISE,
    "other tensors": b"lmgg" + words(100, 64, 8, 2, 1, 4, 0) + WORD_LIST + words(1, 3, 0, 4096) + b"enc" + NOISE,
    "another version": b"fmgg" + words(7) + NOISE,
    "noise": b"tjgg" + words(3) + NOISE,
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_container_is_not_called_damaged(kind, tmp_path):
    (tmp_path / "in.bin").write_bytes(FOREIGN[kind])
    for command in ("inspect", "migrate"):
        cause = refusal(command, tmp_path / "in.bin").split("in.bin")[-1]
        assert "of no kind that ggkit knows" in cause and not re.search("damaged|cut off", cause)


@pytest.mark.parametrize("name", ["parakeet-tdt", "silero"])
def test_real_foreign_containers(name, shared):
    (path,) = (shared / "real").glob(f"*{name}*.bin")
    assert "of no kind that ggkit knows" in refusal("inspect", path)


@pytest.mark.parametrize("name", sorted(path.name for path in LEGACY.glob("*.bin") if "2parts" not in path.name))
def test_a_spoiled_model_is_still_called_so(name, tmp_path):
    whole = (LEGACY / name).read_bytes()
    cut = [whole[:size] for size in (5, 30, 53, 90, 700, 9000, len(whole) // 2)]
    overwritten = [whole[:at] + b"\x7f" * 24 + whole[at + 24 :] for at in (4, 40, 60, 700) if "ggla" not in name]
    unfinished = whole[:1000].ljust(len(whole), b"\0")
    wiped = whole[:8] + bytes(504) + whole[512:]
    for number, content in enumerate([*cut, *overwritten, unfinished, wiped]):
        (tmp_path / "in.bin").write_bytes(content)
        assert "fetch it again" in refusal("migrate", tmp_path / "in.bin"), number
