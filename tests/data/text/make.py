"""Writes tokenizers.json: small vocabularies, and the ids that their own libraries give for awkward texts.

Needs tokenizers and sentencepiece. The BPE vocabulary is trained on the texts themselves with no pre-tokenizer, so it
has tokens across every kind of boundary, and a wrong cut shows in the ids.
"""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "The ferry's late; they've said it'll dock at 10:45, and I'M sure WE'RE not DON'T-knows.",
    "  two before, two after  ",
    "tabs\t\tand\n\nblank lines \n \r\n  \r\nend\n",
    "7 42 365 1999 65536 3.14159 1,000,000 x2y33z444 ٣٤٥٦ ½",
    "if (a<=b && c|d) { `x` = $y^~z; }\n// path/to/file\n/* ... */",
    "camelCaseName HTTPServer's snake_case ÉcoleÉté ПриветМир",
    "naïve cafe\u0301 Straße 日本語のテキスト、한국어 हिन्दी",
    "🙂🙂 a🙂b 👩\u200d🔬\u00a0no-break\u2003\u2003wide \u180e\u180e x\u0085\u0085y",
    "aaaaaaaaaaa ababababa ======= ",
    " ",
]
UNSEEN = ["ζζ the ΩΩferry"]

QUOTED = "'s|'t|'re|'ve|'m|'ll|'d"
GPT2 = QUOTED + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
OTHER, BIG, SMALL = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def modern(words: str, digits: int, slash: str = "") -> list[str]:
    return [rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"]


def cased(tail: str) -> str:
    return f"{OTHER}{BIG}*{SMALL}+{tail}|{OTHER}{BIG}+{SMALL}*{tail}"


WORDS = rf"(?i:{QUOTED})|{OTHER}\p{{L}}+"
# The names that share patterns, the patterns, and whether a piece that is a token skips merging.
FAMILIES = [
    ("gpt-2 phi-2 mpt olmo", [GPT2], False),
    ("llama-bpe llama3 llama-v3 falcon3 glm4", modern(WORDS, 3), True),
    ("dbrx smaug-bpe", modern(WORDS, 3), False),
    ("qwen2 deepseek-r1-qwen stablelm2", modern(WORDS, 1), False),
    ("starcoder smollm refact command-r", [r"\p{N}", GPT2], False),
    ("falcon", [r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"], False),
    ("tekken pixtral", modern(cased(""), 1, "/"), True),
    ("gpt-4o llama4", modern(cased(f"(?i:{QUOTED})?"), 3, "/"), False),
    ("default", [r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"], False),
]


def byte_level() -> dict[str, Any]:
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = spell
    windows = [text[at : at + 4] for text in TEXTS for at in range(len(text))]
    trained.train_from_iterator(windows, trainers.BpeTrainer(vocab_size=800, initial_alphabet=spell.alphabet()))
    model = json.loads(trained.to_str())["model"]
    vocab, merges = model["vocab"], [tuple(merge) for merge in model["merges"]]
    vocab["Ġferry"] = len(vocab)  # No merge makes it.
    ids = {}
    for names, patterns, whole in FAMILIES:
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=whole))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spell])
        ids[names] = [tokenizer.encode(text).ids for text in TEXTS + UNSEEN]
    assert len({str(value) for value in ids.values()}) == len(FAMILIES)
    return {"tokens": sorted(vocab, key=vocab.get), "merges": [" ".join(merge) for merge in merges], "ids": ids}


def sentence_piece(kind: str, prefix: bool, squeeze: bool = False, **options: bool) -> dict[str, Any]:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 3),
        model_writer=file,
        model_type=kind,
        vocab_size=500 if options.get("byte_fallback") else 220,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=squeeze,
        minloglevel=2,
        **options,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    every = range(model.get_piece_size())
    ids = model.encode(TEXTS + UNSEEN)
    if kind == "unigram":  # sentencepiece settles ties, as in 9|99 and 99|9, by the rounding of its running sum.
        scored = [(model.id_to_piece(i), model.get_score(i)) for i in every]
        exact = Tokenizer(models.Unigram(scored, model.unk_id(), options.get("byte_fallback", False)))
        rounded, ids = ids, [exact.encode(model.normalize(text)).ids for text in TEXTS + UNSEEN]
        assert list(map(sorted, ids)) == list(map(sorted, rounded))
    return {
        "model": "llama" if kind == "bpe" else "t5",
        "prefix": prefix,
        "squeeze": squeeze,
        "tokens": [model.id_to_piece(i) for i in every],
        "scores": [model.get_score(i) for i in every],
        "types": [
            2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in every
        ],
        "ids": ids,
    }


fixture = {
    "texts": TEXTS + UNSEEN,
    "bpe": byte_level(),
    "pieces": {
        "llama": sentence_piece("bpe", True, byte_fallback=True, allow_whitespace_only_pieces=True),
        "across-words": sentence_piece("bpe", False, byte_fallback=True, split_by_whitespace=False),
        "replit": sentence_piece("unigram", False),
        "squeezing": sentence_piece("unigram", True, squeeze=True, byte_fallback=True),
    },
}
Path(__file__).with_name("tokenizers.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")
