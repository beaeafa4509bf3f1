"""Importances and sensitivities where there is no backward pass: experts, and a gate fused with its up matrix."""

import json
import re

import numpy as np
import pytest
from quantize_models import floats, tensor
from support import DATA, TINY_MODEL, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
CHUNKS = ["-c", 64, "--chunks", 24, "-t", 1]
TOKENS, EXPERTS, USED = 64 * 24, 4, 2


def dense(folder):
    """The tiny model in F32, moved off the grid of Q4_0."""
    ggkit("quantize", TINY_MODEL, folder / "dense.gguf", "F32", "--allow-requantize")
    model, random = read_gguf(folder / "dense.gguf"), np.random.default_rng(2)
    model.values.pop("ggkit.hash.xxh3")
    for name, stored in model.tensors.items():
        values = floats(stored)
        if values.ndim == 2:
            model.tensors[name] = tensor(values + values.std() * random.uniform(-0.2, 0.2, values.shape))
    return model


def with_experts(model):
    """Each expert is the dense feed-forward with its units in another order, so routing changes no result. The first
    three rows of a router add up to 0, and the last equals the first, which wins ties; with one expert used, the last
    is therefore never chosen."""
    random = np.random.default_rng(3)
    model.set("llama.expert_count", EXPERTS, "u32").set("llama.expert_used_count", USED, "u32")
    for layer in range(2):
        gate, up, down = (
            floats(model.tensors.pop(f"blk.{layer}.ffn_{kind}.weight")) for kind in ("gate", "up", "down")
        )
        orders = [np.roll(np.arange(len(gate)), 5 * expert) for expert in range(EXPERTS)]
        router = random.normal(0, 0.1, (EXPERTS, gate.shape[1]))
        router[2], router[3] = -router[0] - router[1], router[0]
        parts = {"inp": router, "exps": [gate[order] for order in orders]}
        parts = {f"gate_{kind}": values for kind, values in parts.items()}
        parts |= {"up_exps": [up[order] for order in orders], "down_exps": [down[:, order] for order in orders]}
        model.tensors |= {f"blk.{layer}.ffn_{kind}.weight": tensor(values) for kind, values in parts.items()}
    return model


def distinct(model):
    """Equal experts would be rounded alike, and their errors would add up as those of real ones do not."""
    random = np.random.default_rng(4)
    for name in [name for name in model.tensors if "_exps" in name]:
        values = floats(model.tensors[name])
        model.tensors[name] = tensor(values + values.std() * random.uniform(-0.3, 0.3, values.shape))
    return model


def fused(model):
    for name in [name for name in model.tensors if name.endswith(("ffn_gate.weight", "ffn_gate_exps.weight"))]:
        up = name.replace("gate", "up")
        both = np.concatenate([floats(model.tensors.pop(name)), floats(model.tensors.pop(up))], axis=-2)
        model.tensors[name.replace("gate", "gate_up") if "exps" in name else up] = tensor(both)
    return model


def renamed(model, arch):
    model.values, model.types = (
        {key.replace("llama.", f"{arch}."): value for key, value in keys.items()}
        for keys in (model.values, model.types)
    )
    return model.set("general.architecture", arch)


def calibrate(model, path):
    imatrix = path.with_suffix(".imatrix")
    ggkit("imatrix", model.write(path), "-f", TEXT, *CHUNKS, "-o", imatrix, "--gradient-tokens", 8 * TOKENS)
    return [path, "--imatrix", imatrix, "-t", 1]


def sums(source):
    return {name: floats(stored) for name, stored in read_gguf(source[2]).tensors.items() if stored.type == "F32"}


def divergences(base, *others):
    command = ["compare", base, *others, "-f", TEXT, "-c", 32, "--chunks", 48, "-t", 1, "--json"]
    return [row["kl_mean"] for row in json.loads(ggkit(*command).stdout)["models"][1:]]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    forms = {"dense": lambda model: model, "fused": fused, "experts": with_experts}
    forms["fused experts"] = lambda model: fused(with_experts(model))
    forms["distinct"] = lambda model: fused(distinct(with_experts(model)))
    folders = {name: tmp_path_factory.mktemp("form") for name in forms}
    return {name: calibrate(form(dense(folders[name])), folders[name] / "model.gguf") for name, form in forms.items()}


@pytest.mark.parametrize(("form", "up"), [("experts", "up"), ("fused experts", "gate_up")])
def test_the_experts_share_out_what_the_dense_model_sees(sources, form, up):
    plain, stacked = sums(sources["dense"]), sums(sources[form])
    for layer in "blk.0.ffn", "blk.1.ffn":
        counts = stacked[f"{layer}_{up}_exps.weight.counts"]
        assert counts.shape == (EXPERTS, 1) and counts.sum() == USED * TOKENS and len(set(counts.flat)) > 1
        ups, downs = stacked[f"{layer}_{up}_exps.weight.in_sum2"], stacked[f"{layer}_down_exps.weight.in_sum2"]
        assert ups.sum(0) == pytest.approx(USED * plain[f"{layer}_up.weight.in_sum2"], rel=2e-3)
        in_dense_order = sum(np.roll(row, -5 * expert) for expert, row in enumerate(downs))
        assert in_dense_order == pytest.approx(USED * plain[f"{layer}_down.weight.in_sum2"], rel=5e-3)


def test_a_fused_tensor_has_one_entry(sources):
    name = "blk.0.ffn_up.weight.in_sum2"
    assert sums(sources["fused"])[name] == pytest.approx(sums(sources["dense"])[name])


@pytest.mark.parametrize(
    ("form", "name"),
    [("fused", name) for name in ("token_embd", "output", "blk.0.attn_k", "blk.1.ffn_up")]
    + [("distinct", "blk.0.ffn_down_exps"), ("distinct", "blk.1.ffn_gate_up_exps")],
)
def test_the_estimate_for_one_tensor_is_what_it_measures(sources, tmp_path, form, name):
    """Within a quarter of a bit for each weight."""
    flags = [*sources[form], "--tensor-type", rf"^(?!{name}\.)=f32", "--target-size"]
    least = re.search(r"smallest is --target-size (\d+)", refusal("quantize", "--dry-run", *flags, 1))[1]
    report = json.loads(ggkit("quantize", *flags, least, tmp_path / "out.gguf", "--json").stdout)
    assert 0.7 < report["estimated_divergence"] / divergences(flags[0], tmp_path / "out.gguf")[0] < 1.41


def test_a_mix_beats_a_recipe_of_its_size(sources, tmp_path):
    source, recipe, mix = sources["experts"], tmp_path / "recipe.gguf", tmp_path / "mix.gguf"
    ggkit("quantize", *source, recipe, "Q4_0")
    target = recipe.stat().st_size
    ggkit("quantize", *source, mix, "--target-size", target)
    plain, mixed = divergences(source[0], recipe, mix)
    assert 0.99 * target <= mix.stat().st_size <= target and mixed < 0.7 * plain


def test_an_expert_that_no_token_chose_is_rounded_evenly(tmp_path):
    model = with_experts(dense(tmp_path)).set("llama.expert_used_count", 1)
    source, name = calibrate(model, tmp_path / "model.gguf"), "blk.0.ffn_down_exps.weight"
    assert [count > 0 for count in sums(source)[f"{name}.counts"].flat] == [True, True, True, False]
    ggkit("quantize", *source, tmp_path / "mix.gguf", "--target-bpw", 5)
    ggkit("quantize", *source, tmp_path / "weighted.gguf", "Q4_0", "--pure")
    ggkit("quantize", source[0], tmp_path / "plain.gguf", "Q4_0", "--pure")

    def error(path):
        ggkit("quantize", path, path.with_suffix(".f32"), "F32", "--allow-requantize")
        return np.linalg.norm(
            (floats(read_gguf(path.with_suffix(".f32")).tensors[name]) - floats(model.tensors[name]))[3]
        )

    assert error(tmp_path / "weighted.gguf") <= error(tmp_path / "plain.gguf")


def test_the_threads_do_not_change_the_matrix(sources, tmp_path):
    ggkit(
        "imatrix",
        sources["experts"][0],
        "-f",
        TEXT,
        *CHUNKS[:4],
        "--gradient-tokens",
        8 * TOKENS,
        "-t",
        2,
        "-o",
        tmp_path / "two.gguf",
    )
    assert read_gguf(tmp_path / "two.gguf").tensors == read_gguf(sources["experts"][2]).tensors


def test_pruning_must_not_move_a_layer_to_another_kind(tmp_path):
    model = renamed(dense(tmp_path), "smollm3").set("smollm3.block_count", 4)  # The fourth layer does not rotate.
    for name, stored in list(model.tensors.items()):
        if name.startswith("blk."):
            model.tensors[f"blk.{int(name[4]) + 2}{name[5:]}"] = stored
    command = ["quantize", model.write(tmp_path / "four.gguf"), tmp_path / "out.gguf", "COPY", "--prune-layers"]
    assert "a layer's place decides" in refusal(*command, 1)
    ggkit(*command, 3)


@pytest.mark.parametrize("name", ["output.weight", "blk.1.exp_probs_b.bias"])
def test_verify_finds_that_a_tensor_of_the_family_is_missing(tmp_path, name):
    model = renamed(with_experts(dense(tmp_path)), "minimax-m2")
    model.set("minimax-m2.expert_feed_forward_length", model.values["minimax-m2.feed_forward_length"], "u32")
    for layer in "blk.0", "blk.1":
        model.tensors[f"{layer}.exp_probs_b.bias"] = tensor(np.ones(EXPERTS))
        for part in "attn_q", "attn_k":
            model.tensors[f"{layer}.{part}_norm.weight"] = tensor(
                np.ones(model.tensors[f"{layer}.{part}.weight"].shape[1])
            )
    assert "those of a minimax-m2" in ggkit("verify", model.write(tmp_path / "whole.gguf")).stdout
    model.tensors.pop(name)
    assert f"{name} is missing" in ggkit("verify", model.write(tmp_path / "short.gguf"), status=1).stdout


def test_an_output_that_llama_cpp_would_not_load_is_not_untied(tmp_path):
    model = renamed(dense(tmp_path), "gemma2")
    model.tensors.pop("output.weight")
    assert "leave it tied" in refusal(
        "quantize", model.write(tmp_path / "in.gguf"), tmp_path / "out.gguf", "Q8_0", "--untie"
    )
