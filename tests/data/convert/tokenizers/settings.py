"""Writes settings.json: changes to the tokenizers beside it, and the ids that transformers 5 then gives.

Needs transformers and sentencepiece. Cases with the generic class are also checked against the tokenizers library.
"""

import base64
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer
from transformers import AutoTokenizer

HERE = Path(__file__).parent
TEXTS = [
    "the cat  sat\u2581on   it ",
    " the <x> cat<x>the \u2003<x>\n\t it<y> <y>the <y>",
    "<x>cat dog dogs _dog \u00e9dog (dog) dog<x>dog  z",
    "Cafe\u0301 Caf\u00e9 a\u0301\u0323 \ufb01n \u212b \u1112\u1161\u11ab \uff1cx> caf\u00e9 cafe\u0301",
    "ggkit ggkit\u03b6\u03b6 ab<x>",
    "ggkit",
]
BASES = {name: json.loads((HERE / name / "tokenizer.json").read_text()) for name in ("byte-level", "sentencepiece")}
BASES["unigram"] = json.loads((HERE / "unigram/tokenizer.json").read_text())


def rules() -> str:
    model = io.BytesIO()
    with tempfile.NamedTemporaryFile("w") as table:
        table.write("FB01\t66 69\n65 301\tE9\n2003\t20\n9\t\nFF1C\t3C\n")
        table.flush()
        options = dict(vocab_size=60, hard_vocab_limit=False, normalization_rule_tsv=table.name, minloglevel=2)
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **options)
    spec = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec
    return base64.b64encode(spec.precompiled_charsmap).decode()


def added(content: str, *flags: str) -> dict[str, Any]:
    every = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return dict(content=content) | {flag: flag in flags for flag in every}


def normalizers(*steps: Any) -> dict[str, Any]:
    return dict(type="Sequence", normalizers=[dict(type=s) if isinstance(s, str) else s for s in steps])


def metaspace(scheme: str, split: bool = False) -> dict[str, Any]:
    return dict(type="Metaspace", replacement="▁", prepend_scheme=scheme, split=split)


def template(*names: str) -> dict[str, Any]:
    ids = BASES["sentencepiece"]["model"]["vocab"]
    single = [{"Sequence" if name == "A" else "SpecialToken": dict(id=name, type_id=0)} for name in names]
    tokens = {name: dict(id=name, ids=[ids[name]], tokens=[name]) for name in names if name != "A"}
    pair = [dict(Sequence=dict(id=name, type_id=0)) for name in "AB"]
    return dict(type="TemplateProcessing", single=single, pair=pair, special_tokens=tokens)


def case(
    base: str, tokens: Any = (), model: Any = None, settings: Any = None, family: str = "llama", **top: Any
) -> Any:
    """`model` changes the model's fields, and `top` the file's."""
    whole = BASES[base]
    model = dict(model or {})
    words = model.pop("words", [])
    first = max([len(whole["model"]["vocab"]), *(token["id"] + 1 for token in whole["added_tokens"])])
    if words:  # Tokens that no merge makes. They take the place of the added tokens beyond the vocabulary.
        first = len(whole["model"]["vocab"]) + len(words)
    kept = [token for token in whole["added_tokens"] if not words or token["id"] < first - len(words)]
    tokens = [*tokens] or [added("<x>", "special"), added("<y>", "normalized")]
    top["added_tokens"] = kept + [token | dict(id=first + i) for i, token in enumerate(tokens)]
    settings = dict(tokenizer_class="TokenizersBackend") | (settings or {})
    return dict(base=base, top=top, model=model, words=words, settings=settings, family=family)


def write(folder: Path, c: Any) -> None:
    whole = BASES[c["base"]] | c["top"]
    model = whole["model"] | c["model"]
    if c["words"]:
        model["vocab"] = model["vocab"] | {word: len(model["vocab"]) + i for i, word in enumerate(c["words"])}
    (folder / "tokenizer.json").write_text(json.dumps(whole | dict(model=model)))
    (folder / "tokenizer_config.json").write_text(json.dumps(c["settings"]))
    (folder / "config.json").write_bytes((HERE.parent / "models" / c["family"] / "config.json").read_bytes())


BYTES, PIECES = "byte-level", "sentencepiece"
PREPEND, MARK = dict(type="Prepend", prepend="▁"), dict(type="Replace", pattern=dict(String=" "), content="▁")
COLLAPSE = dict(type="Replace", pattern=dict(Regex=" {2,}"), content=" ")
STRIP = dict(type="Strip", strip_left=True, strip_right=True)
LEGACY = dict(normalizer=normalizers(PREPEND, MARK), pre_tokenizer=None)
STRIPPING = [added("<x>", "special", "lstrip", "rstrip"), added("<y>", "lstrip"), added("dog", "rstrip", "normalized")]
LLAMA = dict(tokenizer_class="LlamaTokenizer")
WRAPPED = dict(bos_token="<s>", eos_token="</s>", add_bos_token=True, add_eos_token=True)
SPACED = BASES[BYTES]["pre_tokenizer"] | dict(add_prefix_space=True)
# Without the two bytes of a zeta.
LACKING = {token + "?" * (token in "Î¶"): id for token, id in BASES[BYTES]["model"]["vocab"].items()}
ENDS = ["<|endoftext|>", 0]

CASES = {
    **{form: case(BYTES, normalizer=dict(type=form)) for form in ("NFC", "NFD", "NFKC", "NFKD")},
    "two forms": case(BYTES, normalizer=normalizers("NFKD", "NFC")),
    "normalized tokens": case(
        BYTES,
        [added("<x>", "normalized"), added("cafe\u0301", "normalized"), added("Caf\u00e9")],
        normalizer=dict(type="NFKC"),
    ),
    "two rounds": case(BYTES, [added("ab<", "normalized"), added("<x>")]),
    "lstrip and rstrip": case(BYTES, STRIPPING),
    "lstrip and rstrip before a prefix": case(PIECES, STRIPPING, **LEGACY),
    "spaces as a token after rstrip": case(BYTES, [added("dog", "rstrip"), added("  ")]),
    "single_word": case(BYTES, [added("dog", "single_word"), added("<x>", "single_word", "special")]),
    "ignore_merges": case(BYTES, model=dict(ignore_merges=True, words=["Ġggkit"])),
    "unk_token": case(BYTES, model=dict(unk_token="<|endoftext|>", vocab=LACKING)),
    "fuse_unk": case(BYTES, model=dict(unk_token="<|endoftext|>", fuse_unk=True, vocab=LACKING)),
    "ignore_merges off": case(
        BYTES,
        model=dict(words=["Ġggkit"]),
        pre_tokenizer=json.loads((HERE / BYTES / "expected.json").read_text())["tekken"]["definition"],
    ),
    "byte-level prefix": case(BYTES, pre_tokenizer=SPACED),
    "byte-level prefix by class": case(BYTES, settings=dict(tokenizer_class="GPT2Tokenizer", add_prefix_space=True)),
    "prefix that no class reads": case(BYTES, settings=dict(add_prefix_space=True)),
    "NFC by class": case(BYTES, settings=dict(tokenizer_class="GPTNeoXTokenizer")),
    "NFC by family": case(BYTES, settings=dict(tokenizer_class=None), family="neox"),
    "Strip": case(BYTES, normalizer=normalizers(STRIP, COLLAPSE)),
    "Prepend": case(PIECES, **LEGACY),
    **{s: case(PIECES, normalizer=None, pre_tokenizer=metaspace(s)) for s in ("first", "always", "never")},
    "split": case(PIECES, normalizer=None, pre_tokenizer=metaspace("always", True)),
    "Llama's class": case(PIECES, settings=LLAMA, **LEGACY),
    "legacy": case(PIECES, settings=LLAMA | dict(legacy=True), **LEGACY),
    "no prefix by class": case(PIECES, settings=LLAMA | dict(add_prefix_space=False), **LEGACY),
    "Mistral ignores the class": case(PIECES, settings=LLAMA, family="mistral", **LEGACY),
    "unigram with rules": case(
        "unigram",
        normalizer=normalizers(
            dict(type="Precompiled", precompiled_charsmap=rules()), STRIP | dict(strip_left=False), COLLAPSE
        ),
        pre_tokenizer=metaspace("always", True),
    ),
    "words cut at white space": case(
        "unigram",
        normalizer=None,
        pre_tokenizer=dict(type="Sequence", pretokenizers=[dict(type="WhitespaceSplit"), metaspace("always", True)]),
    ),
    "no post-processor": case(PIECES, settings=WRAPPED, post_processor=None),
    "start only": case(PIECES, settings=WRAPPED | dict(add_bos_token=False), post_processor=template("<s>", "A")),
    "other start and end": case(PIECES, settings=WRAPPED, post_processor=template("</s>", "A", "<unk>")),
    "RoBERTa": case(
        BYTES,
        post_processor=dict(type="RobertaProcessing", sep=ENDS, cls=ENDS, trim_offsets=True, add_prefix_space=False),
    ),
}

if __name__ == "__main__":
    for c in CASES.values():
        with tempfile.TemporaryDirectory() as work:
            write(Path(work), c)
            c["ids"] = AutoTokenizer.from_pretrained(work)(TEXTS).input_ids
            if c["settings"]["tokenizer_class"] == "TokenizersBackend":
                assert c["ids"] == [e.ids for e in Tokenizer.from_file(f"{work}/tokenizer.json").encode_batch(TEXTS)]
    (HERE / "settings.json").write_text(json.dumps(dict(texts=TEXTS, cases=CASES), separators=(",", ":")) + "\n")
