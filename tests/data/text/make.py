"""Writes tokenizers.json: small vocabularies, and the ids that their own libraries give for awkward texts.

Needs tokenizers and sentencepiece. The BPE vocabulary is trained on the texts themselves with no pre-tokenizer, so it
has tokens across every kind of boundary, and a wrong cut shows in the ids.
"""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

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
    "1234567    12345678x 123456789, 漢字Mixed漢字 ㄅㄆ！ไทย می\u200cشود (a|b).\n\n/c ;;\n        eight IMGIMGABZ",
]
UNSEEN = ["ζζ the ΩΩferry"]
ODD = ["İki ΟΔΟΣ x\u2581the \u2581 a\x01b\ufffdc\u2028d ##ing €5", "a" * 100 + " " + "a" * 101, "[MASK]s<turn|>\n\n\nx"]

QUOTED = "'s|'t|'re|'ve|'m|'ll|'d"
GPT2 = QUOTED + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
OTHER, BIG, SMALL = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def modern(words: str, digits: int, slash: str = "") -> list[str]:
    return [rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"]


def cased(tail: str) -> str:
    return f"{OTHER}{BIG}*{SMALL}+{tail}|{OTHER}{BIG}+{SMALL}*{tail}"


WORDS = rf"(?i:{QUOTED})|{OTHER}\p{{L}}+"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
GPT4O = modern(cased(f"(?i:{QUOTED})?"), 3, "/")
KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
NO_HAN = cased(f"(?i:{QUOTED})?").replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
THREES = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
# The names that share patterns, the patterns, and whether a piece that is a token skips merging.
FAMILIES = [
    ("gpt-2 phi-2 mpt olmo jais modern-bert", [GPT2], False),
    ("llama-bpe llama3 llama-v3 falcon3 glm4 lfm2", modern(WORDS, 3), True),
    ("dbrx smaug-bpe", modern(WORDS, 3), False),
    ("qwen2 deepseek-r1-qwen stablelm2 hunyuan bailingmoe", modern(WORDS, 1), False),
    ("starcoder smollm refact command-r", [r"\p{N}", GPT2], False),
    ("falcon", [r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"], False),
    ("tekken pixtral", modern(cased(""), 1, "/"), True),
    ("gpt-4o llama4 minimax-m2", GPT4O, False),
    (
        "qwen35",
        [rf"(?i:{QUOTED})|{OTHER}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"],
        False,
    ),
    ("laguna", [r"[^\n]+|\n+", *modern(WORDS, 1)], False),
    ("bloom poro-chat", [BLOOM], False),
    ("viking", [BLOOM, r"\p{N}"], False),
    ("deepseek-v3 hunyuan-dense", [r"\p{N}{1,3}", KANA, rf"{DEEPSEEK}[\r\n]*|{BLANKS}"], False),
    ("spark2_5", [r"\p{N}{1,3}", KANA, rf"{DEEPSEEK}|[\r\n]|\s+(?!\S)|\s+", r"\p{N}"], False),
    ("deepseek-coder", [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"], False),
    ("kimi-k2", modern(rf"\p{{Han}}+|{NO_HAN}", 3), False),
    ("tiny_aya", [r"\d{1,3}(?=(?:\d{3})*\b)", *GPT4O], False),
    ("tekken-num3", [rf"{cased('')}|{THREES}|{SIGNS}[\r\n/]*|{BLANKS}"], True),
    ("superbpe", [THREES], False),
    ("seed-coder", [rf"{WORDS}|\p{{N}}|{SIGNS}|{BLANKS}"], False),
    ("minicpm5", [r"\p{N}{1,3}", *modern(WORDS, 99)], True),
    (
        "exaone-moe",
        [rf"(?i:{QUOTED})|{OTHER}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+|\p{{N}}|{SIGNS}[\r\n/]?|{BLANKS}"],
        False,
    ),
    ("default", [r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"], False),
]


def byte_level() -> dict[str, Any]:
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = spell
    windows = [text[at : at + 4] for text in TEXTS for at in range(len(text))]
    trained.train_from_iterator(windows, trainers.BpeTrainer(vocab_size=1000, initial_alphabet=spell.alphabet()))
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


def with_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    texts = [*TEXTS, *UNSEEN, *ODD]
    return {"json": json.loads(tokenizer.to_str()), "ids": [tokenizer.encode(text).ids for text in texts]}


def gemma4() -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>", "<|channel>"]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer.train_from_iterator(TEXTS * 2, trainers.BpeTrainer(vocab_size=560, special_tokens=controls + bytes_))
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][: len(controls)]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return with_ids(tokenizer)


def wordpiece(limit: int = 100, **options: bool) -> dict[str, Any]:
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=limit))
    tokenizer.normalizer = normalizers.BertNormalizer(**options)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    controls = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer.train_from_iterator(TEXTS + ODD, trainers.WordPieceTrainer(vocab_size=330, special_tokens=controls))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return with_ids(tokenizer)


fixture = {
    "odd_texts": ODD,
    "checkpoints": {
        "gemma4": gemma4(),
        "uncased": wordpiece(),
        "cased": wordpiece(lowercase=False),
        "accented": wordpiece(strip_accents=False, handle_chinese_chars=False, limit=8),
    },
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
