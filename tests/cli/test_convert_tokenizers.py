"""ggkit convert: each kind of tokenizer file gives the ids of the library that it belongs to."""

import json
import struct

import pytest
from checkpoints import FIXTURES, Checkpoint
from support import ggkit, read_gguf

NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = range(1, 7)


def fixture(path):
    return json.loads((FIXTURES / "tokenizers" / path).read_text())


TEXTS = fixture("texts.json")
BYTE_LEVEL = fixture("byte-level/tokenizer.json")
PRE_TOKENIZERS = fixture("byte-level/expected.json")

SETTINGS = fixture("settings.json")


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model")


def vocabulary(model, *flags):
    values = model.convert("--vocab-only", *flags).values
    return {key.rsplit(".", 1)[1]: value for key, value in values.items() if key.startswith("tokenizer.")}


def encode(model, text, *flags):
    return json.loads(ggkit("tokenize", model.out, "-p", text, "--ids", *flags).stdout)


def ids(model):
    return [json.loads(ggkit("tokenize", model.out, "-p", text, "--ids", "--no-bos").stdout) for text in TEXTS]


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizer_is_recognised_from_its_definition(model, name):
    case = PRE_TOKENIZERS[name]
    bpe = dict(BYTE_LEVEL["model"], ignore_merges=case["ignore_merges"])
    assert vocabulary(model.edit("tokenizer.json", pre_tokenizer=case["definition"], model=bpe))["pre"] == name
    assert ids(model) == case["ids"]


def test_the_familys_name_is_used_only_if_it_means_the_same(tmp_path):
    bigcode = Checkpoint(tmp_path / "bigcode", "bigcode")
    assert vocabulary(bigcode)["pre"] == "gpt-2"
    bigcode.edit("tokenizer.json", pre_tokenizer=PRE_TOKENIZERS["smollm"]["definition"])
    assert vocabulary(bigcode)["pre"] == "starcoder"


def test_unknown_pre_tokenizer_needs_the_flag(model):
    steps = [dict(type="Split", pattern=dict(Regex="[aeiou]+"), behavior="Isolated"), BYTE_LEVEL["pre_tokenizer"]]
    message = model.edit("tokenizer.json", pre_tokenizer=dict(type="Sequence", pretokenizers=steps)).refusal()
    assert "[aeiou]+" in message and "--pre-tokenizer" in message
    assert vocabulary(model, "--pre-tokenizer", "falcon")["pre"] == "falcon"


def test_merges_as_strings(model):
    expected = model.bytes()
    merges = [" ".join(pair) for pair in BYTE_LEVEL["model"]["merges"]]
    assert model.edit("tokenizer.json", model=dict(BYTE_LEVEL["model"], merges=merges)).bytes() == expected


def test_vocab_json_with_merges_txt(model):
    expected = model.bytes()
    model.use_tokenizer("byte-level", "vocab.json", "merges.txt").edit("added_tokens.json", HillT=320)
    assert model.bytes() == expected and "assumed gpt-2" in model.notes


@pytest.mark.parametrize(
    "name, files, kind, start",
    [
        ("sentencepiece", ["tokenizer.model"], "llama", [UNKNOWN, CONTROL, CONTROL, BYTE]),
        ("sentencepiece", ["tokenizer.json"], "llama", [UNKNOWN, CONTROL, CONTROL, BYTE]),
        ("sentencepiece", ["tokenizer.json", "tokenizer.model"], "llama", [UNKNOWN, CONTROL, CONTROL, BYTE]),
        ("unigram", ["spiece.model"], "t5", [UNKNOWN, CONTROL, USER]),
        ("unigram", ["tokenizer.json"], "t5", [UNKNOWN, CONTROL, NORMAL]),
        ("tiktoken", ["tokenizer.model"], "gpt2", [NORMAL]),
    ],
)
def test_other_tokenizers(model, name, files, kind, start):
    vocab = vocabulary(model.use_tokenizer(name, *files).edit(drop=["vocab_size"]))
    assert (vocab["model"], vocab["token_type"][: len(start)]) == (kind, start)
    assert (vocab["add_bos_token"], vocab["add_eos_token"]) == (name != "unigram", False)
    assert ids(model) == fixture(f"{name}/expected.json")


def test_an_extended_tokenizer_json_wins_over_its_sentencepiece_file(model):
    bpe = fixture("sentencepiece/tokenizer.json")["model"]
    count = len(bpe["vocab"])
    model.use_tokenizer("sentencepiece", "tokenizer.json", "tokenizer.model")
    model.edit("tokenizer.json", model=dict(bpe, vocab=bpe["vocab"] | {"ñ": count}))
    assert vocabulary(model)["tokens"][count] == "ñ"


def test_a_retrained_tokenizer_json_wins_over_a_leftover_sentencepiece_file(model):
    bpe = fixture("sentencepiece/tokenizer.json")["model"]
    (a, first), (b, second) = list(bpe["vocab"].items())[-2:]
    model.use_tokenizer("sentencepiece", "tokenizer.json", "tokenizer.model")
    assert min(vocabulary(model)["scores"][:second]) > -1e9  # Only the SentencePiece file scores every token.
    model.edit("tokenizer.json", model=dict(bpe, vocab=bpe["vocab"] | {a: second, b: first}))
    assert vocabulary(model)["tokens"][first : second + 1] == [b, a]


def test_mistrals_name_for_its_sentencepiece_file(model):
    expected = model.use_tokenizer("sentencepiece", "tokenizer.model").bytes()
    (model / "tokenizer.model").rename(model / "tokenizer.model.v3")
    assert model.bytes() == expected


def test_a_lost_merge_is_noted(model):
    bpe = fixture("sentencepiece/tokenizer.json")["model"]
    assert vocabulary(model.use_tokenizer("sentencepiece", "tokenizer.json")) and "no merge" not in model.notes
    vocabulary(model.edit("tokenizer.json", model=dict(bpe, merges=bpe["merges"][1:])))
    assert f'no merge makes the token "{"".join(bpe["merges"][0])}"' in model.notes
    model.use_tokenizer("sentencepiece", "tokenizer.model")
    with (model / "tokenizer.model").open("ab") as file:
        file.write(b"\n\x09\n\x02zq\x15" + struct.pack("<f", -1e9))  # One more piece, scored as Llama's spaces are.
    assert "zq" in vocabulary(model)["tokens"] and "no merge" not in model.notes


def test_squeezing_of_spaces(model):
    vocabulary(model.use_tokenizer("sentencepiece", "tokenizer.model"))
    single = encode(model, "the cat")
    assert encode(model, " the   cat ") != single
    with (model / "tokenizer.model").open("ab") as file:
        file.write(b"\x1a\x02\x20\x01")  # normalizer_spec { remove_extra_whitespaces: true }, as in OpenLLaMA.
    assert vocabulary(model) and encode(model, " the   cat ") == single


def test_sentencepiece_without_bytes_gives_one_token_for_unknown_characters(model):
    file = model.use_tokenizer("sentencepiece", "tokenizer.model") / "tokenizer.model"
    file.write_bytes(file.read_bytes().replace(b"<0x", b"<1x"))
    assert vocabulary(model) and encode(model, "\u03b6\u03b6\u03b6 \u03b6").count(0) == 2


def test_a_special_token_that_the_vocabulary_lacks_is_noted(model):
    assert vocabulary(model.edit("tokenizer_config.json", eos_token="<|im_end|>"))
    assert "<|im_end|> is not in" in model.notes


def with_settings(folder, case):
    model = Checkpoint(folder, case["family"])
    whole = fixture(f"{case['base']}/tokenizer.json") | case["top"]
    whole["model"] |= case["model"]
    for word in case["words"]:
        whole["model"]["vocab"][word] = len(whole["model"]["vocab"])
    (model / "tokenizer.json").write_text(json.dumps(whole))
    (model / "tokenizer_config.json").write_text(json.dumps(case["settings"]))
    return model


@pytest.mark.parametrize("name", SETTINGS["cases"])
def test_settings_give_the_ids_of_transformers(tmp_path, name):
    model = with_settings(tmp_path / "model", SETTINGS["cases"][name])
    vocabulary(model)
    assert [encode(model, text, "--special") for text in SETTINGS["texts"]] == SETTINGS["cases"][name]["ids"]


def test_normalizing_a_message_makes_no_markup(tmp_path):
    model = with_settings(tmp_path / "model", SETTINGS["cases"]["normalized tokens"])
    model.edit("tokenizer_config.json", chat_template="{{ messages[0].content }}<x>").convert()

    def prompt(message):
        return ggkit("chat", model.out, "--verbose-prompt", "-n", 1, input=message + "\n").stderr

    assert prompt("a<x>b\uff1cx>c").count("'<x>'") == 1
    assert "'<'" not in prompt("a<\u0338b")  # Composed into U+226E, as in plain text.


def test_tokenizer_json_sets_the_steps_of_a_sentencepiece_file_beside_it(tmp_path):
    case = SETTINGS["cases"]["first"]
    model = with_settings(tmp_path / "model", case)
    (model / "tokenizer.model").write_bytes((FIXTURES / "tokenizers/sentencepiece/tokenizer.model").read_bytes())
    assert vocabulary(model)["prepend_scheme"] == "first"
    assert [encode(model, text, "--special") for text in SETTINGS["texts"]] == case["ids"]


def test_special_tokens_map_wins_over_an_old_tokenizer_config(model):
    model.use_tokenizer("sentencepiece", "tokenizer.model").edit("added_tokens.json", **{"<|im_end|>": 340})
    model.edit("special_tokens_map.json", eos_token="<|im_end|>").edit("tokenizer_config.json", eos_token="</s>")
    assert vocabulary(model)["eos_token_id"] == 340
    assert vocabulary(model.edit("tokenizer_config.json", added_tokens_decoder={}))["eos_token_id"] == 2


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("ends, eot", [(340, 340), ([2, 340], 340), (1, None), (300, None)])
def test_a_second_end_token_is_neither_bos_nor_a_word(model, file, ends, eot):
    model.use_tokenizer("sentencepiece", "tokenizer.model").edit("added_tokens.json", **{"<|done|>": 340})
    model.edit("generation_config.json", do_sample=True)
    assert vocabulary(model.edit(file, eos_token_id=ends)).get("eot_token_id") == eot


def stops_at(model, token):
    flags = ["-n", 2, "--temp", 0, "--logit-bias", f"{token}+1000", "--no-display-prompt", "--special"]
    name = read_gguf(model.out).values["tokenizer.ggml.tokens"][token].replace("▁", " ")
    return ggkit("run", model.out, "the", *flags).stdout.count(name) < 2


def test_every_end_token_stops_a_reply(model):
    model.use_tokenizer("sentencepiece", "tokenizer.model")
    model.edit("added_tokens.json", **{f"<|t{i}|>": i for i in range(340, 347)})
    model.edit("generation_config.json", eos_token_id=[340, 341, 342, 300], eom_token_id=343)
    values = model.edit(eos_token_id=[344, 299]).edit("tokenizer_config.json", eom_token="<|t345|>").convert().values
    assert [values[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 340, 341]
    assert [i for i in [2, 299, 300, *range(340, 347)] if not stops_at(model, i)] == [299, 346]


@pytest.mark.parametrize("file, ids", [("generation_config.json", [2, 1.0]), ("config.json", "2")])
def test_an_end_token_that_is_no_id_is_refused(file, ids, model):
    assert f"{file}: its eos_token_id" in model.edit(file, eos_token_id=ids).refusal()


@pytest.mark.parametrize(
    "ends, others",
    [
        (["<|end|>", "<|eot|>", "[EOS]", "<end_of_utterance>", "<|file_sep|>"], ["<|start|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<turn|>", "<|tool_response>"], ["<|turn>", "<channel|>"]),
    ],
)
def test_end_tokens_are_known_by_name(model, ends, others):
    added = {name: 340 + i for i, name in enumerate(ends + others)}
    model.use_tokenizer("sentencepiece", "tokenizer.model").edit("added_tokens.json", **added).convert()
    assert [name for name in added if stops_at(model, added[name])] == ends


def test_the_named_end_token_still_ends_when_the_post_processor_adds_another(tmp_path):
    model = with_settings(tmp_path / "model", SETTINGS["cases"]["start only"]).edit(eos_token_id=0)
    single = [dict(Sequence=dict(id="A")), dict(SpecialToken=dict(id="<unk>"))]
    step = dict(type="TemplateProcessing", single=single, special_tokens={"<unk>": dict(ids=[0])})
    vocab = vocabulary(model.edit("tokenizer.json", post_processor=step))
    assert (vocab["eos_token_id"], vocab["eot_token_id"]) == (0, 2)


def test_tokens_that_templates_name(model):
    roles = ["pad", "unk", "sep", "cls", "mask"]
    model.edit("added_tokens.json", **{f"<{role}>": 330 + i for i, role in enumerate(roles)})
    vocab = vocabulary(model.edit("tokenizer_config.json", **{f"{role}_token": f"<{role}>" for role in roles}))
    keys = ["padding", "unknown", "seperator", "cls", "mask"]
    assert [vocab[f"{key}_token_id"] for key in keys] == [*range(330, 335)]


def test_sampling_is_kept(model):
    given = dict(temperature=0.5, top_k=20, top_p=1, min_p=None, repetition_penalty=1.25, do_sample=True)
    file = model.edit("generation_config.json", **given).convert()
    assert {key[17:]: (file.values[key], file.types[key]) for key in file.values if "general.sampling." in key} == dict(
        temp=(0.5, "f32"), top_k=(20, "i32"), top_p=(1, "f32"), penalty_repeat=(1.25, "f32")
    )


@pytest.mark.parametrize("field, value", [("top_k", 1.5), ("top_p", 2), ("temperature", "hot")])
def test_sampling_that_no_runtime_takes_is_refused(model, field, value):
    assert f"generation_config.json: its {field}" in model.edit("generation_config.json", **{field: value}).refusal()


def test_tiktoken_gets_llama_3s_control_tokens(model):
    vocab = vocabulary(model.use_tokenizer("tiktoken", "tokenizer.model").edit(vocab_size=276 + 256))
    assert [vocab[f"{role}_token_id"] - 276 for role in ("bos", "eos", "eot")] == [0, 1, 9]
    assert vocab["tokens"][276 + 6 : 276 + 8] == ["<|start_header_id|>", "<|end_header_id|>"]
    assert vocab["tokens"][-1] == "<|reserved_special_token_247|>" and vocab["pre"] == "llama-bpe"


def test_added_tokens_special_ids_and_padding(model):
    added = {"340": dict(content="<|end|>", special=True), "341": dict(content="<tool>"), "352": dict(content="<late>")}
    model.use_tokenizer("sentencepiece", "tokenizer.model").edit("added_tokens.json", **{"[PAD]": 343})
    model.edit("tokenizer_config.json", added_tokens_decoder=added, eos_token="<|end|>", add_bos_token=False)
    model.edit("special_tokens_map.json", pad_token=dict(content="[PAD]"))
    vocab = vocabulary(model.edit("generation_config.json", eos_token_id=[2, 340]))
    assert vocab["tokens"][340:344] == ["<|end|>", "<tool>", "[PAD342]", "[PAD]"] and len(vocab["tokens"]) == 352
    assert vocab["token_type"][340:344] == [CONTROL, USER, UNUSED, CONTROL]
    assert [vocab[f"{role}_token_id"] for role in ("bos", "eos", "eot", "padding")] == [1, 340, 2, 343]
    assert not vocab["add_bos_token"] and "352 are left out" in model.notes


def test_post_processor_says_what_starts_a_text(model):
    assert not vocabulary(model)["add_bos_token"]
    single = [dict(SpecialToken=dict(id="<|endoftext|>")), dict(Sequence=dict(id="A"))]
    tokens = {"<|endoftext|>": dict(ids=[0])}
    steps = [dict(type="ByteLevel"), dict(type="TemplateProcessing", single=single, special_tokens=tokens)]
    vocab = vocabulary(model.edit("tokenizer.json", post_processor=dict(type="Sequence", processors=steps)))
    assert vocab["add_bos_token"] and not vocab["add_eos_token"]


def test_chat_template_sources(model):
    assert vocabulary(model.edit("tokenizer_config.json", chat_template="one"))["chat_template"] == "one"
    named = [dict(name="tool_use", template="two"), dict(name="default", template="three")]
    assert vocabulary(model.edit("tokenizer_config.json", chat_template=named))["chat_template"] == "three"
    (model / "chat_template.jinja").write_text("four\n")
    assert vocabulary(model)["chat_template"] == "four\n"


def test_named_templates_are_kept(model):
    def templates():
        return {key[23:]: value for key, value in model.convert().values.items() if "chat_template" in key}

    model.edit("chat_template.json", chat_template="old")
    assert templates() == {"": "old"}
    named = [dict(name="tool-use", template="a"), dict(name="rag", template="b"), dict(name="default", template="c")]
    model.edit("tokenizer_config.json", chat_template=named)
    assert templates() == {"": "c", ".tool_use": "a", ".rag": "b", "s": ["tool_use", "rag"]}
    (model / "additional_chat_templates").mkdir()
    for name, text in {"rag.jinja": "d\r\n", "brief.jinja": "e", "notes.txt": "f"}.items():
        (model / "additional_chat_templates" / name).write_bytes(text.encode())
    assert templates() == {"": "c", ".tool_use": "a", ".rag": "d\n", ".brief": "e", "s": ["tool_use", "rag", "brief"]}


@pytest.mark.parametrize(
    "settings, cause",
    [
        (dict(chat_template={"a-b": "x", "a b": "y"}), "would share a key"),
        (dict(chat_template=[dict(name="a")]), "chat_template is neither"),
        (dict(split_special_tokens=True), "split_special_tokens"),
        (dict(tokenizer_class="Qwen2Tokenizer", add_prefix_space=True), "add_prefix_space"),
    ],
)
def test_refused_settings(model, settings, cause):
    assert cause in model.edit("tokenizer_config.json", **settings).refusal()


@pytest.mark.parametrize(
    "tokenizer",
    [("byte-level", "tokenizer.json"), ("byte-level", "vocab.json", "merges.txt"), ("tiktoken", "tokenizer.model")],
)
def test_bom_and_crlf_change_nothing(model, tokenizer):
    model.shard().use_tokenizer(*tokenizer).edit("tokenizer_config.json", model_max_length=10**30)
    (model / "chat_template.jinja").write_text("{{ a }}\n{{ b }}\n")
    expected = model.bytes()
    for path in model.folder.iterdir():
        if path.suffix not in (".safetensors", ".f32"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert model.bytes() == expected


def with_vocab(**changes):
    return dict(model=dict(BYTE_LEVEL["model"], vocab=BYTE_LEVEL["model"]["vocab"] | changes))


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(model=dict(type="WordLevel", vocab={"a": 0})), '"WordLevel" tokenizer is not supported'),
        (dict(model=dict(type="WordPiece", vocab={"a": 0})), "normalizer is not supported in WordPiece"),
        (dict(normalizer=dict(type="Lowercase")), "Lowercase"),
        (dict(normalizer=dict(type="Sequence", normalizers=[dict(type="Strip"), dict(type="NFKC")])), "NFKC"),
        (dict(model=dict(BYTE_LEVEL["model"], dropout=0.1)), "dropout"),
        (dict(post_processor=dict(type="Other")), "post_processor (Other)"),
        (dict(post_processor=dict(type="Sequence", processors=[dict(cls=["a", 0], sep=["a", 0])] * 2)), "several"),
        (dict(model=dict(BYTE_LEVEL["model"], merges=["a zebra"])), '"a zebra" does not join'),
        (with_vocab(**{"a\0": 321}), "no token has id"),
        (with_vocab(**{"\0": 321}), "NUL"),
        (with_vocab(zebra=5), "has the id of another"),
        (with_vocab(zebra=1 << 22), "limit"),
        (with_vocab(**{f"zebra{i}": i for i in range(321, 360)}), "360 tokens, but the model has only 352"),
        (dict(added_tokens=[dict(id=330, content="a")]), "330"),
    ],
)
def test_refused_tokenizer(model, change, cause):
    assert cause in model.edit("tokenizer.json", **change).refusal()


def test_choosing_a_pre_tokenizer_does_not_drop_a_normalizer(model):
    assert "Lowercase" in model.edit("tokenizer.json", normalizer=dict(type="Lowercase")).refusal(
        "--pre-tokenizer", "qwen2"
    )


def test_missing_or_cut_off_tokenizer(model):
    assert "no tokenizer.json" in model.use_tokenizer("sentencepiece").refusal()
    (model / "tokenizer.model").write_bytes((FIXTURES / "tokenizers/sentencepiece/tokenizer.model").read_bytes()[:999])
    assert "cut off" in model.refusal()
