"""Small valid inputs for each fuzz target. Small matters: a mutation should usually land on structure."""

import json
import struct
import zipfile
from math import prod

import numpy as np
from checkpoints import write_safetensors, write_torch
from support import DATA, TENSOR_TYPES, Gguf, Tensor

WIDTH = 32


def tensor(type, *shape):
    _, block_len, block_bytes = TENSOR_TYPES[type]
    return Tensor(type, shape, b"\x20" * (prod(shape) // block_len * block_bytes))


def micro_gguf(arch, tokenizer, type):
    model = Gguf().set("general.architecture", arch, "string")
    counts = {"context_length": 8, "embedding_length": WIDTH, "block_count": 1, "feed_forward_length": WIDTH}
    for key, count in {**counts, "attention.head_count": 2, "attention.head_count_kv": 2}.items():
        model.set(f"{arch}.{key}", count, "u32")
    gated = arch in ("llama", "qwen3")
    model.set(f"{arch}.attention.layer_norm_{'rms_' * gated}epsilon", 1e-5, "f32")
    model.set(f"{arch}.rope.freq_base", 1e4, "f32").set(f"{arch}.attention.max_alibi_bias", 8, "f32")
    model.set(f"{arch}.use_parallel_residual", True, "bool")
    tokens = ["<unk>", "<s>", "</s>", "a", "b", "ab", "\u2581", "<0x0A>"]
    model.set("tokenizer.ggml.model", tokenizer, "string").set("tokenizer.ggml.tokens", tokens, "string[]")
    model.set("tokenizer.ggml.scores", [-1.0] * 8, "f32[]").set("tokenizer.ggml.merges", ["a b"], "string[]")
    model.set("tokenizer.ggml.token_type", [2, 3, 4, 1, 1, 1, 1, 6], "i32[]")
    model.set("tokenizer.ggml.pre", "gpt-2", "string").set("tokenizer.ggml.bos_token_id", 1, "u32")

    rows = {"attn_norm": 0, "ffn_norm": 0, "attn_output": WIDTH, "ffn_up": WIDTH, "ffn_down": WIDTH}
    rows |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate"], WIDTH) if gated else {"attn_qkv": 3 * WIDTH}
    for name, count in {"output_norm": 0, **{f"blk.0.{role}": count for role, count in rows.items()}}.items():
        model.tensors[f"{name}.weight"] = tensor(type, WIDTH, count) if count else tensor("F32", WIDTH)
        if not gated:
            model.tensors[f"{name}.bias"] = tensor("F32", count or WIDTH)
    for name in ["token_embd", "position_embd" if arch == "gpt2" else "output"]:
        model.tensors[f"{name}.weight"] = tensor("F16", WIDTH, 8)
    if arch == "qwen3":
        model.tensors |= {f"blk.0.attn_{part}_norm.weight": tensor("F32", WIDTH // 2) for part in "qk"}
    return model


def models():
    kinds = [("llama", "llama", "Q4_0"), ("qwen3", "gpt2", "Q5_1"), ("gpt2", "gpt2", "IQ4_NL")]
    kinds += [("mpt", "t5", "Q4_1"), ("gptneox", "gpt2", "Q5_0")]
    return [micro_gguf(*kind).to_bytes() for kind in kinds]


def containers():
    small = Gguf(tensors={"a": tensor("Q4_0", 32, 4), "b": tensor("Q4_K", 256)})
    small.set("general.architecture", "llama", "string").set("nested", [[1], []], "u16[][]").set("real", 1.0, "f64")
    experts = micro_gguf("llama", "llama", "Q4_0").set("llama.expert_count", 2, "u64")
    for role in ["ffn_gate", "ffn_up", "ffn_down"]:
        del experts.tensors[f"blk.0.{role}.weight"]
        experts.tensors |= {f"blk.0.{role}.{expert}.weight": tensor("Q4_0", WIDTH, WIDTH) for expert in range(2)}
    variants = [small.to_bytes(), small.to_bytes(version=1), small.to_bytes(order=">"), experts.to_bytes()]
    return variants + [small.set("general.alignment", 8, "u32").to_bytes(alignment=8), *models()]


def old_file(magic, header, tokens, scores, tensors, block_bytes=20, aligned=False):
    """Matrices are Q4_0."""
    out = bytearray(magic + b"".join(struct.pack("<f" if isinstance(word, float) else "<i", word) for word in header))
    for token in tokens:
        out += struct.pack("<I", len(token)) + token + (struct.pack("<f", -1) if scores else b"")
    for name, shape in tensors.items():
        matrix = len(shape) == 2 and block_bytes and "wpe" not in name
        out += struct.pack(f"<3I{len(shape)}I", len(shape), len(name), 2 if matrix else 0, *shape) + name.encode()
        out += bytes(-len(out) % 32 if aligned else 0)
        out += b"\x3c" * (prod(shape) // 32 * block_bytes if matrix else prod(shape) * 4)
    return bytes(out)


def old_files():
    square, vector, fused = (WIDTH, WIDTH), (WIDTH,), (WIDTH, 3 * WIDTH)
    pieces = [b" \xe2\x81\x87 ", b"", b"", *(bytes([byte]) for byte in range(256)), b" a"]
    v = len(pieces)
    llama = {"tok_embeddings.weight": (WIDTH, v), "norm.weight": vector, "output.weight": (WIDTH, v)}
    llama |= {f"layers.0.{name}_norm.weight": vector for name in ["attention", "ffn"]}
    llama |= {f"layers.0.attention.w{name}.weight": square for name in "qkvo"}
    llama |= {f"layers.0.feed_forward.w{name}.weight": square for name in "123"}
    header = [v, WIDTH, 32, 2, 1, 16, 2]
    yield old_file(b"lmgg", header, pieces, False, llama)
    yield old_file(b"fmgg", [1, *header], pieces, True, llama)
    yield old_file(b"tjgg", [1, *header], pieces, True, llama, aligned=True)
    yield old_file(b"tjgg", [3, *header], pieces, True, llama, 18, aligned=True)

    order = [*range(33, 127), *range(161, 173), *range(174, 256), *range(33), *range(127, 161), 173]
    bpe = [*(bytes([byte]) for byte in order), b"ab", b"abc", b"<|endoftext|>"]
    v = len(bpe)

    def with_biases(shapes, gain, weight, bias):
        named = {name + (weight if len(shape) == 2 else gain): shape for name, shape in shapes.items()}
        return named | {name + bias: shape[-1:] for name, shape in shapes.items()}

    layer = {"ln_1": vector, "ln_2": vector, "attn/c_attn": fused, "attn/c_proj": square}
    layer |= {"mlp/c_fc": square, "mlp/c_proj": square}
    gpt2 = with_biases({"model/ln_f": vector, **{f"model/h0/{k}": s for k, s in layer.items()}}, "/g", "/w", "/b")
    gpt2 |= {"model/wte": (WIDTH, v), "model/wpe": (WIDTH, 8)}
    yield old_file(b"lmgg", [v, 8, WIDTH, 2, 1, 1002, v], bpe, False, gpt2)

    layer = {"input_layernorm": vector, "post_attention_layernorm": vector, "attention.query_key_value": fused}
    layer |= dict.fromkeys(["attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"], square)
    neox = {"gpt_neox.final_layer_norm": vector, **{f"gpt_neox.layers.0.{k}": s for k, s in layer.items()}}
    neox = with_biases(neox, ".weight", ".weight", ".bias")
    neox |= {"gpt_neox.embed_in.weight": (WIDTH, v), "embed_out.weight": (WIDTH, v)}
    lossy = [token.decode(errors="replace").encode() for token in bpe]
    yield old_file(b"lmgg", [v, 8, WIDTH, 2, 1, 4, 1, 2], lossy, False, neox)

    layer = {"norm_1": vector, "norm_2": vector, "attn.Wqkv": fused}
    layer |= dict.fromkeys(["attn.out_proj", "ffn.up_proj", "ffn.down_proj"], square)
    mpt = {f"transformer.blocks.0.{name}.weight": shape for name, shape in layer.items()}
    mpt |= {"transformer.wte.weight": (WIDTH, v), "transformer.norm_f.weight": vector}
    latin = [token.decode("latin-1").encode() for token in bpe]
    yield old_file(b"lmgg", [WIDTH, 8, 2, 1, v, 8.0, 6.0, 2002], latin, False, mpt, 18)
    yield old_file(b"lmgg", [WIDTH, 8, 2, 1, v, 2002], [b"<unk>", *latin[1:]], True, mpt, 18)


def adapters():
    name = "layers.0.attention.wk.weight"
    yield old_file(b"algg", [1, 1, 2], [], False, {f"{name}.loraA": (1, 128), f"{name}.loraB": (1, 32)}, 0, True)
    adapter = Gguf().set("general.architecture", "llama", "string").set("general.type", "adapter", "string")
    adapter.set("adapter.type", "lora", "string").set("adapter.lora.alpha", 2, "f32")
    adapter.tensors["blk.0.attn_k.weight.lora_a"] = tensor("F16", 128, 1)
    adapter.tensors["blk.0.attn_k.weight.lora_b"] = tensor("F32", 1, 32)
    yield adapter.to_bytes()


def imatrices():
    yield struct.pack("<ii3sii2fii1s", 1, 3, b"abc", 1, 2, 1, 1, 1, 1, b"t")
    imatrix = Gguf(tensors={"w.in_sum2": tensor("F32", 4), "w.counts": tensor("F32", 1)})
    imatrix.set("general.type", "imatrix", "string").set("imatrix.datasets", ["t"], "string[]")
    yield imatrix.set("imatrix.chunk_count", 1, "u32").set("imatrix.chunk_size", 8, "u32").to_bytes()
    imatrix.tensors |= {"w.in_prod": tensor("F32", 10), "w.in_first": tensor("F32", 4)}
    yield imatrix.set("ggkit.imatrix.band", 256, "u32").set("ggkit.imatrix.same_input.v", "w", "string").to_bytes()
    del imatrix.tensors["w.in_prod"]
    imatrix.tensors["w.in_corr"] = tensor("Q8_0", 32)
    yield imatrix.to_bytes()


TEMPLATE = """{%- set ns = namespace(last=messages|length - 1) %}{# comment #}
{%- for m in messages[::-1] if m.role != 'system' and m['content'] is string %}
{{ loop.index0 % 2 }}{{ m.content.split('</think>')[-1].strip('\\n') | trim ~ (eos_token if loop.last else "") }}
{%- set ns.last = ns.last * 2 // 3 %}{% else %}{{ raise_exception('none') }}{% endfor %}
{% if tools is defined or not x in [1, 2] %}{{ {'a': none} | tojson }}{% elif true -%}
{{ bos_token + 'a' }}{% endif %}"""

GRAMMARS = [
    b'root ::= (a | <s> !<[2]>+){1,3} # note\na ::= "x\\u00e9"? [^a-z\\n]* . | "(" root ")"',
    b'{"properties": {"a": {"$ref": "#"}, "b": {"enum": [1, "x"]}}, "required": ["b"], "additionalProperties": {}}',
    b'{"anyOf": [{"minimum": -1.5, "exclusiveMaximum": 20}, {"type": ["string", "null"], "maxLength": 3}]}',
    b'{"prefixItems": [{"const": {}}], "items": {"allOf": [{"$ref": "#/$defs/a"}]}, "$defs": {"a": true}}',
]

TOOL = {"function": {"name": "f", "parameters": {"properties": {"a": {"$ref": "#"}}}}}
CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}], "reasoning_content": ""}
ASKING = {"role": "user", "content": [{"type": "text", "text": "a"}]}
REQUESTS = [
    (0, {"messages": [ASKING, CALLING], "tools": [TOOL], "tool_choice": "required", "reasoning_effort": "none"}),
    (0, {"messages": [ASKING], "tools": [{"function": TOOL["function"] | {"strict": True}}]}),
    (0, {"messages": [ASKING], "response_format": {"type": "json_object"}, "chat_template_kwargs": {"a": 1}}),
    (1, {"prompt": [[1, 2], "a"], "stop": ["b"], "logit_bias": {"3": -100}, "n": 2, "grammar": 'root ::= "a"'}),
    (2, {"input": ["a"], "encoding_format": "base64"}),
    (3, {"content": "a", "add_special": True}),
    (4, {"tokens": [1]}),
]
REPLIES = [
    b'\1<think> a </think> b <tool_call>{"name": "f", "arguments": {}}</tool_call>',
    b"\2<tool_call><function=f><parameter=s>\n1\n</parameter><parameter=n>None</parameter></function></tool_call>",
    b'\3{"name": "f", "parameters": {}};',
    b'\4[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}[TOOL_CALLS][{"name": "f", "arguments": {}}]',
    b'\5<|channel>thought a<channel|><|tool_call>call:f{a:[1,{s:<|"|>b<|"|>}]}<tool_call|>',
    b"\6<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|message|>{}",
]


def make_seeds(scratch):
    """Seeds by target. `scratch` is a file that may be written."""

    def written(write, *options):
        write(scratch, {"a.weight": np.ones((2, 3), "f4"), "b": np.ones(4, "f2")}, *options)
        return scratch.read_bytes()

    def files(pattern):
        return [path.read_bytes() for path in sorted((DATA / "convert").glob(pattern))]

    params = {"dim": 64, "n_layers": 1, "n_heads": 2, "norm_eps": 1e-5, "vocab_size": -1, "use_scaled_rope": True}
    return {
        "gguf": containers(),
        "migrate": [*old_files(), *containers()],
        "adapter": list(adapters()),
        "model": models(),
        "imatrix": list(imatrices()),
        "safetensors": [written(write_safetensors)],
        "torch": [written(write_torch), written(write_torch, zipfile.ZIP_DEFLATED), *files("pytorch/*.bin")],
        "config": [*files("models/*/config.json"), json.dumps(params).encode()],
        "vocab": files("tokenizers/*/tokenizer.*") + files("tokenizers/*/*piece.model"),
        "recipe": [b"# note\r\nblk\\.[0-3]\\.attn_v = q6_k\noutput=F16\n", b"key=i16:-3"],
        "card": [
            b"---\nlicense: &a mit\ntags: [*a, 'b']\nx: {y: ~}\n---\ntext",
            b'{"general.tags": ["a"], "general.base_models": ["a/b", {"name": "c"}], "general.sampling.temp": 1}',
        ],
        "grammar": GRAMMARS,
        "request": [bytes([kind]) + json.dumps(body).encode() for kind, body in REQUESTS],
        "reply": REPLIES,
        "template": [TEMPLATE.encode()],
        "prompt-cache": [b"", bytes(65), *(bytes(at) + b"\x07\x00" for at in range(24, 64, 2))],
    }
