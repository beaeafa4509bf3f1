"""Today's architectures, and `ggkit embed`. tests/unit/test_families.c tries every way of feeding them."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from support import BUILD, DATA, GGKIT, ROOT, TINY_MODEL, Tensor, ggkit, read_gguf, refusal

TEXTS = ["The king", "A horse, a horse, my kingdom for a horse"]


def embed(model, *args, **options):
    return np.array(json.loads(ggkit("embed", "-m", model, "--json", "-t", 1, *args, **options).stdout))


def perplexity(model):
    result = ggkit("perplexity", model, "-f", DATA / "measure" / "text.txt", "-c", 64, "--chunks", 2, "--json")
    return json.loads(result.stdout)["perplexity"]


def test_vectors_have_unit_length_and_print_alike_either_way():
    vectors = embed(TINY_MODEL, "-p", TEXTS[0], "-p", TEXTS[1])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 1], abs=1e-5)
    plain = ggkit("embed", TINY_MODEL, "-p", TEXTS[0], "-p", TEXTS[1], "-t", 1).stdout
    assert np.array_equal([[float(word) for word in line.split()] for line in plain.splitlines()], vectors)


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_file_has_a_text_on_each_line_however_it_was_saved(tmp_path, end):
    path = tmp_path / "some texts.txt"
    path.write_bytes(f"\ufeff{TEXTS[0]}{end}{end}  {end}{TEXTS[1]}".encode())
    assert np.array_equal(embed(TINY_MODEL, "-f", path), embed(TINY_MODEL, "-p", TEXTS[0], "-p", TEXTS[1]))


def test_pooling_follows_the_key(tmp_path):
    def pooled(kind):
        model = read_gguf(TINY_MODEL).set("llama.pooling_type", kind, "u32").write(tmp_path / f"{kind}.gguf")
        return embed(model, "-p", TEXTS[0], "-p", TEXTS[1], "--device", "scalar")

    mean, first, last = map(pooled, (1, 2, 3))
    assert np.array_equal(first[0], first[1])  # A decoder's first token is BOS, and sees no other.
    assert np.array_equal(last, pooled(0))
    assert not np.allclose(mean, last, atol=0.01)
    reranker = read_gguf(TINY_MODEL).set("llama.pooling_type", 4, "u32").write(tmp_path / "rank.gguf")
    assert "pooling_type is 4" in refusal("embed", reranker, "-p", "a")


def test_a_long_text_is_refused_and_not_cut():
    assert "text 2 has" in refusal("embed", TINY_MODEL, "-c", 8, "-p", "a", "-p", TEXTS[1] * 3)
    assert "-p TEXT" in refusal("embed", TINY_MODEL, status=2)


def test_fused_tensors_and_side_scales_are_the_same_model(tmp_path):
    model = read_gguf(TINY_MODEL)
    for whole, parts in (("attn_qkv", ("attn_q", "attn_k", "attn_v")), ("ffn_up", ("ffn_gate", "ffn_up"))):
        pieces = [model.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        shape = (pieces[0].shape[0], sum(piece.shape[1] for piece in pieces))
        model.tensors[f"blk.0.{whole}.weight"] = Tensor("Q4_0", shape, b"".join(piece.data for piece in pieces))
    for name, scale in (("attn_v", 4), ("attn_output", 0.25)):
        model.tensors[f"blk.1.{name}.scale"] = Tensor("F32", (1,), np.float32(scale).tobytes())
    assert perplexity(model.write(tmp_path / "same.gguf")) == pytest.approx(perplexity(TINY_MODEL), rel=1e-4)
    del model.tensors["blk.1.attn_v.scale"]
    assert perplexity(model.write(tmp_path / "other.gguf")) != pytest.approx(perplexity(TINY_MODEL), rel=0.01)


def tiny_as(arch):
    """The tiny model under another architecture's name, with gains for the norms of its branches' results."""
    model = read_gguf(TINY_MODEL).set("general.architecture", arch)
    for key in [key for key in model.values if key.startswith("llama.")]:
        model.set(arch + key.removeprefix("llama"), model.values.pop(key), model.types[key])
    for layer in range(model.values[f"{arch}.block_count"]):
        for name in ("post_attention_norm", "post_ffw_norm"):
            model.tensors[f"blk.{layer}.{name}.weight"] = model.tensors[f"blk.{layer}.attn_norm.weight"]
    return model


def test_gemma2_has_its_caps_without_their_keys(tmp_path):
    def capped(**caps):
        model = tiny_as("gemma2")
        for name, cap in caps.items():
            model.set(f"gemma2.{name}_logit_softcapping", cap, "f32")
        return perplexity(model.write(tmp_path / "m.gguf"))

    assert capped() == capped(attn=50, final=30)
    assert capped() not in (capped(attn=0, final=30), capped(attn=50, final=0))


def test_glm4_with_sections_rotates_halves(tmp_path):
    model = tiny_as("glm4")
    expected = perplexity(model.write(tmp_path / "adjacent.gguf"))
    pairs = model.values["glm4.rope.dimension_count"] // 2
    for name, tensor in model.tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            rows = np.frombuffer(tensor.data, np.uint8).reshape(tensor.shape[1] // pairs // 2, pairs, 2, -1)
            tensor.data = rows.swapaxes(1, 2).tobytes()
    assert perplexity(model.write(tmp_path / "wrong.gguf")) != pytest.approx(expected, rel=0.01)
    model.set("glm4.rope.dimension_sections", [pairs - 2, 1, 1, 0], "i32[]")
    assert perplexity(model.write(tmp_path / "halves.gguf")) == pytest.approx(expected, rel=2e-3)


def test_temperature_has_a_length_of_its_own(tmp_path):
    def with_length(key):
        model = read_gguf(TINY_MODEL).set("llama.attention.temperature_scale", 0.5, "f32")
        return perplexity(model.set(f"llama.{key}", 16, "u32").write(tmp_path / "m.gguf"))

    own = with_length("attention.temperature_length")
    assert own == with_length("rope.scaling.original_context_length") != perplexity(TINY_MODEL)


def test_early_qwen2moe_files_give_only_a_dense_width(shared, tmp_path):
    model = read_gguf(shared / "zoo" / "qwen2moe.gguf")
    expected = perplexity(model.write(tmp_path / "new.gguf"))
    width = model.values.pop("qwen2moe.expert_feed_forward_length")
    model.set("qwen2moe.feed_forward_length", width * model.values["qwen2moe.expert_used_count"])
    assert perplexity(model.write(tmp_path / "early.gguf")) == expected


@pytest.mark.parametrize(("family", "name"), [("qwen35", "ssm_out"), ("lfm2", "shortconv.out_proj")])
def test_a_recurrent_layer_takes_side_scales(shared, tmp_path, family, name):
    model = read_gguf(shared / "zoo" / f"{family}.gguf")
    model.tensors[f"blk.0.{name}.scale"] = Tensor("F32", (1,), np.float32(4).tobytes())
    scaled = perplexity(model.write(tmp_path / "beside.gguf"))
    del model.tensors[f"blk.0.{name}.scale"]
    weight = model.tensors[f"blk.0.{name}.weight"]
    weight.data = (np.frombuffer(weight.data, np.float16) * np.float16(4)).tobytes()
    assert scaled == pytest.approx(perplexity(model.write(tmp_path / "within.gguf")), rel=1e-4)


def test_rotated_weights_are_refused(tmp_path):
    model = read_gguf(TINY_MODEL).set("prism.hadamard.block_size", 128, "u32").write(tmp_path / "m.gguf")
    assert "prism.hadamard" in refusal("run", model, "a")


@pytest.mark.parametrize("device", ["cpu", "scalar"])
def test_the_zoo_gives_the_answers_of_transformers(shared, device):
    command = [shared / "check-zoo", shared / "zoo", "--ggkit", GGKIT, "--only", " run", f"--flags=--device {device}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_zoo_gives_the_same_logits_however_it_is_fed(shared, tmp_path):
    models = [shutil.copy(model, tmp_path) for model in (shared / "zoo").glob("*.gguf")]
    result = subprocess.run([BUILD / "tests" / "test_families", *models], cwd=ROOT, capture_output=True, text=True)
    assert models and result.returncode == 0, result.stdout + result.stderr


def test_an_encoder_is_sent_to_embed(shared):
    assert "ggkit embed" in refusal("run", shared / "zoo" / "bert.gguf", "a")
    assert ggkit("bench", shared / "zoo" / "bert.gguf", "-p", 8, "-n", 0, status=1).stdout == ""
