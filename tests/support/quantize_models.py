"""Made-up models for the quantize tests, and for the script that records what llama.cpp does with them."""

import numpy as np
from support import Gguf, Tensor

BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split()
CODEBOOK_TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()
WRITTEN_TYPES = [*BLOCK_TYPES, *CODEBOOK_TYPES, "MXFP4"]
CALIBRATED_RECIPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K_S IQ3_XXS IQ3_XS".split()
RECIPES = """Q2_K IQ3_S IQ3_M Q3_K_S Q3_K_M Q3_K_L IQ4_XS IQ4_NL MXFP4_MOE Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_0 Q5_1 Q5_K_S
             Q5_K_M Q6_K Q8_0 F16 BF16 F32""".split()
RECIPES += CALIBRATED_RECIPES
SPLIT = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
FUSED = "attn_qkv attn_output ffn_up ffn_down".split()
EXPERTS = "attn_q attn_k attn_v attn_output ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps".split()

# Each reaches other rules of the recipes.
OUTLINES = {
    "plain": dict(layers=32),
    "grouped-tied": dict(layers=22, kv_heads=2, tied=True),
    "narrow": dict(layers=9, kv_heads=4, columns=96),
    "70b": dict(layers=80, kv_heads=1),
    "experts": dict(layers=16, kv_heads=2, kinds=EXPERTS, experts=8),
    "shared": dict(layers=24, kinds=[*EXPERTS[:-1], "ffn_down_shexp", "ffn_down_exps"], experts=4),
    "fused": dict(layers=12, arch="gpt2", kinds=FUSED, tied=True),
    "falcon": dict(layers=32, arch="falcon", kv_heads=1, kinds=FUSED),
}


def tensor(values, type="F32"):
    values = np.asarray(values)
    return Tensor(type, values.shape[::-1], values.astype({"F32": "<f4", "F16": "<f2"}[type]).tobytes())


def floats(tensor):
    return np.frombuffer(tensor.data, {"F32": "<f4", "F16": "<f2"}[tensor.type]).reshape(tensor.shape[::-1])


def outline(layers, arch="llama", kv_heads=8, columns=256, kinds=SPLIT, tied=False, experts=0, rows=2):
    """A model's keys and tensor names, with a few random F16 rows in each matrix."""
    model = Gguf().set("general.architecture", arch, "string").set("general.file_type", 1, "u32")
    counts = {"block_count": layers, "context_length": 64, "embedding_length": columns, "feed_forward_length": columns}
    counts |= {"attention.head_count": 8, "attention.head_count_kv": kv_heads}
    counts |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    for key, count in counts.items():
        model.set(f"{arch}.{key}", count, "u32")
    model.set(f"{arch}.attention.layer_norm_{'rms_' if arch == 'llama' else ''}epsilon", 1e-5, "f32")
    names = ["token_embd"] + ["position_embd"] * (arch == "gpt2") + ["output"] * (not tied)
    names += [f"blk.{layer}.{kind}" for layer in range(layers) for kind in kinds]
    random = np.random.RandomState(1)
    for name in names:
        shape = (experts, rows, columns) if name.endswith("_exps") else (rows, columns)
        model.tensors[f"{name}.weight"] = tensor(random.normal(0, 0.03, shape), "F16")
    model.tensors["blk.0.attn_norm.weight"] = tensor(np.ones(columns))
    return model


def importance_matrix(sums, tokens=1000):
    """The GGUF form, from each weight's sums of squares."""
    file = Gguf().set("general.type", "imatrix", "string").set("imatrix.datasets", ["made-up"], "string[]")
    file.set("imatrix.chunk_count", 2, "u32").set("imatrix.chunk_size", tokens // 2, "u32")
    for name, values in sums.items():
        values = np.atleast_2d(values)
        file.tensors[f"{name}.in_sum2"] = tensor(values)
        file.tensors[f"{name}.counts"] = tensor(np.full((len(values), 1), tokens))
    return file


def even_importance(model):
    matrices = {name: t.shape for name, t in model.tensors.items() if len(t.shape) > 1}
    return importance_matrix({name: np.ones((*shape[2:], shape[0])) for name, shape in matrices.items()})


def summarize(types):
    """Each kind of tensor's type: one, or one for each layer where they differ."""
    kinds = {}
    for name in sorted(types, key=lambda name: (int(name.split(".")[1]) if name.startswith("blk.") else -1, name)):
        kinds.setdefault(name.split(".")[-2], []).append(types[name])
    return {kind: found[0] if len(set(found)) == 1 else " ".join(found) for kind, found in kinds.items()}


def error_trial():
    """A model whose matrices are normal, heavy-tailed and off-center, and importances from mild to lopsided."""
    random, shape = np.random.RandomState(2), (48, 512)
    model = outline(1, columns=512, kinds=[])
    weights = [random.normal(0, 0.02, shape), random.standard_t(4, shape) * 0.05, random.normal(0.1, 0.3, shape)]
    sums = {}
    for kind, values, spread in zip(["attn_q", "ffn_gate", "ffn_up"], weights, [2.5, 1, 0.3], strict=True):
        model.tensors[f"blk.0.{kind}.weight"] = tensor(values)
        sums[f"blk.0.{kind}.weight"] = random.lognormal(0, spread, shape[1]).astype("<f4")
    return model, sums
