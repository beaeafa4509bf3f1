"""ggkit convert: weight files, configs and refusals. unit/test_convert.c compares the models with transformers."""

import json
import os
import pickle
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from checkpoints import FIXTURES, Checkpoint, read_safetensors, write_safetensors, write_torch
from support import ggkit, read_gguf, refusal

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "my model")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("convert") / "reference").bytes()


# ---- The command


@pytest.mark.parametrize("name, type, label", [("llama", "F16", 1), ("qwen3", "BF16", 32), ("gpt2", "F32", 0)])
def test_matrices_keep_their_precision_and_vectors_become_f32(tmp_path, name, type, label):
    result = Checkpoint(tmp_path / name, name).convert()
    assert {(len(t.shape), t.type) for t in result.tensors.values()} == {(1, "F32"), (2, type)}
    assert result.values["general.file_type"] == label


def test_outtype_f16_rounds_as_numpy_does(tmp_path):
    gpt2 = Checkpoint(tmp_path / "gpt2", "gpt2")
    stored = read_safetensors(gpt2 / "model.safetensors")["transformer.h.1.mlp.c_fc.weight"]
    assert gpt2.convert("--outtype", "f16").tensors["blk.1.ffn_up.weight"].data == stored.T.astype("<f2").tobytes()


def test_outtype_gives_what_quantize_gives(model, tmp_path):
    model.convert()
    ggkit("quantize", model.out, tmp_path / "two-steps.gguf", "q4_k_m")
    assert model.bytes("--outtype", "Q4_K_M") == (tmp_path / "two-steps.gguf").read_bytes()


def test_outtype_keeps_a_matrix_that_is_out_of_its_range(tmp_path):
    gpt2, name = Checkpoint(tmp_path / "gpt2", "gpt2"), "transformer.h.1.mlp.c_fc.weight"
    gpt2.change_weights(lambda weights: weights.update({name: weights[name] * np.float32(1e9)}))
    stored = read_safetensors(gpt2 / "model.safetensors")[name]
    for type in "F16", "Q8_0":
        tensors = gpt2.convert("--outtype", type).tensors
        assert tensors["blk.1.ffn_up.weight"].data == stored.T.tobytes() and tensors["blk.0.ffn_up.weight"].type == type
        assert "blk.1.ffn_up.weight stays F32" in gpt2.notes
        assert re.search(
            r"blk.1.ffn_up.weight +F32", ggkit("convert", gpt2.folder, "--dry-run", "--outtype", type).stdout
        )


def test_name_defaults_to_the_folders(model):
    ggkit("convert", ".", "--outfile", model.out, cwd=model.folder)
    assert read_gguf(model.out).values["general.name"] == "my model"


def test_vocab_only_needs_no_weights(model):
    whole = model.convert()
    model.take_weights()
    result = model.convert("--vocab-only")
    assert not result.tensors and result.values["tokenizer.ggml.tokens"] == whole.values["tokenizer.ggml.tokens"]


def test_dry_run_lists_tensors_and_writes_nothing(model):
    lines = ggkit("convert", model.folder, model.out, "--dry-run", "--outtype", "q8_0").stdout
    assert re.search(r"blk.1.ffn_down.weight +Q8_0 +\[64, 32\]", lines) and not model.out.exists()


def test_wrong_usage(model):
    assert "hf:ORG/REPO" in refusal("convert", "acme/model", model.out, cwd=model.folder)
    assert "hf:ORG/REPO" in refusal("convert", "http://127.0.0.1:1/acme/model", model.out, status=2)
    assert "Q4_K_M" in model.refusal("--outtype", "q9", status=2).upper()
    assert "llama-bpe" in model.refusal("--pre-tokenizer", "mine", status=2)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_an_input_is_never_replaced(model, name):
    before = (model / name).read_bytes()
    refusal("convert", model.folder, model / name, "--force", status=None)
    assert (model / name).read_bytes() == before


# ---- Weight files


@pytest.mark.parametrize("name", ["views.bin", "before-1.6.bin"])
def test_files_from_torch_save(model, reference, name):
    model.take_weights()
    shutil.copy(FIXTURES / "pytorch" / name, model / "pytorch_model.bin")
    assert model.bytes() == reference


def test_shards_may_be_links_and_any_may_be_named(model, reference, tmp_path):
    shard = model.shard() / "model-00002-of-00002.safetensors"
    shard.symlink_to(shard.rename(tmp_path / "blob"))
    assert model.bytes() == reference
    ggkit("convert", shard, model.out, "--force", "--name", "test")
    assert model.out.read_bytes() == reference


def test_pytorch_shards(model, reference):
    weights = model.take_weights()
    for i, name in enumerate(weights):
        write_torch(model / f"{i}.bin", {name: weights[name]})
    model.edit("pytorch_model.bin.index.json", weight_map={name: f"{i}.bin" for i, name in enumerate(weights)})
    assert model.bytes() == reference


def test_a_named_shard_brings_its_own_index(model, reference):
    other = (FIXTURES / "models" / "qwen2" / "model.safetensors").read_bytes()
    shard = model.shard() / "model-00001-of-00002.safetensors"
    (model / "model.safetensors").write_bytes(other)
    ggkit("convert", shard, model.out, "--name", "test")
    assert model.out.read_bytes() == reference
    (model / "model.safetensors.index.json").unlink()
    assert "index.json: this list of the shards is missing" in refusal("convert", shard, "--dry-run")


@pytest.mark.parametrize("name", ["sub/mine.safetensors", "mine.safetensors.index.json"])
def test_transformers_weights_prevails_over_the_usual_names(model, reference, name):
    (model / "sub").mkdir()
    if name.endswith(".json"):
        (model.shard() / "model.safetensors.index.json").rename(model / name)
    else:
        (model / "model.safetensors").rename(model / name)
    shutil.copy(FIXTURES / "models" / "qwen2" / "model.safetensors", model.folder)
    assert model.edit(transformers_weights=name).bytes() == reference


def test_an_adapter_beside_the_weights_is_not_dropped_unasked(model, reference):
    assert "PEFT adapter" in model.edit("adapter_config.json", peft_type="LORA").refusal()
    ggkit("convert", model / "model.safetensors", model.out, "--name", "test")
    assert model.out.read_bytes() == reference


@pytest.mark.parametrize(
    "change, cause",
    [
        (
            lambda first, second: second.update(first),
            "00002-of-00002.safetensors: it holds tensor .* puts in model-00001",
        ),
        (lambda first, second: first.update([second.popitem()]), "00001-of-00002.safetensors: it holds tensor"),
        (lambda first, second: second.popitem(), "00002-of-00002.safetensors lacks tensor"),
        (lambda first, second: second.update(x=np.ones(1, "<f2")), "00002-of-00002.safetensors: .* puts in no shard"),
    ],
)
def test_shards_must_hold_what_their_index_says(model, change, cause):
    paths = sorted(model.shard().folder.glob("model-*"))
    shards = [read_safetensors(path) for path in paths]
    change(*shards)
    for path, weights in zip(paths, shards, strict=True):
        write_safetensors(path, weights)
    assert re.search(cause, model.refusal())


@pytest.mark.parametrize(
    "old, new, tail, cause",
    [(b"[22528,45056]", b"[22526,45054]", b"", "overlap"), (b"", b"", b"more", "belong to no tensor")],
)
def test_each_byte_of_a_safetensors_file_is_of_one_tensor(model, old, new, tail, cause):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new) + tail)
    assert cause in model.refusal()


def test_missing_shard(model):
    (model.shard() / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors: this shard is missing" in model.refusal()


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "..", "a\\b", "a\0", "", 7])
def test_an_index_stays_in_its_folder(model, tmp_path, name):
    (model / "model.safetensors").rename(tmp_path / "outside.safetensors")
    model.edit("model.safetensors.index.json", weight_map={"x": name.format(tmp_path) if name != 7 else name})
    assert "not a plain file name" in model.refusal()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "tokenizer.model", "config.json"])
def test_lfs_pointer(model, name):
    (model / "tokenizer.json").unlink()
    (model / name).write_text(LFS_POINTER)
    assert re.search(f"{name}: .*Git LFS pointer", model.refusal())


@pytest.mark.parametrize("keep", [0.01, 0.5, 0.999])
@pytest.mark.parametrize("name", ["models/llama/model.safetensors", "pytorch/views.bin", "pytorch/before-1.6.bin"])
def test_cut_off_weights(model, name, keep):
    raw = (FIXTURES / name).read_bytes()
    (model / "model.safetensors").write_bytes(raw[: int(len(raw) * keep)])
    assert "cut off" in model.refusal()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_calls_something_else(model, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    model.take_weights()
    with zipfile.ZipFile(model / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": MakesFolder()}, protocol))
    assert "calls posix.mkdir" in model.refusal() and not (tmp_path / "made").exists()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zip64_as_in_files_past_4_gib(model, reference, monkeypatch, compression):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5000)
    write_torch(model / "pytorch_model.bin", model.take_weights(), compression)
    assert model.bytes() == reference


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(first=1), "within a storage"),
        (dict(flags=dict(neg=True)), "negated"),
        (dict(compression=zipfile.ZIP_BZIP2), "compressed"),
    ],
)
def test_unusable_pytorch_file(model, options, cause):
    write_torch(model / "pytorch_model.bin", model.take_weights(), **options)
    assert cause in model.refusal()


def crcs_replaced(path, change):
    """In the directory, which is where readers look."""
    entry = re.compile(rb"(PK\x01\x02.{12})(.{4})", re.DOTALL)
    path.write_bytes(entry.sub(lambda found: found[1] + change(found[2]), path.read_bytes()))


@pytest.mark.parametrize("flags", [[], ["--outtype", "q8_0"]])
def test_every_member_that_is_used_must_match_its_crc(model, flags):
    model.take_weights()
    raw = (FIXTURES / "pytorch" / "views.bin").read_bytes()
    with zipfile.ZipFile(FIXTURES / "pytorch" / "views.bin") as archive:
        used = [m for m in archive.infolist() if "/data" in m.filename and m.file_size >= 64]
        ends = [raw.index(archive.read(m), m.header_offset) + m.file_size - 1 for m in used]
    assert len(used) > 15
    for member, end in zip(used, ends, strict=True):
        (model / "pytorch_model.bin").write_bytes(raw[:end] + bytes([raw[end] ^ 1]) + raw[end + 1 :])
        message = model.refusal(*flags)
        assert f"{member.filename} does not match its CRC" in message and message.count("pytorch_model.bin") == 1


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_crc_counts_unless_it_is_zero(model, reference, compression):
    write_torch(model / "pytorch_model.bin", model.take_weights(), compression)
    crcs_replaced(model / "pytorch_model.bin", lambda crc: crc[::-1])
    assert "does not match its CRC" in model.refusal()
    crcs_replaced(model / "pytorch_model.bin", lambda crc: bytes(4))
    assert model.bytes() == reference


# ---- Meta's layout

# A part of the Hugging Face name: Meta's for it, and the axis along which Meta cuts the tensor.
META = {
    "embed_tokens": ("tok_embeddings", None),
    "lm_head": ("output", 0),
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
    "norm": ("norm", None),
}


def as_meta(model, count, embedding_axis=1, change=lambda shards: None, **params):
    shards = [{"rope.freqs": np.ones(4, "<f2")} for _ in range(count)]
    for name, array in model.take_weights().items():
        part = next(part for part in META if part in name)
        new, axis = META[part]
        if new[-2:] in ("wq", "wk"):
            array = array.reshape(-1, 2, 4, 32).swapaxes(1, 2).reshape(array.shape)
        slices = (
            np.split(array, count, embedding_axis if axis is None else axis) if array.ndim == 2 else [array] * count
        )
        for shard, piece in zip(shards, slices, strict=True):
            shard[name.removeprefix("model.").replace(part, new)] = piece
    change(shards)
    for i, shard in enumerate(shards):
        write_torch(model / f"consolidated.{i:02}.pth", shard)
    (model / "config.json").unlink()
    sizes = dict(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, multiple_of=32, ffn_dim_multiplier=0.7, vocab_size=-1)
    return model.edit("params.json", norm_eps=1e-6, **sizes, **params)


@pytest.mark.parametrize("count, embedding_axis", [(1, 1), (2, 1), (2, 0), (4, 0)])
def test_meta_shards_are_joined(model, reference, count, embedding_axis):
    assert as_meta(model, count, embedding_axis).bytes() == reference
    assert "assumed 2048" in model.notes


def test_both_layouts_in_one_folder_as_mistral_publishes(model, reference):
    as_meta(model, 1, max_seq_len=2048)
    shutil.copy(FIXTURES / "models" / "qwen2" / "config.json", model.folder)
    assert model.bytes() == reference
    shutil.copy(FIXTURES / "models" / "qwen2" / "model.safetensors", model.folder)
    assert model.convert().values["general.architecture"] == "qwen2"
    ggkit("convert", model / "consolidated.00.pth", model.out, "--force", "--name", "test")
    assert model.out.read_bytes() == reference


@pytest.mark.parametrize("key, cause", [("yarn", '"yarn" is not supported'), ("llama_4_scaling", "llama_4_scaling")])
def test_mistrals_newer_scalings_are_refused(model, key, cause):
    assert cause in as_meta(model, 1, **{key: dict(beta=32)}).refusal()


@pytest.mark.parametrize("missing", [0, 1, 3])
def test_missing_meta_shard(model, missing):
    (as_meta(model, 4, 0) / f"consolidated.0{missing}.pth").unlink()
    assert re.search(f"consolidated.0{missing}.pth.* missing", model.refusal())


def other_model(shard):
    return {name: array * np.float16(1.01) for name, array in shard.items()}


@pytest.mark.parametrize(
    "count, place, replacement, cause",
    [
        (4, 0, lambda shards: other_model(shards[0]), "00.pth: .* this shard is damaged or of another model"),
        (4, 2, lambda shards: other_model(shards[2]), "02.pth: .* this shard is damaged or of another model"),
        (2, 1, lambda shards: other_model(shards[1]), "01.pth: .* consolidated.00.pth, so one of the two"),
        (4, 3, lambda shards: shards[1], "03.pth: .* same slice .* consolidated.01.pth"),
        (2, 0, lambda shards: shards[1], "01.pth: .* same slice .* consolidated.00.pth"),
        (4, 1, lambda shards: {k: v for k, v in shards[1].items() if "layers.1" not in k}, "01.pth: it lacks"),
        (4, 1, lambda shards: {k: v[:4] for k, v in shards[1].items()}, "01.pth: .* another model"),
    ],
)
def test_a_foreign_meta_shard_is_named(model, count, place, replacement, cause):
    def change(shards):
        shards[place] = replacement(shards)

    assert re.search(cause, as_meta(model, count, change=change).refusal())


def test_meta_shards_may_all_be_zero_in_a_matrix(model):
    model.change_weights(lambda w: w.update({"model.layers.1.mlp.down_proj.weight": np.zeros((32, 64), "<f2")}))
    assert model.bytes() == as_meta(model, 2).bytes()


def test_meta_scaled_rope_is_llama_3_1s(model, tmp_path):
    scaling = dict(factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=8192)
    twin = Checkpoint(tmp_path / "twin").edit(
        rope_parameters=dict(scaling, rope_type="llama3", rope_theta=5e5), max_position_embeddings=131072
    )
    assert as_meta(model, 1, use_scaled_rope=True, rope_theta=5e5).bytes() == twin.bytes()


@pytest.mark.parametrize("name, twin", [("small", "small-ggml-f16.bin"), ("gqa", "gqa-ggjt1-f32.bin")])
def test_meta_checkpoints_of_the_corpus(shared, tmp_path, name, twin):
    corpus = shared / "corpus"
    ggkit("convert", corpus / "checkpoints" / name, tmp_path / "out.gguf")
    report = ggkit("perplexity", "-m", tmp_path / "out.gguf", "-f", corpus / "eval.txt", "-c", 256, "--json").stdout
    expected = next(f for f in json.loads((corpus / "llama" / "manifest.json").read_text()) if f["file"] == twin)
    assert json.loads(report)["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)


# ---- Configs


@pytest.mark.parametrize("name", ["llama-linear", "llama-llama3", "qwen2", "phi", "neox", "neox-linear"])
def test_configs_in_the_style_of_transformers_4(tmp_path, name):
    old = Checkpoint(tmp_path / name, name)
    expected = old.bytes()
    rope = json.loads((old / "config.json").read_text())["rope_parameters"]
    keys = ("rotary_emb_base", "rotary_pct") if "neox" in name else ("rope_theta", "partial_rotary_factor")
    moved = dict(zip(keys, (rope.pop("rope_theta"), rope.pop("partial_rotary_factor", None)), strict=True))
    rope["type"] = rope.pop("rope_type")
    moved["rope_scaling"] = None if rope["type"] == "default" else rope
    assert old.edit(drop=["rope_parameters", "dtype", "head_dim"], torch_dtype="float16", **moved).bytes() == expected


@pytest.mark.parametrize("model_type", ["phi-msft", "phi"])
def test_phi_in_its_first_layout(tmp_path, model_type):
    phi = Checkpoint(tmp_path / "phi", "phi")
    expected, weights = phi.convert(), phi.take_weights()
    names = {
        "model.embed_tokens": "transformer.embd.wte",
        "model.final_layernorm": "lm_head.ln",
        "self_attn.dense": "mixer.out_proj",
        "model.layers": "transformer.h",
        "input_layernorm": "ln",
        "lm_head": "lm_head.linear",
    }
    for kind in ("weight", "bias"):
        parts = [weights.pop(f"model.layers.0.self_attn.{letter}_proj.{kind}") for letter in "qkv"]
        weights[f"model.layers.0.mixer.Wqkv.{kind}"] = np.concatenate(parts)
    renamed = {re.sub("|".join(names), lambda found: names[found[0]], name): weights[name] for name in weights}
    write_safetensors(phi / "model.safetensors", renamed)
    new = json.loads((phi / "config.json").read_text())
    sizes = dict(n_embd="hidden_size", n_head="num_attention_heads", n_inner="intermediate_size")
    old = dict(model_type=model_type, n_layer=1, n_head_kv=None, rotary_dim=32, activation_function="gelu_new")
    old |= {key: new[name] for key, name in sizes.items()}
    result = phi.edit(drop=new, tie_word_embeddings=True, **old).convert()
    assert result.values["phi2.rope.dimension_count"] == 32
    for kind in ("weight", "bias"):
        apart = [expected.tensors.pop(f"blk.0.attn_{letter}.{kind}").data for letter in "qkv"]
        assert result.tensors.pop(f"blk.0.attn_qkv.{kind}").data == b"".join(apart)
    assert result.tensors == expected.tensors


def test_gpt2_without_its_prefix_and_with_masks(tmp_path):
    gpt2 = Checkpoint(tmp_path / "gpt2", "gpt2")
    expected = gpt2.bytes()
    weights = {name.removeprefix("transformer."): array for name, array in gpt2.take_weights().items()}
    masks = {"h.0.attn.bias": np.ones((1, 1, 8, 8), "?"), "h.0.attn.masked_bias": np.array(-1e4, "<f4")}
    write_safetensors(gpt2 / "model.safetensors", weights | masks)
    assert gpt2.bytes() == expected


def test_a_tied_matrix_is_stored_once_under_whichever_names(tmp_path):
    qwen = Checkpoint(tmp_path / "qwen", "qwen3")
    expected = qwen.convert().tensors
    assert "output.weight" not in expected
    qwen.change_weights(lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"]}))
    assert qwen.convert().tensors == expected
    assert qwen.change_weights(lambda w: w.pop("model.embed_tokens.weight")).convert().tensors == expected


def test_an_output_matrix_that_differs_is_kept_though_tied(model, reference):
    assert model.edit(tie_word_embeddings=True).bytes() == reference


SLIDING = dict(sliding_window=48, use_sliding_window=True)


@pytest.mark.parametrize(
    "name, change, context",
    [
        ("mistral", {}, 48),
        ("mistral", dict(use_sliding_window=False), 48),
        ("mistral", dict(sliding_window=None), 131072),
        ("mistral", dict(drop=["sliding_window"]), 4096),
        ("mistral", dict(layer_types=["full_attention"] * 2), 131072),
        ("qwen2", dict(SLIDING, layer_types=["full_attention", "sliding_attention"]), 48),
        ("qwen2", dict(SLIDING, layer_types=None, max_window_layers=0), 48),
        ("qwen2", dict(SLIDING, layer_types=None, max_window_layers=2), 32768),
        ("qwen2", dict(sliding_window=48, layer_types=None, max_window_layers=0), 32768),
        ("qwen3", dict(use_sliding_window=True, max_window_layers=1, drop=["sliding_window", "layer_types"]), 4096),
    ],
)
def test_context_stays_within_a_sliding_window(tmp_path, name, change, context):
    model = Checkpoint(tmp_path / name, name).edit(**change)
    values = model.convert().values
    assert values[values["general.architecture"] + ".context_length"] == context
    assert ("sliding window" in model.notes) == (context <= 4096)


LLAMA3 = dict(rope_type="llama3", rope_theta=100, factor=8, low_freq_factor=1, high_freq_factor=4)


@pytest.mark.parametrize(
    "name, change",
    [
        ("llama-linear", dict(rope_scaling={})),
        ("llama", dict(rope_parameters=dict(rope_type="linear", factor=4), rope_scaling=dict(type="default"))),
        (
            "llama-llama3",
            dict(rope_parameters=dict(LLAMA3, original_max_position_embeddings=8), original_max_position_embeddings=32),
        ),
        ("llama-llama3", dict(use_scaled_rope=True)),
        ("neox", dict(rope_parameters=None, rope_scaling=dict(partial_rotary_factor=0.5), rotary_pct=0.25)),
        ("neox", dict(rope_parameters=None, rotary_emb_base=1e4, rope_theta=5, rotary_pct=0.5, rms_norm_eps=0.5)),
        ("gpt2", dict(layer_norm_eps=0.5, hidden_act="relu", multi_query=True, is_causal=True)),
        ("mpt", dict(n_head=1)),
    ],
)
def test_the_key_that_prevails_is_that_of_transformers(tmp_path, name, change):
    model = Checkpoint(tmp_path / name, name)
    assert model.bytes() == model.edit(**change).bytes()


def test_mpt_has_biases_only_if_its_config_says_so(tmp_path):
    mpt = Checkpoint(tmp_path / "mpt", "mpt")
    mpt.change_weights(lambda weights: weights.update({"transformer.norm_f.bias": np.ones(48, "<f4")}))
    assert "the bias transformer.norm_f.bias" in mpt.refusal()
    assert "output_norm.bias" in mpt.edit(no_bias=False).convert().tensors


def test_neox_with_its_head_as_lm_head(tmp_path):
    neox = Checkpoint(tmp_path / "neox", "neox")
    expected = neox.bytes()
    assert neox.change_weights(lambda w: w.update({"lm_head.weight": w.pop("embed_out.weight")})).bytes() == expected
    neox.change_weights(lambda w: w.update({"embed_out.weight": -w["lm_head.weight"]})).out.unlink()
    assert "embed_out.weight repeats lm_head.weight" in neox.refusal()


@pytest.mark.parametrize(
    "name, buffer",
    [
        ("gptj", "transformer.h.0.attn.embed_positions"),
        ("bigcode", "transformer.bias"),
        ("gpt2", "transformer.position_ids"),
        ("llama", "model.layers.0.self_attn.rotary_emb.cos_cached"),
        ("llama", "model.rotary_emb.original_inv_freq"),
        ("llama", "model.layers.1.mlp.up_proj._extra_state"),
    ],
)
def test_buffers_are_passed_over(tmp_path, name, buffer):
    model = Checkpoint(tmp_path / name, name)
    assert model.bytes() == model.change_weights(lambda w: w.update({buffer: np.ones((4, 4), "i1")})).bytes()


def test_vicuna_16k_gives_its_length_under_another_key(model):
    model.edit(max_position_embeddings=4096, max_sequence_length=16384, rope_scaling=dict(type="linear", factor=4.0))
    assert model.convert().values["llama.context_length"] == 16384


def test_replits_attention_settings(tmp_path):
    values = Checkpoint(tmp_path / "mpt", "mpt").edit(attn_config=dict(alibi_bias_max=16, clip_qkv=6)).convert().values
    assert (values["mpt.attention.max_alibi_bias"], values["mpt.attention.clamp_kqv"]) == (16, 6)


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("llama", dict(model_type="rwkv"), '"rwkv" is not supported; supported: llama, mistral'),
        ("qwen2", dict(rope_scaling=None, rope_parameters=dict(type="longrope")), '"longrope" is not supported'),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic")), '"dynamic" is not supported'),
        ("qwen2", dict(rope_parameters=dict(rope_type="llama3")), '"llama3" is not supported'),
        ("llama", dict(rope_scaling=dict(type="linear")), "factor is missing"),
        ("llama", dict(quantization_config=dict(quant_method="gptq")), "already quantized (gptq)"),
        ("llama", dict(hidden_act="gelu"), 'hidden_act is "gelu"'),
        ("llama", dict(partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("llama", dict(hidden_size="32"), 'hidden_size is "32"'),
        ("llama", dict(hidden_size=-1), "hidden_size is -1"),
        ("llama", dict(rope_scaling=dict(type="linear", factor=-1)), "factor is -1"),
        ("llama", dict(hidden_size=None), "hidden_size is missing"),
        ("llama", dict(num_attention_heads=0), "num_attention_heads is 0"),
        ("llama", dict(num_hidden_layers=5000), "at most 4096"),
        ("llama", dict(num_hidden_layers=1), "model.layers.1."),
        ("llama", dict(num_hidden_layers=3), "blk.2."),
        ("llama", dict(num_key_value_heads=4), "k_proj.weight is [32, 16], but config.json makes it [32, 32]"),
        ("llama", dict(vocab_size=400), "embed_tokens.weight is [32, 352]"),
        ("llama", dict(attention_bias=True), "bias of self_attn.q_proj"),
        ("llama", dict(mlp_bias=True), "bias of mlp.gate_proj"),
        ("llama", dict(model_type="qwen2"), "bias of self_attn.q_proj"),
        ("qwen3", dict(model_type="llama"), "attn_q_norm"),
        ("qwen3", dict(tie_word_embeddings=False), "lm_head.weight is missing"),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx is true"),
        ("gpt2", dict(activation_function="relu"), 'activation_function is "relu"'),
        ("mpt", dict(attn_config=dict(alibi=False)), "attn_config.alibi is false"),
        ("mpt", dict(attn_config=dict(softmax_scale=0.1)), "softmax_scale is 0.1"),
        ("mpt", dict(attn_config=dict(sliding_window_size=64)), "sliding_window_size is 64"),
        ("mpt", dict(attn_config=dict(attn_logit_softcapping=50)), "attn_logit_softcapping is 50"),
        ("mpt", dict(ffn_config=dict(ffn_act_fn=dict(name="silu"))), 'ffn_act_fn.name is "silu"'),
        ("llama", dict(is_causal=False), "is_causal is false"),
        ("llama", dict(is_causal=None), "is_causal is null"),
        ("llama", dict(is_causal=0), "is_causal is 0; it must be a JSON boolean"),
        ("neox", dict(use_parallel_residual="false"), "it must be a JSON boolean"),
        ("neox", dict(use_parallel_residual=None), "it must be a JSON boolean"),
        ("bigcode", dict(multi_query=0), "it must be a JSON boolean"),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx="false"), 'idx is "false"'),
        ("mpt", dict(attn_config=[]), "attn_config is []; it must be a JSON object"),
        ("llama", dict(rope_scaling="linear"), "it must be a JSON object"),
        ("llama", dict(rope_parameters=dict(rope_type=7)), "it must be a JSON string"),
        ("llama", dict(rope_parameters=dict(sliding_attention={})), "their own RoPE"),
        ("llama", dict(rope_scaling=dict(type="linear", factor=1e-60)), "factor is 1e-60"),
        ("llama", dict(num_attention_heads=64, head_dim=None), "64 heads in a width of 32 has 0 values"),
        ("llama", dict(head_dim=7), "has 7 values"),
        ("llama", dict(num_key_value_heads=3), "4 heads cannot share 3"),
        ("neox", dict(rope_parameters=dict(partial_rotary_factor=0.01)), "not 0 of a head's 16"),
        ("gptj", dict(rotary_dim=None), "rotary_dim is missing"),
        ("gptj", dict(rope_scaling=dict(type="linear", factor=2)), "rope_scaling is {"),
        ("gptj", dict(rope_theta=500), "rope_theta is 500"),
        ("neox", dict(rope_parameters=None, rope_theta=500), "rope_theta is 500, but"),
        ("qwen2", dict(rope_scaling=dict(type="linear", factor=2)), "rope_parameters.rope_theta is 1e+06, but"),
        ("llama", dict(rms_norm_eps=None, layer_norm_eps=0.1), "reads rms_norm_eps"),
        ("llama", dict(use_scaled_rope=True), "use_scaled_rope is true"),
        ("llama", dict(attention_chunk_size=8), "attention_chunk_size is 8"),
        ("llama", dict(per_layer_config={"1": dict(rms_norm_eps=0.1)}), "per_layer_config"),
        ("llama", dict(configuration_files=["config.4.0.0.json"]), "configuration_files"),
        ("qwen2", dict(layer_types=["linear_attention"] * 2), 'layer_types has "linear_attention"'),
        ("gpt2", dict(sliding_window=8), "sliding_window is 8"),
        ("qwen3", dict(attention_bias=True), "attention_bias is true"),
        ("llama-tied-biased", dict(attention_bias=False), "the bias model.layers.0.self_attn."),
        ("llama-tied-biased", dict(mlp_bias=False), "the bias model.layers.0.mlp."),
        ("llama-tied-biased", dict(model_type="mistral"), "the mistral model of config.json has none"),
        ("neox", dict(attention_bias=False), "the bias gpt_neox.layers.0.attention."),
        ("llama", dict(transformers_weights="../model.safetensors"), "transformers_weights must name"),
        ("llama", dict(transformers_weights=["model.safetensors"]), "transformers_weights must name"),
        ("llama", dict(transformers_weights="other.safetensors"), "other.safetensors: this shard is missing"),
    ],
)
def test_refused_config(tmp_path, name, change, cause):
    assert cause in Checkpoint(tmp_path / name, name).edit(**change).refusal()


@pytest.mark.parametrize(
    "extra, cause",
    [({"lm_head.weight": np.zeros((352, 32), "i1")}, "has type I8"), ({"score.weight": np.zeros(2, "<f2")}, "score")],
)
def test_refused_tensor(model, extra, cause):
    assert cause in model.change_weights(lambda weights: weights.update(extra)).refusal()


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{\n"a": 1\n"b": 2}', "line 3"),
        ('{"a": ', "ends too soon"),
        ("[]", "an object was expected"),
        ("{} {}", "text follows"),
        ('{"a":' * 200, "limit of 128"),
    ],
)
def test_invalid_json(model, text, cause):
    (model / "config.json").write_text(text)
    assert cause in model.refusal()


@pytest.mark.parametrize("name", sorted(os.listdir(FIXTURES / "models")))
def test_llama_cpp_agrees(llama, tmp_path, name):
    out, text = tmp_path / "out.gguf", tmp_path / "text"
    ggkit("convert", FIXTURES / "models" / name, out, "--outtype", "f32")
    text.write_text(" ".join(json.loads((FIXTURES / "tokenizers" / "texts.json").read_text()) * 4))
    flags = ["-m", out, "-f", text, "-c", "32", "-t", "1"]
    ours = json.loads(ggkit("perplexity", *flags, "--chunks", 1, "--json").stdout)["perplexity"]
    # It sometimes exits before its last lines are out.
    runs = (subprocess.run([llama / "llama-perplexity", *flags, "-b", "32"], capture_output=True) for _ in range(20))
    theirs = next(filter(None, (re.search(rb"\[1\]([\d.]+),", run.stdout) for run in runs)))
    assert float(theirs[1]) == pytest.approx(ours, rel=2e-3)
