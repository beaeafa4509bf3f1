"""ggkit migrate on LLaMA files: every container and block layout, what it assumes, folders and bad input."""

import json
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from old_files import (
    BYTE_TOKENS,
    EXPECTED,
    LEGACY,
    OldFile,
    hollow_llama,
    migrate,
    public_vocabulary,
    small_llama,
    tensors_sha256,
)
from support import DATA, GGKIT, ggkit, read_gguf, refusal

TWO_PARTS = "small-ggml-q4_0-2parts.bin"


def assumed(report):
    return {item["what"]: item["value"] for item in report["assumptions"]}


def assert_perplexity(folder, expected, tolerance):
    result = ggkit("perplexity", "-m", folder / "out.gguf", "-f", LEGACY / "eval.txt", "-c", 256, "-t", 1)
    measured = float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1])
    assert measured == pytest.approx(expected, rel=tolerance)


def is_widened(report):
    return any(group["treatment"] == "widened" for group in report["tensors"])


@pytest.mark.parametrize("name", [name for name in EXPECTED if "ggla" not in name])
def test_files_of_the_old_tools(name, tmp_path):
    model, report = migrate(LEGACY / name, tmp_path)
    expected = EXPECTED[name]
    if expected["tensors_sha256"]:
        assert tensors_sha256(model) == expected["tensors_sha256"]
    if not expected["tensors_sha256"] or name == TWO_PARTS:  # That one has no token scores.
        assert_perplexity(tmp_path, expected["perplexity"], 0.004 if is_widened(report) else 0.002)


def test_whole_corpus(shared, tmp_path):
    for manifest in shared.glob("corpus/*/manifest.json"):
        for entry in json.loads(manifest.read_text()):
            if entry["file"] in EXPECTED:
                continue
            model, report = migrate(manifest.parent / entry["file"], tmp_path)
            assert entry["tensors_sha256"] in (None, tensors_sha256(model)), entry["file"]
            if is_widened(report):
                assert_perplexity(tmp_path, entry["perplexity"], 0.004)


LAYOUTS = [("ggml", 0, "Q4_0"), ("ggml", 0, "Q4_1"), ("ggml", 1, "Q4_0"), ("ggml", 1, "Q4_1"), ("ggml", 1, "F16")]
LAYOUTS += [("ggmf", 1, "Q4_1"), ("ggmf-padded", 1, "Q4_1"), ("ggjt1", 1, "F32")]
LAYOUTS += [(f"ggjt{n}", n, type) for n in (1, 2, 3) for type in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")]


@pytest.mark.parametrize("container, generation, type", LAYOUTS)
def test_codes_are_kept_and_the_error_is_reported(container, generation, type, tmp_path):
    old, weights = small_llama(container, type, generation)
    model, report = migrate(old, tmp_path)
    assert model.tensors == {name: tensor.tensor() for name, tensor in weights.items()}
    largest = 0
    for tensor in weights.values():
        before = tensor.values()
        if generation < 3:
            tensor.scales = tensor.scales.astype("<f2").astype("<f4")
        largest = max(largest, np.abs(tensor.values() - before).max())
    treatment = "rounded" if largest else "repacked" if generation == 1 and type.startswith("Q5") else "copied"
    assert report["tensors"][0]["treatment"] == treatment
    assert report["tensors"][0]["largest_error"] == pytest.approx(largest, rel=1e-4)
    assert model.values["llama.attention.head_count_kv"] == 2 and model.values["llama.rope.dimension_count"] == 16


@pytest.mark.parametrize("type, early_id", [("Q8_0", 6), ("Q4_2", 5), ("Q4_3", 6)])
def test_reused_type_ids(type, early_id, tmp_path):
    old, _ = small_llama("ggjt1", type, 1)
    usual, _ = migrate(old, tmp_path)
    for record in old.records.values():
        record.type = record.type and early_id
    assert migrate(old, tmp_path)[0].tensors == usual.tensors


@pytest.mark.parametrize("type, successor", [("Q4_2", "Q6_K"), ("Q4_3", "Q8_0")])
def test_widening(type, successor, tmp_path):
    old, weights = small_llama("ggjt1", type, 1, ffn=256)
    model, report = migrate(old, tmp_path)
    kinds = ["output", "token_embd", "blk.0.attn_q", "blk.0.ffn_down"]
    assert [model.tensors[f"{kind}.weight"].type for kind in kinds] == ["F16", "Q8_0", "Q8_0", successor]
    assert model.values["general.file_type"] == 7
    assert report["tensors"][0]["treatment"] == "widened" and 0 < report["tensors"][0]["largest_error"] < 0.002
    for wide in ("Q5_0", "Q5_1", "F16", "BF16"):
        assert migrate(old, tmp_path, "--widen", wide)[0].tensors["output.weight"].type == wide
    model, report = migrate(old, tmp_path, "--widen", "f32")
    assert report["tensors"][0]["largest_error"] == 0
    for name, tensor in weights.items():
        assert np.array_equal(np.frombuffer(model.tensors[name].data, "<f4"), tensor.values())
    assert "Q8_0" in refusal("migrate", tmp_path / "in.bin", "--widen", "Q2_K", status=2)
    assert "no multiple" in refusal("migrate", tmp_path / "in.bin", "--widen", "Q6_K", status=2)


@pytest.mark.parametrize("large, wide", [("attn_q", "q"), ("attn_k", "k"), ("attn_norm", "qk"), ("attn_v", "")])
def test_large_queries_and_keys_are_widened_to_f16(large, wide, tmp_path):
    old, weights = small_llama("ggjt1", "Q4_2", 1)
    weights["blk.0.attn_norm.weight"].scales[:] = 1 / 8  # Gains near 1, as codes are up to 15.
    weights[f"blk.0.{large}.weight"].scales *= 16
    old.records = {name: tensor.record(1) for name, tensor in zip(old.records, weights.values(), strict=True)}
    tensors = migrate(old, tmp_path)[0].tensors
    assert "".join(part for part in "qkv" if tensors[f"blk.0.attn_{part}.weight"].type == "F16") == wide


@pytest.mark.parametrize("name", ["output.weight", "layers.0.attention.wq.weight"])
def test_damage_is_not_widened(name, tmp_path):
    old, _ = small_llama("ggjt1", "Q4_2", 1)
    old.records[name].data = np.float16("nan").tobytes() + old.records[name].data[2:]
    assert "no number" in refusal("migrate", old.write(tmp_path / "in.bin"))


def write_parts(path, model, weights, parts, generation):
    """As the old converter did: each part holds a slice of every matrix, laid out by itself."""
    for part in range(parts):
        for name, whole in zip(model.records, weights.values(), strict=True):
            if len(whole.shape) == 2:
                by_column = name.endswith(("tok_embeddings.weight", ".wo.weight", ".w2.weight"))
                model.records[name] = whole.slice(part, parts, by_column).record(generation)
        model.write(f"{path}.{part}" if part else path)
    return path


@pytest.mark.parametrize("parts, generation, type", [(2, 0, "Q4_1"), (4, 0, "Q4_0"), (8, 1, "Q4_1"), (8, 1, "F16")])
def test_parts_are_joined(parts, generation, type, tmp_path):
    old, weights = small_llama("ggml", type, generation, pieces=[b"t%d" % n for n in range(5)], width=512, ffn=768)
    model, report = migrate(write_parts(tmp_path / "in.bin", old, weights, parts, generation), tmp_path, "--no-trial")
    assert model.tensors == {name: tensor.tensor() for name, tensor in weights.items()}
    assert f"{parts} parts" in report["source"] and ("planar" in report["source"]) == (generation == 0)
    assert "predict no text" in refusal("migrate", tmp_path / "in.bin") and not (tmp_path / "in.gguf").exists()


def test_vocabulary(tmp_path):
    old, _ = small_llama(pieces=[b" a", b"a", b"\xef\xbf\xbd", b"", b" a", b"<my token>", b"<pad>"])
    old.tokens[131:259] = [b"\xef\xbf\xbd"] * 128
    old.scores[-2:] = [-1000, 0]
    values = migrate(old, tmp_path)[0].values
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["▁a", "a", "\ufffd", "<control262>", "[PAD263]", "<my token>", "<pad>"]
    assert values["tokenizer.ggml.tokens"] == ["<unk>", "<s>", "</s>", *bytes_, *pieces]
    assert values["tokenizer.ggml.token_type"] == [2, 3, 3, *[6] * 256, 1, 1, 1, 3, 5, 4, 4]
    assert values["tokenizer.ggml.scores"] == old.scores


def test_gpt4all_lists_one_token_too_few(tmp_path):
    old, _ = small_llama("ggml", "Q4_0", 1)
    del old.tokens[-1], old.scores[-1]
    values = migrate(old, tmp_path)[0].values
    assert values["tokenizer.ggml.tokens"][-3:] == ["▁a", "b", "<pad>"]
    assert values["tokenizer.ggml.scores"][-3:] == [0, -1, -1000]


@pytest.fixture(scope="module")
def llama_vocabulary(shared, tmp_path_factory):
    values = public_vocabulary(shared, "llama-spm", tmp_path_factory.mktemp("vocabulary")).values
    return values, BYTE_TOKENS + [piece.replace("▁", " ").encode() for piece in values["tokenizer.ggml.tokens"][259:]]


def test_the_real_vocabulary_is_restored_exactly(llama_vocabulary, tmp_path):
    real, tokens = llama_vocabulary
    values = migrate(OldFile("ggml", [32000, 0, 0, 0, 0, 0, 0], tokens), tmp_path)[0].values
    for key in ("tokens", "scores", "token_type"):
        assert values[f"tokenizer.ggml.{key}"] == real[f"tokenizer.ggml.{key}"]


@pytest.mark.parametrize("container, scored", [("ggml", False), ("ggjt3", False), ("ggjt3", True)])
def test_tokens_added_to_the_real_vocabulary(llama_vocabulary, container, scored, tmp_path):
    real, tokens = llama_vocabulary
    scores = [*real["tokenizer.ggml.scores"], -1000, -1000]
    old = OldFile(container, [32002, 0, 0, 0, 0, 0, 0], [*tokens, b"[PAD]", b"<end of turn>"], scores * scored)
    values = migrate(old, tmp_path)[0].values
    assert values["tokenizer.ggml.tokens"] == [*real["tokenizer.ggml.tokens"], "[PAD]", "<end of turn>"]
    assert values["tokenizer.ggml.token_type"] == [*real["tokenizer.ggml.token_type"], 4, 4]
    assert values["tokenizer.ggml.scores"] == scores


def settings_of(old, folder):
    values = assumed(json.loads(ggkit("migrate", old.write(folder / "in.bin"), "--dry-run", "--json").stdout))
    return float(values["eps"]), int(values["RoPE base"]), int(values["context"])


SEVEN_B = (4096, 32, 32, 32, 11008)


@pytest.mark.parametrize(
    "shape, vocab, expected",
    [
        ((3200, 26, 32, 32, 8640), 32000, (1e-6, 10000, 2048)),
        ((6656, 60, 52, 52, 17920), 32001, (1e-6, 10000, 2048)),
        ((8192, 80, 64, 64, 22016), 32000, (1e-5, 10000, 2048)),
        ((8192, 80, 64, 8, 28672), 32000, (1e-5, 10000, 4096)),
        ((8192, 48, 64, 8, 22016), 32000, (1e-5, 1000000, 16384)),
        (SEVEN_B, 32016, (1e-5, 1000000, 16384)),
        (SEVEN_B, 32000, (1e-6, 10000, 2048)),
    ],
)
def test_known_shapes(shape, vocab, expected, tmp_path):
    tokens = BYTE_TOKENS + [b"t%d" % number for number in range(259, vocab)]
    assert settings_of(hollow_llama("ggjt3", tokens, *shape), tmp_path) == expected


@pytest.mark.parametrize(
    "container, n_mult, expected",
    [("ggjt2", 256, (1e-6, 10000, 2048)), ("ggjt3", 256, (5e-6, 10000, 2048)), ("ggjt3", 5504, (1e-5, 10000, 4096))],
)
def test_7b_models_are_dated(llama_vocabulary, container, n_mult, expected, tmp_path):
    assert settings_of(hollow_llama(container, llama_vocabulary[1], *SEVEN_B, n_mult), tmp_path) == expected


@pytest.mark.parametrize("shape, template", [((8192, 80, 64, 8, 28672), "llama2"), ((6656, 60, 52, 52, 17920), None)])
def test_the_content_says_whose_chat_model_it_is(shape, template, tmp_path):
    source = hollow_llama("ggjt3", [*BYTE_TOKENS, b"word"], *shape).write(tmp_path / "big-chat.bin")
    assert assumed(json.loads(ggkit("migrate", source, "--dry-run", "--json").stdout)).get("chat template") == template


def test_assumptions_are_reported_and_recorded(tmp_path):
    source = small_llama("ggml", "Q4_0", 1)[0].write(tmp_path / "my model.bin")
    report = ggkit("migrate", source).stdout
    values = read_gguf(tmp_path / "my model.gguf").values
    for flag in ("--eps", "--rope-freq-base", "--rope-freq-scale", "-c", "--name", "--vocab-dir"):
        assert f"({flag})" in report and f"({flag})" in " ".join(values["ggkit.migrate.assumptions"])
    assert values["ggkit.migrate.source_format"] == "LLaMA, ggml (unversioned)" and values["general.name"] == "my model"


def test_flags_replace_assumptions(tmp_path):
    source = small_llama()[0].write(tmp_path / "in.bin")
    flags = "--eps 0.125 --rope-freq-base 5e5 --rope-freq-scale 0.25 -c 8192 --name Mine --gqa 2 --chat-template chatml"
    report = ggkit("migrate", "-i", source, "-o", tmp_path / "out.gguf", *flags.split()).stdout
    values = read_gguf(tmp_path / "out.gguf").values
    assert "assumed" not in report and "<|im_start|>" in values["tokenizer.chat_template"]
    keys = ["attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.factor", "context_length"]
    assert [values[f"llama.{key}"] for key in keys] == [0.125, 5e5, 4, 8192] and values["general.name"] == "Mine"
    assert "4 heads and 2 KV heads" in refusal("migrate", source, "--gqa", 8, status=2)
    assert "zephyr" in refusal("migrate", source, "--chat-template", "other", status=2)


def test_vocab_dir(tmp_path):
    tokenizer = DATA / "convert" / "tokenizers" / "sentencepiece" / "tokenizer.model"
    for source in (TWO_PARTS, "gqa-q4_0_4_8.gguf"):
        assert "another model's" in refusal("migrate", LEGACY / source, tmp_path / "x.gguf", "--vocab-dir", tokenizer)
    old, _ = small_llama(pieces=[b"?"] * 500)
    old.tokens[1] = b"a BPE token"
    assert "--vocab-dir" in refusal("migrate", old.write(tmp_path / "in.bin"))
    tokens = migrate(old, tmp_path, "--vocab-dir", tokenizer)[0].values["tokenizer.ggml.tokens"]
    assert tokens[1] == "<s>" and tokens[-1] == "[PAD758]"


def test_output_names(tmp_path):
    source = small_llama()[0].write(tmp_path / "MODEL.BIN")
    ggkit("migrate", source)
    assert read_gguf(tmp_path / "MODEL.gguf").values["general.name"] == "MODEL"
    pattern = json.loads(ggkit("migrate", source, "--split-max-size", "20K", "--json").stdout)["output"]
    assert len(list(tmp_path.glob(Path(pattern).name))) > 1


def fails_cleanly(source, **options):
    """Returns the message of a run that must leave the folder as it was, an earlier output included."""
    output = source.with_name("out.gguf")
    output.write_bytes(b"earlier")
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    message = refusal("migrate", source, output, "--force", **options)
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before
    return message


@pytest.mark.parametrize("container", ["ggml", "ggjt1"])
def test_cut_off_anywhere(container, tmp_path):
    old, _ = small_llama(container, "Q4_0", 1)
    whole = old.write(tmp_path / "in.bin").read_bytes()
    records = [whole.index(name.encode()) - 12 - 4 * len(old.records[name].shape) for name in old.records]
    for size in (6, 20, 500, records[0], records[0] + 9, records[1] - 1, records[5], records[-1], len(whole) - 1):
        (tmp_path / "in.bin").write_bytes(whole[:size])
        assert re.search("cut off|is missing", fails_cleanly(tmp_path / "in.bin")), size


@pytest.mark.parametrize("word, cause", [(0, "tokens"), (1, "width"), (3, "heads"), (4, "layers"), (6, "ftype")])
def test_absurd_counts(word, cause, tmp_path):
    old, _ = small_llama()
    old.header[word] = 0xFFFFFFFF
    assert cause in fails_cleanly(old.write(tmp_path / "in.bin"))


@pytest.mark.parametrize("scale", [65520, np.nan])
def test_scale_too_large(scale, tmp_path):
    old, weights = small_llama("ggjt1", "Q4_1", 1)
    weights["output.weight"].scales[7, 1] = scale
    old.records["output.weight"] = weights["output.weight"].record(1)
    assert "row 3 of output.weight" in fails_cleanly(old.write(tmp_path / "in.bin"))


def test_parts_must_be_whole_and_belong_together(tmp_path):
    first, second = Path(shutil.copy(LEGACY / TWO_PARTS, tmp_path)), tmp_path / f"{TWO_PARTS}.1"
    assert f"{second.name} is missing" in fails_cleanly(first)
    content = (LEGACY / second.name).read_bytes()
    second.write_bytes(content)
    assert "name the first" in fails_cleanly(second)
    assert "same file as the input" in refusal("migrate", first, "-o", second, "--force")
    second.write_bytes(content[:-1])
    assert "cut off" in fails_cleanly(first)
    norm = content.index(b"ffn_norm.weight") + 20
    second.write_bytes(content[:norm] + b"\1\2\3\4" + content[norm + 4 :])
    assert "another model" in fails_cleanly(first)


def test_no_room_to_write(tmp_path):
    source = small_llama()[0].write(tmp_path / "in.bin")
    limit = (30000, 30000)
    assert "cannot write" in fails_cleanly(source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert "--force" in refusal("migrate", source, tmp_path / "out.gguf")


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs /proc/PID/io to see the writing start")
def test_interrupt(tmp_path):
    source = hollow_llama("ggjt1", BYTE_TOKENS, *SEVEN_B).write(tmp_path / "in.bin")
    with subprocess.Popen([GGKIT, "migrate", source], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and "wchar: 0\n" in Path(f"/proc/{process.pid}/io").read_text():
            time.sleep(0.002)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stderr.read()
    assert process.returncode != 0 and list(tmp_path.iterdir()) == [source]
