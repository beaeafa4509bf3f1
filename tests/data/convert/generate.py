"""Writes the fixtures in this folder. Needs torch, transformers, tokenizers, sentencepiece and tiktoken.

models/NAME      a small random checkpoint saved by transformers. logits.f32 has transformers' own logits after each of
                 the last STEPS tokens of PROMPT. Variants link to the weights that they share.
tokenizers/NAME  a small trained tokenizer. expected.json has the ids that its own library gives for TEXTS.
pytorch/         the llama model's weights as torch.save writes them.
"""

import base64
import io
import json
import shutil
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
import tokenizers
import torch
import transformers
from tokenizers import Regex, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

HERE = Path(__file__).parent
VOCAB = 352
PROMPT = [(7 + 37 * i) % 300 for i in range(40)]  # As in tests/unit/test_convert.c.
STEPS = 4

TEXTS = [
    "the rain in the hills isn't the rain in the town",
    "IT'S 12345 miles, or 1234 hours.\n\nThe HillTown road:\n  then the   rain",
    "año 日本 a/b\tthe end. ",
]

LLAMA = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
GPT = dict(n_embd=32, n_layer=2, n_head=2, n_inner=64, n_positions=64)
NEOX = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
PHI = dict(hidden_size=160, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True)
LINEAR = dict(rope_type="linear", factor=4.0, rope_theta=10000.0)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=100.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)

# Name: model_type, stored type, the model whose weights it shares, settings.
MODELS: dict[str, tuple[str, torch.dtype, str | None, dict[str, Any]]] = {
    "llama": ("llama", torch.float16, None, LLAMA),
    "llama-linear": ("llama", torch.float16, "llama", dict(LLAMA, rope_parameters=LINEAR)),
    "llama-llama3": ("llama", torch.float16, "llama", dict(LLAMA, rope_parameters=LLAMA3)),
    "llama-tied-biased": (
        "llama",
        torch.bfloat16,
        None,
        dict(LLAMA, head_dim=16, tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    ),
    "mistral": ("mistral", torch.float16, "llama", dict(LLAMA, sliding_window=48, rms_norm_eps=0.01)),
    "qwen2": ("qwen2", torch.bfloat16, None, dict(LLAMA, tie_word_embeddings=True, rope_theta=1e6)),
    "qwen3": ("qwen3", torch.bfloat16, None, dict(LLAMA, tie_word_embeddings=True, head_dim=16)),
    "phi": ("phi", torch.float16, None, dict(PHI, partial_rotary_factor=0.4)),
    "gpt2": ("gpt2", torch.float32, None, GPT),
    "gptj": ("gptj", torch.float16, None, dict(GPT, rotary_dim=8)),
    "neox": ("gpt_neox", torch.float16, None, dict(NEOX, rotary_pct=0.5)),
    "neox-sequential": ("gpt_neox", torch.float16, "neox", dict(NEOX, use_parallel_residual=False)),
    "neox-linear": ("gpt_neox", torch.float16, "neox", dict(NEOX, rope_parameters=dict(LINEAR))),
    "neox-unbiased": ("gpt_neox", torch.float16, None, dict(NEOX, attention_bias=False, tie_word_embeddings=True)),
    "bigcode": ("gpt_bigcode", torch.float16, None, GPT),
    "bigcode-multi-head": ("gpt_bigcode", torch.float16, None, dict(GPT, multi_query=False)),
    "mpt": ("mpt", torch.bfloat16, None, dict(d_model=48, n_heads=3, n_layers=1, max_seq_len=64)),
    "mpt-clipped": (
        "mpt",
        torch.bfloat16,
        "mpt",
        dict(d_model=48, n_heads=3, n_layers=1, max_seq_len=64, attn_config=dict(clip_qkv=0.75)),
    ),
}


def folder(*parts: str) -> Path:
    path = HERE.joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def randomize(model: Any) -> None:
    """Weights large enough for attention to be sharp, and no gain of 1 or bias of 0 that could hide a mistake."""
    torch.manual_seed(1)
    for name, weights in model.named_parameters():
        if weights.dim() == 2:
            weights.data.normal_(0, 1.2 / model.config.hidden_size**0.5)
        else:
            weights.data.normal_(0 if name.endswith("bias") else 1, 0.2)


def write_model(name: str) -> None:
    model_type, dtype, shared, settings = MODELS[name]
    path = folder("models", name)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCAB, bos_token_id=0, eos_token_id=0, **json.loads(json.dumps(settings))
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(dtype).save_pretrained(path)
    (path / "generation_config.json").unlink()
    if shared:
        (path / "model.safetensors").unlink()
        (path / "model.safetensors").symlink_to(f"../{shared}/model.safetensors")
    (path / "tokenizer.json").symlink_to("../../tokenizers/byte-level/tokenizer.json")
    saved = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()
    saved(torch.tensor([PROMPT])).logits[0, -STEPS:].numpy().tofile(path / "logits.f32")


def write_pytorch() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(HERE / "models" / "llama", dtype=torch.float16)
    torch.save(model.state_dict(), folder("pytorch") / "before-1.6.bin", _use_new_zipfile_serialization=False)

    views = dict(model.state_dict())
    q, k, v, o = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkvo")
    gate, up, down = (f"model.layers.1.mlp.{word}_proj.weight" for word in ("gate", "up", "down"))
    views[q], views[k], views[v] = torch.cat([views[q], views[k], views[v]]).split([32, 16, 16])
    views[gate], views[up] = torch.cat([views[gate], views[up]], dim=1).chunk(2, dim=1)
    views[down] = views[down].T.contiguous().T
    views[o] = torch.stack([views[o], views[o] + 1], dim=2)[:, :, 0]
    views["model.norm.weight"] = torch.nn.Parameter(views["model.norm.weight"].repeat_interleave(2)[::2])
    views["lm_head.weight"] = torch.nn.Parameter(views["lm_head.weight"])
    views["lm_head.weight"].initialized, views[down].whole_shape = True, views[down].shape
    views["freqs_cis"] = torch.ones(4, dtype=torch.complex64)
    views["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    torch.save(views, HERE / "pytorch" / "views.bin", pickle_protocol=4)


def split(pattern: str) -> Any:
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def cased(clitics: str, digits: str) -> str:
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    rest = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return rf"{lead}{upper}*{lower}+{clitics}|{lead}{upper}+{lower}*{clitics}|\p{{N}}{digits}{rest}"


def write_byte_level() -> None:
    """Trained on text that is not cut into words, so that merges cross the places where pre-tokenizers differ."""
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<|endoftext|>"], initial_alphabet=words.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS, *["12345", "IT'S", "lT", ".\n", "/b", "n't"] * 3], trainer)
    tokenizer.add_tokens(["HillT"])
    tokenizer.pre_tokenizer = words
    path = folder("tokenizers", "byte-level")
    tokenizer.save(str(path / "tokenizer.json"), pretty=False)
    tokenizer.model.save(str(path))

    llama3 = TikTokenConverter().pattern
    definitions = {
        "gpt-2": words,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words]),
        "qwen2": transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
        "smaug-bpe": split(llama3),
        "llama-bpe": split(llama3),
        "tekken": split(cased("", "")),
        "gpt-4o": split(cased("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}")),
    }
    expected = {}
    for name, tokenizer.pre_tokenizer in definitions.items():
        tokenizer.model.ignore_merges = name in ("llama-bpe", "tekken")
        expected[name] = dict(
            definition=json.loads(tokenizer.to_str())["pre_tokenizer"],
            ignore_merges=tokenizer.model.ignore_merges,
            ids=[tokenizer.encode(text).ids for text in TEXTS],
        )
    write_json(path / "expected.json", expected)


def write_tiktoken() -> None:
    pieces = b"th|he|the| the|in|ai|ra|rain| rain|ain|12|123|34|ll|  |\n\n|'S|\xe6\x97|\xe6\x97\xa5| hills".split(b"|")
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + pieces)}
    path = folder("tokenizers", "tiktoken")
    (path / "tokenizer.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    encoding = tiktoken.Encoding("small", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={})
    write_json(path / "expected.json", [encoding.encode(text) for text in TEXTS])


def write_sentencepiece(name: str, file: str, texts: list[str], **settings: object) -> Any:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **settings,
    )
    path = folder("tokenizers", name)
    (path / file).write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    write_json(path / "expected.json", processor.encode(TEXTS))
    return processor


def write_llama_tokenizer() -> None:
    processor = write_sentencepiece(
        "sentencepiece", "tokenizer.model", TEXTS[:2], model_type="bpe", vocab_size=330, byte_fallback=True
    )
    vocab = {processor.id_to_piece(i): i for i in range(len(processor))}
    merges = generate_merges(vocab, {piece: processor.get_score(i) for piece, i in vocab.items()})
    converted = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True).backend_tokenizer
    converted.save(str(HERE / "tokenizers" / "sentencepiece" / "tokenizer.json"), pretty=False)


def write_replit_tokenizer() -> None:
    ids = dict(unk_id=0, eos_id=1, bos_id=-1, eos_piece="<|endoftext|>", user_defined_symbols=["\n", "\t"])
    processor = write_sentencepiece(
        "unigram", "spiece.model", TEXTS * 3, model_type="unigram", vocab_size=80, add_dummy_prefix=False, **ids
    )
    pieces = [(processor.id_to_piece(i), processor.get_score(i)) for i in range(len(processor))]
    converted = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    converted.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    converted.add_special_tokens(["<unk>", "<|endoftext|>"])
    assert [converted.encode(text).ids for text in TEXTS] == processor.encode(TEXTS)
    converted.save(str(HERE / "tokenizers" / "unigram" / "tokenizer.json"), pretty=False)


def main() -> None:
    torch.set_grad_enabled(False)
    for name in ("models", "tokenizers", "pytorch"):
        shutil.rmtree(HERE / name, ignore_errors=True)
    write_json(folder("tokenizers") / "texts.json", TEXTS)
    write_byte_level()
    write_tiktoken()
    write_llama_tokenizer()
    write_replit_tokenizer()
    for name in MODELS:
        write_model(name)
    write_pytorch()


if __name__ == "__main__":
    main()
