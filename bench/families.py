"""Times ggkit against its peers on generated models with experts, a delta net and windows, in Q4_K_M."""

import argparse
import json
import struct
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import models
from common import GGKIT, alternate, processor, ratio, run, summary

Tensors = Iterator[tuple[str, tuple[int, ...], str]]
WIDTH, LAYERS = 2048, 8  # The vocabularies are cut in proportion to the layers.
GEMMA_WIDTH, GEMMA_WINDOWS = 2560, [i % 6 != 5 for i in range(LAYERS)]


def attention(heads: int, kv_heads: int, size: int, gated: bool, better: str, width: int = WIDTH) -> Tensors:
    yield "attn_q.weight", (width, heads * size * (1 + gated)), "Q4_K"
    yield "attn_k.weight", (width, kv_heads * size), "Q4_K"
    yield "attn_v.weight", (width, kv_heads * size), better
    yield "attn_output.weight", (heads * size, width), "Q4_K"
    yield from ((f"attn_{part}_norm.weight", (size,), "F32") for part in "qk")


def qwen3moe_layer(_: int, better: str) -> Tensors:
    """As in Qwen3-30B-A3B, which has 48."""
    yield from attention(32, 4, 128, False, better)
    yield "ffn_norm.weight", (WIDTH,), "F32"
    yield "ffn_gate_inp.weight", (WIDTH, 128), "F32"
    yield from ((f"ffn_{part}_exps.weight", (WIDTH, 768, 128), "Q4_K") for part in ("gate", "up"))
    yield "ffn_down_exps.weight", (768, WIDTH, 128), better


def qwen35_layer(index: int, better: str) -> Tensors:
    """As in Qwen3.5-2B, which has 24."""
    if index % 4 == 3:
        yield from attention(8, 2, 256, True, better)
    else:
        yield "attn_qkv.weight", (WIDTH, 6144), better
        yield from ((f"{name}.weight", (WIDTH, 2048), "Q4_K") for name in ("attn_gate", "ssm_out"))
        yield from ((f"ssm_{part}.weight", (WIDTH, 16), "Q4_K") for part in ("alpha", "beta"))
        yield "ssm_conv1d.weight", (4, 6144), "F32"
        yield from ((name, (16,), "F32") for name in ("ssm_a", "ssm_dt.bias"))
        yield "ssm_norm.weight", (128,), "F32"
    yield "post_attention_norm.weight", (WIDTH,), "F32"
    yield from ((f"ffn_{part}.weight", (WIDTH, 6144), "Q4_K") for part in ("gate", "up"))
    yield "ffn_down.weight", (6144, WIDTH), better


def gemma4_layer(index: int, better: str) -> Tensors:
    """As in Gemma 4 E4B, which has 42, but with none that shares a cache."""
    yield from attention(8, 2, 256 if GEMMA_WINDOWS[index] else 512, False, better, GEMMA_WIDTH)
    yield from (
        (f"{name}_norm.weight", (GEMMA_WIDTH,), "F32") for name in ("post_attention", "ffn", "post_ffw", "post")
    )
    yield from ((f"ffn_{part}.weight", (GEMMA_WIDTH, 10240), "Q4_K") for part in ("gate", "up"))
    yield "ffn_down.weight", (10240, GEMMA_WIDTH), better
    yield "inp_gate.weight", (GEMMA_WIDTH, 256), "Q4_K"
    yield "proj.weight", (256, GEMMA_WIDTH), "Q4_K"


def gemma4_inputs(shape: models.Shape) -> Tensors:
    yield "rope_freqs.weight", (256,), "F32"
    yield "per_layer_token_embd.weight", (256 * LAYERS, shape.vocab), "Q6_K"
    yield "per_layer_model_proj.weight", (GEMMA_WIDTH, 256 * LAYERS), "BF16"
    yield "per_layer_proj_norm.weight", (256,), "F32"


def head_keys(size: int) -> dict[str, int]:
    return {"attention.key_length": size, "attention.value_length": size, "rope.dimension_count": size}


EXPERTS = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
DELTA_NET = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16}
WINDOWS = {"attention.sliding_window": 512, "embedding_length_per_layer_input": 256}
WINDOWS |= {f"{key}_swa": size for key, size in head_keys(256).items()}
FAMILIES = {
    "gemma4": (models.Shape(GEMMA_WIDTH, 10240, LAYERS, 8, 2, 49920), gemma4_layer, head_keys(512) | WINDOWS),
    "qwen3moe": (models.Shape(WIDTH, 6144, LAYERS, 32, 4, 25344), qwen3moe_layer, head_keys(128) | EXPERTS),
    "qwen35": (
        models.Shape(WIDTH, 6144, LAYERS, 8, 2, 82752),
        qwen35_layer,
        head_keys(256) | DELTA_NET | {"ssm.inner_size": 2048, "rope.dimension_count": 64},
    ),
}


def write_model(path: Path, arch: str) -> None:
    shape, layer, counts = FAMILIES[arch]
    pairs = {key.replace("llama.", f"{arch}."): value for key, value in models.metadata(shape, "Q4_K_M").items()}
    pairs["general.architecture"] = struct.pack("<I", 8) + models.string(arch)
    pairs |= {f"{arch}.{key}": struct.pack("<II", 4, count) for key, count in counts.items()}
    if arch == "qwen35":
        pairs["qwen35.rope.dimension_sections"] = struct.pack("<IIQ4i", 9, 5, 4, 11, 11, 10, 0)
    table: list[tuple[str, tuple[int, ...], str]] = [("token_embd.weight", (shape.width, shape.vocab), "Q6_K")]
    table.append(("output_norm.weight", (shape.width,), "F32"))
    if arch == "gemma4":
        pairs["gemma4.attention.sliding_window_pattern"] = struct.pack("<IIQ", 9, 7, LAYERS) + bytes(GEMMA_WINDOWS)
        table += gemma4_inputs(shape)
    for i in range(LAYERS):
        table.append((f"blk.{i}.attn_norm.weight", (shape.width,), "F32"))
        table += [(f"blk.{i}.{name}", dims, kind) for name, dims, kind in layer(i, "Q6_K" if i % 2 else "Q4_K")]
    models.write_gguf(path, table, pairs)


def tokens_per_second(command: list[object], prompt: int, generated: int) -> float:
    return float(json.loads(run([*command, "-r", 1, "-p", prompt, "-n", generated]).stdout)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of a native llama-bench")
    parser.add_argument("--ik", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES)
    args = parser.parse_args()
    print(processor())
    for arch in args.only:
        with tempfile.TemporaryDirectory() as folder:
            write_model(model := Path(folder, "model.gguf"), arch)
            models.evict(model)
            flags = ["-m", model, "-t", args.threads]
            commands: dict[str, list[object]] = {"ggkit": [GGKIT, "bench", "--json", *flags]}
            commands["llama.cpp"] = [args.llama / "llama-bench", "-o", "json", *flags]
            if args.ik:
                commands["ik_llama.cpp -rtr"] = [args.ik / "llama-bench", "-o", "json", "-fa", 1, "-rtr", 1, *flags]
            for task, counts in {"prefill": (512, 0), "decode": (0, 64)}.items():
                timers = {name: partial(tokens_per_second, command, *counts) for name, command in commands.items()}
                speeds = alternate(timers, args.rounds)
                figures = ", ".join(f"{name} {summary(samples)}" for name, samples in speeds.items())
                lead = min(ratio(speeds["ggkit"], samples) for name, samples in speeds.items() if name != "ggkit")
                print(f"{arch} {task}: {figures} tokens/s, ratio {lead:.2f}", flush=True)


if __name__ == "__main__":
    main()
