"""ggkit convert: the families that need more than renaming, and the forms in which they are published."""

import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
from checkpoints import Checkpoint, write_safetensors
from support import DATA, GGKIT, ggkit, read_gguf

E, V, X, Y = 32, 352, 12, 32  # The fixture's width and vocabulary; the number and width of experts.
MOE = dict(num_experts=X, num_experts_per_tok=2, moe_intermediate_size=Y, norm_topk_prob=True)
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("<f4")


def attention(**more):
    shapes = dict(q_proj=(E, E), k_proj=(16, E), v_proj=(16, E), o_proj=(E, E)) | more
    return {f"self_attn.{name}.weight": normal(*shape) for name, shape in shapes.items()}


def dense():
    return {f"mlp.{name}_proj.weight": normal(E, E) for name in ("gate", "up", "down")}


def make(folder, layer, **config):
    """A checkpoint of one layer, with the fixture's tokenizer."""
    model = Checkpoint(folder)
    sizes = dict(hidden_size=E, intermediate_size=E, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
    usual = dict(head_dim=8, vocab_size=V, max_position_embeddings=256, tie_word_embeddings=True)
    (model / "config.json").write_text(json.dumps(sizes | usual | config))
    ones = np.ones(E, "<f4")
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones} | layer
    weights = {"model.embed_tokens.weight": np.ones((V, E), "<f4"), "model.norm.weight": ones}
    write_safetensors(model / "model.safetensors", weights | {f"model.layers.0.{k}": v for k, v in layer.items()})
    return model


def values(result, name, *shape):
    tensor = result.tensors[name]
    if tensor.type == "BF16":
        return (np.frombuffer(tensor.data, "<u2").astype("<u4") << 16).view("<f4").reshape(shape or -1)
    return np.frombuffer(tensor.data, {"F32": "<f4", "F16": "<f2"}[tensor.type]).reshape(shape or -1)


@pytest.fixture
def experts(tmp_path):
    layer = attention(q_norm=(8,), k_norm=(8,)) | {"mlp.gate.weight": normal(X, E)}
    layer |= {f"mlp.experts.{i}.{name}_proj.weight": normal(E, E) for i in range(X) for name in ("gate", "up", "down")}
    model = make(tmp_path / "moe", layer, model_type="qwen3_moe", **MOE)
    model.layer = layer
    return model


def test_experts_are_stacked_in_numeric_order(experts):
    expected = np.stack([experts.layer[f"mlp.experts.{i}.up_proj.weight"] for i in range(X)])
    assert (values(experts.convert(), "blk.0.ffn_up_exps.weight", X, Y, E) == expected).all()


def test_stacked_experts_give_the_same_file(experts):
    def stack(weights):
        at = "model.layers.0.mlp.experts."
        gate, up, down = ([weights.pop(f"{at}{i}.{n}_proj.weight") for i in range(X)] for n in ("gate", "up", "down"))
        weights.update({at + "gate_up_proj": np.concatenate([gate, up], axis=1), at + "down_proj": np.stack(down)})

    before = experts.bytes()
    assert experts.change_weights(stack).bytes() == before


@pytest.mark.parametrize("number", [0, 5, X - 1])
def test_a_missing_expert_is_named(experts, number):
    experts.change_weights(lambda weights: weights.pop(f"model.layers.0.mlp.experts.{number}.up_proj.weight"))
    assert f"expert {number} of ffn_up_exps in layer 0 is missing" in experts.refusal()


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(norm_topk_prob=False), "norm_topk_prob is false"),
        (dict(mlp_only_layers=[0]), "mlp_only_layers is [0]"),
        (dict(num_experts_per_tok=None), "num_experts_per_tok is missing"),
        (dict(num_experts_per_tok=13), "expert_used_count is 13"),
        (dict(model_type="gpt_oss", swiglu_limit=5), "swiglu_limit is 5"),
        (dict(model_type="gpt_oss", layer_types=["chunked_attention"]), '"chunked_attention"'),
        (dict(model_type="gpt_oss", layer_types=[]), "layer_types has 0 items for 1 layers"),
        (dict(model_type="gemma3_text", use_bidirectional_attention=True), "use_bidirectional_attention is true"),
        (dict(model_type="gemma2", attn_logit_softcapping=None), "attn_logit_softcapping is missing"),
        (dict(model_type="gemma4_text", per_layer_config={"0": dict(rms_norm_eps=1)}), "sets rms_norm_eps of layer 0"),
        (dict(model_type="qwen3_5_text", linear_value_head_dim=64), "linear_value_head_dim differs"),
        (dict(model_type="deepseek_v3", rope_interleave=False), "rope_interleave is false"),
        (dict(model_type="granitemoehybrid", time_step_limit=[0, 1]), "time_step_limit is [0,1]"),
        (dict(model_type="nemotron_h", moe_latent_size=8), "moe_latent_size is 8"),
        (dict(model_type="falcon", alibi=True), "alibi is true"),
        (dict(model_type="bert", position_embedding_type="relative_key"), '"relative_key"'),
        (dict(model_type="phi3", rope_scaling=dict(type="longrope", long_factor=[1])), "long_factor must list 4"),
    ],
)
def test_settings_that_cannot_be_stored_are_refused(experts, change, cause):
    assert cause in experts.edit(**change).refusal()


def test_fp8_is_scaled_block_by_block(tmp_path):
    known = {0x38: 1, 0xC4: -3, 0x01: 2**-9, 0x7E: 448, 0x00: 0}
    codes, scales = RANDOM.choice(list(known), (E, E)).astype("u1"), np.array([[1, 2], [4, 8], [0.5, 0.25]], "<f4")
    layer = attention() | dense() | {"mlp.up_proj.weight": codes.view("S1"), "mlp.up_proj.weight_scale_inv": scales}
    packing = dict(quant_method="fp8", weight_block_size=[12, 20])
    model = make(tmp_path / "fp8", layer, model_type="llama", quantization_config=packing)
    expected = np.vectorize(known.get, otypes="f")(codes) * np.kron(scales, np.ones((12, 20)))[:E, :E]
    assert (values(model.convert(), "blk.0.ffn_up.weight", E, E) == expected).all()
    model.out.unlink()
    assert "cannot scale" in model.edit(quantization_config=packing | dict(weight_block_size=[8, 8])).refusal()
    model.change_weights(lambda weights: weights.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    assert "up_proj.weight_scale_inv is missing" in model.refusal()


def test_gpt_oss_is_the_same_in_mxfp4_and_unpacked(tmp_path):
    common = attention() | {"self_attn.sinks": normal(4), "mlp.router.weight": normal(X, E)}
    common |= {k.replace(".weight", ".bias"): normal(len(v)) for k, v in common.items() if k.endswith(".weight")}
    packed, plain, table = {}, {}, np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "<f4")
    for name, rows in ("mlp.experts.gate_up_proj", 2 * Y), ("mlp.experts.down_proj", E):
        codes, scales = RANDOM.integers(0, 16, (X, rows, 1, 32), "u1"), RANDOM.integers(120, 130, (X, rows, 1), "u1")
        packed |= {name + "_blocks": codes[..., ::2] | codes[..., 1::2] << 4, name + "_scales": scales}
        plain[name] = (np.append(table, -table)[codes[:, :, 0]] * 2 ** (scales.astype("<f4") - 127)).swapaxes(1, 2)
        common[name + "_bias"] = normal(X, rows)
    config = dict(model_type="gpt_oss", **MOE)
    model = make(tmp_path / "packed", common | packed, **config, quantization_config=dict(quant_method="mxfp4"))
    kept, out = model.convert(), tmp_path / "out.gguf"
    assert kept.tensors["blk.0.ffn_up_exps.weight"].type == "MXFP4" and kept.values["general.file_type"] == 38
    for command, attention_type in [
        (["convert", model.folder, out, "--outtype", "f16"], "F16"),
        (["quantize", model.out, out, "Q8_0"], "Q8_0"),
    ]:
        assert "stay MXFP4" in ggkit(*command, "--force").stderr
        result = read_gguf(out).tensors
        assert result["blk.0.attn_q.weight"].type == attention_type
        assert all(result[name] == tensor for name, tensor in kept.tensors.items() if "_exps" in name)
    ggkit("quantize", model.out, out, "Q8_0", "--allow-requantize", "--force")
    assert read_gguf(out).tensors["blk.0.ffn_up_exps.weight"].type == "Q8_0"

    ggkit("quantize", model.out, out, "F32", "--force")
    for result in make(tmp_path / "plain", common | plain, **config).convert(), read_gguf(out):
        for role, name, part in ("gate", "gate_up", np.s_[::2]), ("up", "gate_up", np.s_[1::2]), ("down", "down", ...):
            name, role = f"mlp.experts.{name}_proj", f"blk.0.ffn_{role}_exps"
            assert (values(result, role + ".weight", X, E, E) == plain[name][:, :, part].swapaxes(1, 2)).all()
            assert (values(result, role + ".bias", X, E) == common[name + "_bias"][:, part]).all()


def test_qwen35_deals_value_heads_and_leaves_out_the_vision_tower(tmp_path):
    shapes = dict(in_proj_qkv=(40, E), in_proj_z=(24, E), in_proj_a=(6, E), in_proj_b=(6, E), conv1d=(40, 1, 4))
    layer = {f"linear_attn.{k}.weight": normal(*v) for k, v in (shapes | dict(norm=(4,), out_proj=(E, 24))).items()}
    layer |= dense() | {"linear_attn.A_log": normal(6), "linear_attn.dt_bias": normal(6)}
    heads = dict(linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=4, linear_value_head_dim=4)
    model = make(tmp_path / "qwen", layer, model_type="qwen3_5_text", **heads)
    result, order = model.convert(), [0, 3, 1, 4, 2, 5]
    assert np.allclose(values(result, "blk.0.ssm_a"), -np.exp(layer["linear_attn.A_log"][order]), rtol=1e-6)
    stored = layer["linear_attn.out_proj.weight"].reshape(E, 6, 4)
    assert (values(result, "blk.0.ssm_out.weight", E, 6, 4) == stored[:, order]).all()
    stored = layer["linear_attn.conv1d.weight"].reshape(10, 4, 4)
    assert (values(result, "blk.0.ssm_conv1d.weight", 10, 4, 4) == stored[[0, 1, 2, 3, 4, 7, 5, 8, 6, 9]]).all()
    assert (values(result, "blk.0.attn_norm.weight") == 2).all()
    assert (values(result, "blk.0.ssm_norm.weight") == layer["linear_attn.norm.weight"]).all()

    alone, text = model.out.read_bytes(), json.loads((model / "config.json").read_text())
    weights = {name.replace("model.", "model.language_model."): v for name, v in model.take_weights().items()}
    write_safetensors(model / "model.safetensors", weights | {"model.visual.proj.weight": normal(2, 3, 2, 2, 2)})
    (model / "config.json").write_text(json.dumps(dict(model_type="qwen3_5", text_config=text)))
    assert model.bytes() == alone and "left out" in model.notes


def test_gemmas_queries_take_an_unusual_scale(tmp_path):
    layer = attention(q_norm=(8,), k_norm=(8,)) | dense()
    layer |= {f"{at}_feedforward_layernorm.weight": normal(E) for at in ("pre", "post")}
    result = make(tmp_path / "gemma", layer, model_type="gemma3_text", query_pre_attn_scalar=32).convert()
    assert (values(result, "blk.0.attn_q_norm.weight") == (1 + layer["self_attn.q_norm.weight"]) / 2).all()


@pytest.mark.parametrize("family", ["experts", "scaled queries"])
def test_an_adapter_does_what_merging_the_checkpoint_does(experts, tmp_path, family):
    norms = {f"{at}_feedforward_layernorm.weight": normal(E) for at in ("pre", "post")}
    gemma = dict(model_type="gemma2", query_pre_attn_scalar=32, attn_logit_softcapping=50, final_logit_softcapping=30)
    model = experts if family == "experts" else make(tmp_path / "gemma", attention() | dense() | norms, **gemma)
    model.change_weights(lambda weights: weights.update({"model.embed_tokens.weight": normal(V, E) / 4})).convert()
    base, lora, factors = model.out.rename(tmp_path / "base.gguf"), tmp_path / "lora", {}

    def merge(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            a, b = normal(2, weights[name].shape[1]) / 2, normal(len(weights[name]), 2) / 2
            factors.update(
                {f"base_model.model.{name[:-7]}.lora_{x}.weight": v for x, v in zip("AB", (a, b), strict=True)}
            )
            weights[name] = weights[name] + 3 / 2 * b @ a

    expected = model.change_weights(merge).convert()
    lora.mkdir()
    write_safetensors(lora / "adapter_model.safetensors", factors)
    (lora / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 3}')
    ggkit("quantize", base, tmp_path / "merged.gguf", "--lora", lora)
    merged = read_gguf(tmp_path / "merged.gguf")
    assert all(np.allclose(values(merged, name), values(expected, name), atol=1e-5) for name in expected.tensors)
    command = ["perplexity", "-f", DATA / "measure" / "text.txt", "-c", 32, "--chunks", 2, "--json", "-m"]
    for device in "scalar", "cpu":
        applied, whole, plain = (
            json.loads(ggkit(*command, *words, "--device", device).stdout)["perplexity"]
            for words in ([base, "--lora", lora], [model.out], [base])
        )
        assert applied == pytest.approx(whole, rel=1e-3) and plain != pytest.approx(whole, rel=1e-2)


def test_yarn_and_longrope_in_a_llama(tmp_path):
    model = make(tmp_path / "llama", attention() | dense(), model_type="llama")
    yarn = dict(type="yarn", factor=4, original_max_position_embeddings=64, attention_factor=1)
    keys = model.edit(rope_scaling=yarn).convert().values
    assert [keys[f"llama.rope.scaling.{k}"] for k in ("type", "factor", "original_context_length")] == ["yarn", 4, 64]
    assert keys["llama.rope.scaling.attn_factor"] == pytest.approx(1 / (1 + 0.1 * math.log(4)))
    factors = dict(long_factor=[1, 2, 3, 4], short_factor=[1, 1, 1, 2], original_max_position_embeddings=64)
    result = model.edit(rope_scaling=dict(type="longrope", **factors)).convert()
    assert list(values(result, "rope_factors_long.weight")) == [1, 2, 3, 4]
    assert result.values["llama.rope.scaling.attn_factor"] == pytest.approx(math.sqrt(4 / 3))
    keys = model.edit(sliding_window=100).convert().values
    assert (keys["llama.context_length"], keys["llama.rope.scaling.attn_factor"]) == pytest.approx(
        (100, (4 / 3) ** 0.5)
    )


@pytest.mark.parametrize("mode, number", [(dict(pooling_mode_lasttoken=True), 3), (dict(pooling_mode="cls"), 2)])
def test_pooling_comes_from_sentence_transformers(tmp_path, mode, number):
    model = Checkpoint(tmp_path / "model")
    (model / "modules.json").write_text('[{"path": "pool", "type": "sentence_transformers.models.Pooling"}]')
    assert "pool/config.json: it is missing" in model.refusal()
    (model / "pool").mkdir()
    assert model.edit("pool/config.json", **mode).convert().values["llama.pooling_type"] == number


def test_an_encoder_with_a_further_module_is_refused(tmp_path):
    model = make(tmp_path / "bert", {}, model_type="bert")
    (model / "modules.json").write_text('[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]')
    assert "models.Dense is not supported" in model.refusal()


def test_a_classifier_is_refused_as_such(tmp_path):
    model = make(tmp_path / "bert", {}, model_type="bert")
    write_safetensors(model / "model.safetensors", {"classifier.weight": normal(1, E)})
    assert "classifier or reranker" in model.refusal()


def test_a_name_that_llama_cpp_takes_for_phi3s_is_respelled(tmp_path):
    model = Checkpoint(tmp_path / "my-Phi-3.5")
    assert "llama.cpp cannot load" in ggkit("convert", model.folder, model.out).stderr
    assert read_gguf(model.out).values["general.name"] == "my-Phi 3.5"


def test_every_family_gives_transformers_answer(shared):
    command = [shared / "check-zoo", shared / "zoo", "--ggkit", GGKIT, "--only", "convert", "--flags=-t 1"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_gemma4_in_the_older_spelling(shared, tmp_path):
    folder = shutil.copytree(shared / "zoo/gemma4-moe", tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    (folder / "config.json").write_text(json.dumps(config | dict(global_head_dim=64, num_global_key_value_heads=1)))
    ggkit("convert", folder, tmp_path / "m.gguf")
    ours, theirs = read_gguf(tmp_path / "m.gguf").values, read_gguf(shared / "zoo/gemma4-moe.gguf").values
    for key in "gemma4.attention.head_count_kv", "gemma4.attention.key_length", "gemma4.attention.key_length_swa":
        assert ours[key] == theirs[key]
