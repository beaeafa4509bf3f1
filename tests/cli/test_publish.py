"""What a published model needs: its card's metadata, a conventional name, a set of sizes and their table."""

import json
import shutil

import pytest
from checkpoints import Checkpoint
from support import DATA, TINY_MODEL, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
CALIBRATE = ["--calibrate", TEXT, "-c", 64, "--chunks", 4, "-t", 1]
CARD = """---
license: other
license_name: "Acme: research only"
license_link: https://example.com/LICENSE
language: [en, no]
pipeline_tag: text-generation
tags:
  - chat  # for now
  - &short 1.10
  - año
base_model:
- acme/open-llama-7b-v2
- https://example.com/second
datasets: acme/Tiny-Stories
model-index:
- name: *short
---
# A model

---
license: not this one
"""
FROM_CARD = {
    "general.license": "other",
    "general.license.name": "Acme: research only",
    "general.license.link": "https://example.com/LICENSE",
    "general.languages": ["en", "no"],
    "general.tags": ["chat", "1.10", "año", "text-generation"],
    "general.base_model.count": 2,
    "general.base_model.0.name": "Open Llama 7b v2",
    "general.base_model.0.organization": "Acme",
    "general.base_model.0.repo_url": "https://huggingface.co/acme/open-llama-7b-v2",
    "general.base_model.1.repo_url": "https://example.com/second",
    "general.dataset.count": 1,
    "general.dataset.0.name": "Tiny Stories",
}


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model")


def with_card(model, text):
    (model / "README.md").write_bytes(text.encode())
    return model


def names(folder):
    return sorted(path.name for path in folder.iterdir())


# ---- The card and the metadata file


@pytest.mark.parametrize(
    "card",
    [CARD, CARD.replace("\n", "\r"), "\ufeff" + CARD.replace("\n", "\r\n"), "\n" + CARD.replace("\n  -", "\n\t-")],
)
def test_the_card_is_kept(model, card):
    assert with_card(model, card).convert().values.items() >= FROM_CARD.items()
    assert "README" not in model.notes


def test_the_card_of_a_model_on_the_hub_is_kept(hub):
    hub.publish(with_card(hub.model, CARD))
    hub.convert()
    assert read_gguf(hub.out).values.items() >= FROM_CARD.items()


def test_the_keys_are_those_of_llama_cpps_converter(gguf, tmp_path):
    pytest.importorskip("yaml")
    card = "---\nlicense: [mit, gemma]\nbase_model: acme/open-llama-7b\ntags: [a]\npipeline_tag: b\nlanguage: en\n---\n"
    model = with_card(Checkpoint(tmp_path / "Tiny-41K-Instruct-v0.2"), card)
    ggkit("convert", model.folder, model.out)
    writer = gguf.GGUFWriter(None, "llama")
    gguf.Metadata.load(None, model.folder, model.folder.name, 41_000).set_gguf_meta_model(writer)
    theirs = {key: item.value for key, item in writer.kv_data[0].items()}
    assert len(theirs) > 12 and read_gguf(model.out).values.items() >= theirs.items()


@pytest.mark.parametrize(
    "card, cause",
    [
        ("---\ntags: [a\nlicense: mit\n---\n", "invalid YAML at line 3"),
        ("---\nlicense: {a: b}\n---\n", "its license must be text"),
        ("---\na: " + "[" * 99 + "\n---\n", "nests deeper"),
    ],
)
def test_a_bad_card_costs_only_a_note(model, card, cause):
    assert "general.license" not in with_card(model, card).convert().values
    assert cause in model.notes and "--metadata" in model.notes


def test_the_metadata_file_prevails(model):
    given = {"general.license": "mit", "general.tags": ["x"], "general.languages": None, "general.author": "Me"}
    given |= {"general.base_models": [dict(name="One", version="v1")], "general.sampling.top_k": 7}
    values = with_card(model, CARD).edit("meta.json", **given).convert("--metadata", model / "meta.json").values
    assert [values[f"general.{k}"] for k in ("license", "tags", "author", "sampling.top_k")] == ["mit", ["x"], "Me", 7]
    assert {k[19:]: v for k, v in values.items() if "base_model" in k} == {
        "count": 1,
        "0.name": "One",
        "0.version": "v1",
    }
    assert "general.languages" not in values and values["general.license.name"] == "Acme: research only"


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"general.licence": "mit"}', "general.licence is not among the keys"),
        ('{"general.tags": [1]}', "general.tags must be a list of texts"),
        ('{"general.sampling.top_k": "few"}', "no value that a sampler takes"),
        ('{"general.name": ', "JSON"),
        ("[]", "JSON"),
    ],
)
def test_a_bad_metadata_file_is_refused(model, text, cause):
    (model / "meta.json").write_text(text)
    assert cause in model.refusal("--metadata", model / "meta.json")


# ---- Names


@pytest.mark.parametrize(
    "name, flags, expected",
    [
        ("Tiny-2.5-40k-Instruct-v0.1", [], "Tiny-2.5-40K-Instruct-v0.1-F16.gguf"),
        ("tiny-chat-bf16", ["--outtype", "q8_0"], "tiny-41K-chat-Q8_0.gguf"),
        ("tiny-3T", [], "tiny-3T-41K-F16.gguf"),  # Those are the tokens that it was trained on.
        ("Tiny-7B", ["--vocab-only"], "Tiny-7B-vocab.gguf"),
        ("../$(my) model", [], "my-model-41K-F16.gguf"),
    ],
)
def test_the_default_name_follows_the_convention(model, tmp_path, name, flags, expected):
    ggkit("convert", model.folder, "--name", name, *flags, cwd=tmp_path)
    ggkit("convert", model.folder, f"{tmp_path}/new/", "--name", name, *flags)
    assert names(tmp_path) == sorted([expected, "model", "new"]) and names(tmp_path / "new") == [expected]
    assert read_gguf(tmp_path / expected).values["general.name"] == name
    assert "--force" in refusal("convert", model.folder, "--name", name, *flags, cwd=tmp_path)


# ---- Arrays


@pytest.fixture
def tiny(tmp_path):
    return shutil.copy(TINY_MODEL, tmp_path / "tiny.gguf")


def test_edit_sets_arrays(tiny):
    given = ['general.tags=["a,b", "\\u00f1"]', "x.y=i16[]:[-1, 2]", "x.z=F32[]:[0.5, 1]", "x.b=bool[]:[true]"]
    ggkit("edit", tiny, *(word for item in given for word in ("--set", item)))
    ggkit("edit", tiny, "--set", "x.y=[3]", "--set", "general.name=string:x", "--set", 'general.name=["text"]')
    result = read_gguf(tiny)
    assert [(result.types[k], result.values[k]) for k in ("general.tags", "x.y", "x.z", "x.b", "general.name")] == [
        ("string[]", ["a,b", "ñ"]),
        ("i16[]", [3]),
        ("f32[]", [0.5, 1]),
        ("bool[]", [True]),
        ("string", '["text"]'),
    ]


@pytest.mark.parametrize(
    "assignment, cause",
    [
        ("general.tags=[a, b]", "not a JSON array"),
        ('general.tags=["a"] x', "not a JSON array"),
        ("general.tags=[1]", "its item 1 is not a value of type string"),
        ("x.y=u8[]:[256]", "its item 256"),
        ("x.y=u8[]:[1.5]", "its item 1.5"),
        ("x.y=u8[]:[null]", "its item null"),
        ("x.y=[1]", "string[]"),
        ('tokenizer.ggml.tokens=["a"]', "would not load"),
    ],
)
def test_edit_refuses_a_bad_array(tiny, assignment, cause):
    assert cause in refusal("edit", tiny, "--set", assignment, status=2)
    assert tiny.read_bytes() == TINY_MODEL.read_bytes()


# ---- Sets


@pytest.fixture
def source(tmp_path):
    ggkit("quantize", TINY_MODEL, tmp_path / "tiny-F16.gguf", "F16")
    return tmp_path / "tiny-F16.gguf"


def test_a_set_is_its_members_made_one_by_one_but_calibrates_once(source, tmp_path):
    types, folder = ["Q4_1", "Q5_0", "Q8_0"], tmp_path / "my set"
    result = ggkit("quantize", source, f"{folder}/", "q4_1, Q5_0,Q8_0", *CALIBRATE)
    assert names(folder) == [f"tiny-{type}.gguf" for type in types] and result.stdout.count("wrote") == 3
    for type in types:
        alone = ggkit("quantize", source, type, *CALIBRATE)
        assert (folder / f"tiny-{type}.gguf").read_bytes() == (tmp_path / f"tiny-{type}.gguf").read_bytes()
    assert result.stderr.count("model:") == alone.stderr.count("model:") == 1


def test_a_set_reports_as_json_and_in_a_dry_run(source, tmp_path):
    planned = ggkit("quantize", source, f"{tmp_path}/set/", "Q4_0,Q8_0", "--dry-run").stdout.splitlines()
    assert names(tmp_path) == [source.name]
    reports = json.loads(ggkit("quantize", source, "Q4_0,Q8_0", "--json").stdout)
    for line, report, type in zip(planned, reports, ["Q4_0", "Q8_0"], strict=True):
        size = (tmp_path / f"tiny-{type}.gguf").stat().st_size
        assert (report["file_type"], report["bytes"]) == (type, size)
        assert f"set/tiny-{type}.gguf" in line and f"({size} bytes)" in line


@pytest.mark.parametrize(
    "words, cause",
    [
        (["set/", "Q4_0,Q9"], "Q9"),
        (["set/", "Q4_K,q4_k_m"], "repeats a type"),
        (["out.gguf", "Q4_0,Q8_0"], "need a folder"),
        (["set/", "Q8_0,Q2_K_S"], "importance matrix"),
        (["set/", "Q4_0,Q8_0", "--save-recipe", "r.txt"], "one file"),
        ([".", "Q8_0,F16", "--force"], "tiny-F16.gguf"),
    ],
)
def test_a_set_is_checked_before_any_member_is_made(source, tmp_path, words, cause):
    assert cause in refusal("quantize", source, *words, cwd=tmp_path, status=1 if "--force" in words else 2)
    assert names(tmp_path) == [source.name]


def test_a_mix_says_its_size(source, tmp_path):
    ggkit("imatrix", source, "-f", *CALIBRATE[1:], "-o", tmp_path / "imatrix.gguf")
    for target, name, labels in [
        (["--target-bpw", 4.75], "4.75bpw", [14, 15]),  # Q4_K_S and Q4_K_M
        (["--target-bpw", 8.7], "8.7bpw", [7]),
        (["--target-size", "480KiB"], "480.0KiB", [18]),
    ]:
        ggkit("quantize", source, "--imatrix", tmp_path / "imatrix.gguf", *target)
        assert read_gguf(tmp_path / f"tiny-MIX-{name}.gguf").values["general.file_type"] in labels


def test_the_table_for_a_card(source, tmp_path):
    command = ["compare", source, tmp_path / "a|*b*_Q4_1.gguf", "-f", TEXT, "-c", 64, "--chunks", 2]
    ggkit("quantize", *command[1:3], "Q4_1")
    lines = ggkit(*command, "--markdown").stdout.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:4]]
    assert [len(row) for row in rows] == [7] * 4
    assert [row[0] for row in rows[2:]] == ["tiny-F16.gguf", "a&#124;&#42;b&#42;&#95;Q4_1.gguf"]
    measured = json.loads(ggkit(*command, "--json").stdout)["models"][1]
    assert float(rows[3][3]) == pytest.approx(measured["perplexity"], abs=1e-4)
    assert lines[-1].endswith("2 chunks of 64 tokens from text.txt.")
    assert "-f FILE" in refusal(*command[:3], "--markdown", status=2)
