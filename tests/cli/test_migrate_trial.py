"""Settings that an old file does not store: found by trying the model, or read from its name."""

import json
import shutil

import numpy as np
import pytest
from old_files import EXPECTED, LEGACY, migrate, small_llama, tensors_sha256
from support import TINY_MODEL, ggkit, read_gguf

GQA, TWO_PARTS = "gqa-ggjt3-q4_0.bin", "small-ggml-q4_0-2parts.bin"


def measured(report):
    return {item["what"]: item["value"] for item in report["measurements"]}


def rope(model):
    values = model.values
    return values["llama.rope.freq_base"], values.get("llama.rope.scaling.factor", 1), values["llama.context_length"]


def scrambled(folder, name):
    """The model as a converter left it that paired the K rows for heads / KV heads, not for KV heads."""
    model, content = read_gguf(TINY_MODEL), (LEGACY / GQA).read_bytes()
    heads, kv_heads = (model.values[f"llama.attention.head_count{end}"] for end in ("", "_kv"))
    for tensor in (tensor for key, tensor in model.tensors.items() if "attn_k" in key):
        rows = np.frombuffer(tensor.data, np.uint8).reshape(tensor.shape[1], -1)
        halves = rows.reshape(kv_heads, -1, 2, rows.shape[1]).swapaxes(1, 2)
        wrong = halves.reshape(heads // kv_heads, 2, -1, rows.shape[1]).swapaxes(1, 2)
        assert tensor.data in content and wrong.tobytes() != tensor.data
        content = content.replace(tensor.data, wrong.tobytes())
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("name", ["m.bin", "codellama.bin", "m-SuperHOT-8k.bin", "m-llama2-32k.bin"])
def test_the_weights_overrule_rows_and_name_at_once(name, tmp_path):
    model, report = migrate(scrambled(tmp_path, name), tmp_path)
    assert tensors_sha256(model) == EXPECTED[GQA]["tensors_sha256"] and rope(model)[:2] == (10000, 1)
    assert measured(report) == {"RoPE base": "10000", "RoPE scale": "1", "K rows": "unscrambled"}
    assert all(item["perplexity"] < item["rival_perplexity"] for item in report["measurements"])
    assert len(model.values["ggkit.migrate.measurements"]) == 3
    assert not any(line.startswith("RoPE") for line in model.values["ggkit.migrate.assumptions"])


def test_tuned_models(shared, tmp_path):
    for entry in json.loads((shared / "corpus/unstated/manifest.json").read_text()):
        base, factor = entry.get("rope_freq_base", 10000), 1 / entry.get("rope_freq_scale", 1)
        model, _ = migrate(shared / "corpus/unstated" / entry["file"], tmp_path)
        assert rope(model) == (base, factor, 16384 if base == 1e6 else 2048 * factor), entry["file"]


def test_swapped_parts(tmp_path):
    shutil.copy(LEGACY / TWO_PARTS, tmp_path / "m.bin.1")
    model, report = migrate(shutil.copy(LEGACY / f"{TWO_PARTS}.1", tmp_path / "m.bin"), tmp_path)
    assert tensors_sha256(model) == EXPECTED[TWO_PARTS]["tensors_sha256"] and measured(report)["parts"] == "swapped"


def test_one_file_that_predicts_nothing_keeps_the_defaults(tmp_path):
    model, report = migrate(small_llama()[0], tmp_path)
    assert rope(model) == (10000, 1, 2048) and not report["measurements"]
    assert "predicts no" in report["warnings"][-1] and "predicts no" in model.values["ggkit.migrate.measurements"][0]


def test_flags_win_and_narrow_the_trial(tmp_path):
    source = scrambled(tmp_path, "m.bin")
    model, report = migrate(source, tmp_path, "--rope-freq-base", 20000, "--rope-freq-scale", 0.5)
    assert rope(model) == (20000, 2, 4096) and measured(report) == {"K rows": "unscrambled"}
    assert report["trial_tokens"] < migrate(source, tmp_path)[1]["trial_tokens"] / 2
    for flag, state in ("--no-trial", "skipped"), ("--dry-run", "planned"):
        report = migrate(source, tmp_path, flag)[1]
        assert (report["trial"], report["trial_tokens"], report["measurements"]) == (state, 0, [])
    assert migrate(LEGACY / "gpt2-qv2-q5_1.bin", tmp_path)[1]["trial"] == "none"


def test_other_tools_try_an_old_file_too(tmp_path):
    ggkit("quantize", scrambled(tmp_path, "m.bin"), tmp_path / "out.gguf", "COPY")
    assert tensors_sha256(read_gguf(tmp_path / "out.gguf")) == EXPECTED[GQA]["tensors_sha256"]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("llama-2-7b-chat.ggmlv3.q4_0.bin", ("1e-05", "10000", "1", "4096", "llama2")),
        ("Llama2_7B_Chat.BIN", ("1e-05", "10000", "1", "4096", "llama2")),
        ("Llama-2-7B-Chat-GGML/ggml-model-q4_0.bin", ("1e-05", "10000", "1", "4096", "llama2")),
        ("CodeLlama-7B-Python.bin", ("1e-05", "1000000", "1", "16384", None)),
        ("code_llama 7b instruct.bin", ("1e-05", "1000000", "1", "16384", "llama2")),
        ("vicuna-7b-v1.5-16k.ggmlv3.q4_0.bin", ("1e-05", "10000", "0.25", "16384", "vicuna")),
        ("WizardLM-7B-SuperHOT-8k.bin", ("1e-06", "10000", "0.25", "8192", None)),
        ("LLaMA-2-7B-32K.bin", ("1e-05", "10000", "0.125", "32768", None)),
        ("ggml-alpaca-7b-q4.bin", ("1e-06", "10000", "1", "2048", "alpaca")),
        ("LLAMA27BCHAT.bin", ("1e-05", "10000", "1", "4096", "llama2")),
        ("llama-2-7bchat.bin", ("1e-05", "10000", "1", "4096", "llama2")),
        ("codellamainstruct.bin", ("1e-05", "1000000", "1", "16384", "llama2")),
        ("medalpaca-13B.bin", ("1e-06", "10000", "1", "2048", "alpaca")),
        ("chinese-alpaca-2-7b-16k.bin", ("1e-05", "10000", "0.25", "16384", "llama2")),
        ("LLongMA-2-7b.bin", ("1e-05", "10000", "0.5", "8192", None)),
        ("OpenHermes-2.5-7b.bin", ("1e-06", "10000", "1", "2048", "chatml")),
        ("vicuna-7b-1_5.bin", ("1e-05", "10000", "1", "4096", "vicuna")),
        ("vicuna-13b-2023-04-15.bin", ("1e-06", "10000", "1", "2048", "vicuna")),
        ("llama.2bit.bin", ("1e-06", "10000", "1", "2048", None)),
        ("llama-20b.q8_k.bin", ("1e-06", "10000", "1", "2048", None)),
    ],
)
def test_names(name, expected, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    small_llama()[0].write(tmp_path / name)
    report = json.loads(ggkit("migrate", tmp_path / name, "--dry-run", "--json").stdout)
    assumed = {item["what"]: item["value"] for item in report["assumptions"]}
    assert tuple(map(assumed.get, ("eps", "RoPE base", "RoPE scale", "context", "chat template"))) == expected


def test_an_upgraded_chat_model_chats(tmp_path):
    migrate(shutil.copy(LEGACY / GQA, tmp_path / "tiny-alpaca.bin"), tmp_path)
    assert ggkit("chat", tmp_path / "out.gguf", "Hello", "--single-turn", "-n", 8).stdout.strip()
