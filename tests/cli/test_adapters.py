"""PEFT adapters: converted, merged and applied. unit/test_convert.c compares their logits with PEFT's."""

import json
import shlex
import shutil

import numpy as np
import pytest
from checkpoints import FIXTURES, Checkpoint, read_safetensors, write_safetensors, write_torch
from support import DATA, ggkit, llama_perplexity, read_gguf, refusal

TEXT = ["-f", DATA / "measure" / "text.txt", "-c", 32, "--chunks", 4, "-t", 1]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


class Adapter(Checkpoint):
    """A fixture adapter in a folder of its own, and its base as GGUF."""

    def __init__(self, folder, name="llama+patterns"):
        self.folder = shutil.copytree(DATA / "adapters" / name, folder / "my lora")
        self.out, self.base = folder / "lora.gguf", folder / "base.gguf"
        self.checkpoint = FIXTURES / "models" / name.split("+")[0]
        ggkit("convert", self.checkpoint, self.base, "--outtype", "f32")

    def configure(self, **changes):
        return self.edit("adapter_config.json", **changes)

    def change_weights(self, change):
        weights = read_safetensors(self / "adapter_model.safetensors")
        change(weights)
        write_safetensors(self / "adapter_model.safetensors", weights)
        return self

    def convert(self, *flags):
        return super().convert("--base", self.base, *flags)

    def refusal(self, *flags, **options):
        return super().refusal("--base", self.base, *flags, **options)


@pytest.fixture
def lora(tmp_path):
    return Adapter(tmp_path)


def perplexity(model, *flags):
    return json.loads(ggkit("perplexity", "-m", model, *TEXT, "--json", *flags).stdout)["perplexity"]


# ---- Converting


def test_the_file_is_a_gguf_adapter(lora):
    result = lora.convert()
    keys = [result.values[k] for k in ("general.type", "general.architecture", "adapter.type", "adapter.lora.alpha")]
    assert keys == ["adapter", "llama", "lora", 3]
    assert [result.tensors[f"blk.1.attn_k.weight.lora_{x}"].shape for x in "ab"] == [(32, 5), (5, 16)]
    assert len(result.tensors) == 28
    ggkit("verify", lora.out)
    assert {t.type for t in lora.convert("--outtype", "f16").tensors.values()} == {"F16"}
    lora.out.unlink()
    assert "choose F32, F16 or BF16" in lora.refusal("--outtype", "q8_0", status=2)


def test_any_form_of_the_base_gives_the_same_factors(lora, tmp_path):
    expected = lora.convert().tensors
    ggkit("quantize", lora.base, tmp_path / "q8.gguf", "Q8_0")
    bare = Checkpoint(tmp_path / "bare")
    bare.take_weights()
    for base in lora.checkpoint, tmp_path / "q8.gguf", bare.folder:
        ggkit("convert", lora.folder, lora.out, "--force", "--base", base)
        assert read_gguf(lora.out).tensors == expected
    ggkit("convert", lora.configure(base_model_name_or_path=str(lora.checkpoint)).folder, lora.out, "--force")
    assert read_gguf(lora.out).tensors == expected


def test_a_base_on_the_hub_is_described_without_its_weights(lora, hub):
    expected = lora.convert().tensors
    hub.convert(source=lora.configure(base_model_name_or_path="acme/test").folder)
    assert read_gguf(hub.out).tensors == expected and "model.safetensors" not in hub.downloads()
    assert "--base" in hub.refusal(lora.configure(base_model_name_or_path="acme/gone").folder)
    assert "--base" in hub.refusal(lora.configure(base_model_name_or_path="/home/trainer/model").folder, status=2)


def test_an_adapter_on_the_hub(lora, hub):
    hub.publish(lora)
    hub.convert("--base", lora.base)
    assert read_gguf(hub.out).tensors == lora.convert().tensors
    run = ["run", lora.base, "the rain", "-n", 8, "--temp", 0, "--lora"]
    assert ggkit(*run, "hf:acme/test:0.5", env=hub.env).stdout == ggkit(*run, f"{lora.out}:0.5").stdout


def test_pytorch_weights(lora):
    lora.change_weights(lambda weights: weights.update({k: v.astype("<f2") for k, v in weights.items()}))
    expected = lora.bytes()
    write_torch(lora / "adapter_model.bin", read_safetensors(lora / "adapter_model.safetensors"))
    (lora / "adapter_model.safetensors").unlink()
    assert lora.bytes() == expected


def test_the_default_name(lora, tmp_path):
    ggkit("convert", lora.folder, "--base", lora.base, "--name", "Pirate-Chat-lora", cwd=tmp_path)
    assert (tmp_path / "Pirate-41K-Chat-F32-LoRA.gguf").exists()


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(use_dora=True), "use_dora is set (DoRA)"),
        (dict(peft_type="IA3"), "peft_type is IA3"),
        (dict(bias="all"), "bias is all"),
        (dict(lora_bias=True), "lora_bias is set"),
        (dict(init_lora_weights="pissa"), "init_lora_weights is pissa"),
        (dict(modules_to_save=["norm"]), "modules_to_save is set"),
        (dict(alora_invocation_tokens=[1]), "alora_invocation_tokens is set"),
        (dict(layer_replication=[[0, 1]]), "layer_replication is set"),
        (dict(use_next_years_lora=True), "use_next_years_lora is set"),
        (dict(r=3), "matrices of rank 3"),
        (dict(lora_alpha="many"), "lora_alpha has a value that is no number"),
        (dict(rank_pattern={"(": 1}), "'(' in rank_pattern is no regular expression"),
    ],
)
def test_more_than_a_plain_lora_is_refused_by_name(lora, change, cause):
    assert cause in lora.configure(**change).refusal()
    assert cause in refusal("run", lora.base, "a", "--lora", lora.folder)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda w: w.pop(Q_PROJ + ".lora_B.weight"), "lacks its partner"),
        (lambda w: w.update({Q_PROJ + ".lora_magnitude_vector": np.ones(32, "<f4")}), "lora_magnitude_vector is no"),
        (lambda w: w.update({Q_PROJ + ".lora_A.weight": np.ones((2, 64), "<f4")}), "trained on"),
        (lambda w: w.update({k.replace(".1.", ".2."): v for k, v in w.items()}), "layers.2"),
        (lambda w: w.update({Q_PROJ + ".lora_A.weight": np.full((2, 32), np.nan, "<f4")}), "NaN"),
    ],
)
def test_weights_that_do_not_fit_are_refused(lora, change, cause):
    assert cause in lora.change_weights(change).refusal()
    assert cause in refusal("run", lora.base, "a", "--lora", lora.folder)


def test_a_saved_embedding_must_be_the_bases(tmp_path):
    lora, name = Adapter(tmp_path, "llama+ends"), "base_model.model.model.embed_tokens.base_layer.weight"
    own = read_safetensors(lora.checkpoint / "model.safetensors")["model.embed_tokens.weight"]
    expected = lora.bytes()
    assert lora.change_weights(lambda weights: weights.update({name: own})).bytes() == expected
    lora.out.unlink()
    trained = np.vstack([own[:7], -own[7:8], own[8:]])
    assert "for token 7" in lora.change_weights(lambda weights: weights.update({name: trained})).refusal()
    grown = np.vstack([own, own[:2]])
    assert "tokens were added" in lora.change_weights(lambda weights: weights.update({name: grown})).refusal()


# ---- Using


def test_applied_and_merged_agree_in_every_spelling(lora, tmp_path):
    lora.convert()
    merged = tmp_path / "merged.gguf"
    ggkit("quantize", lora.base, merged, "--lora", f"{lora.folder}:0.5")
    expected = perplexity(merged)
    assert perplexity(lora.base) != pytest.approx(expected, rel=0.01)
    for flags in (
        ["--lora", f"{lora.folder}:0.5"],
        ["--lora-scaled", f"{lora.out}:0.5"],
        ["--lora", f"{lora.out}:0.25,{lora.out}:0.25"],
        ["--lora", lora.out, "--lora", f"{lora.folder}:-0.5"],
    ):
        assert perplexity(lora.base, *flags) == pytest.approx(expected, rel=2e-4)
    assert perplexity(lora.base, "--lora", f"{lora.out}:0") == perplexity(lora.base)


def test_a_quantized_base_is_adapted_and_left_as_it_is(lora, tmp_path):
    base, merged = tmp_path / "q4.gguf", tmp_path / "merged.gguf"
    ggkit("quantize", lora.base, base, "Q4_0")
    ggkit("quantize", base, merged, "F32", "--lora", lora.folder)
    before = base.read_bytes()
    for command in ["run"], ["chat", "--single-turn", "--chat-template", "chatml"]:
        flags = ["-p", "the rain", "-n", 12, "--temp", 0, "--device", "scalar"]
        texts = [ggkit(*command, "-m", *m, *flags).stdout for m in ([base, "--lora", lora.folder], [merged], [base])]
        assert texts[0] == texts[1] != texts[2]
    assert perplexity(base, "--lora", lora.folder) == pytest.approx(perplexity(merged), rel=0.005)
    assert base.read_bytes() == before


def test_vectors_keep_the_last_norm_when_the_output_is_adapted(tmp_path):
    lora = Adapter(tmp_path, "llama+ends")
    ggkit("quantize", lora.base, tmp_path / "merged.gguf", "--lora", lora.folder)
    applied, merged = (
        np.array(ggkit("embed", "-m", *model, "-p", "the rain").stdout.split(), float)
        for model in ([lora.base, "--lora", lora.folder], [tmp_path / "merged.gguf"])
    )
    assert applied == pytest.approx(merged, abs=1e-3)


@pytest.mark.parametrize("command", [["run", "a", "-n", 1], ["perplexity", *TEXT], ["quantize", "Q8_0", "--force"]])
def test_the_advice_for_an_adapter_named_as_the_model_works(lora, command):
    lora.convert()
    for adapter in [lora.folder] if command[0] == "quantize" else [lora.folder, lora.out]:
        advice = refusal(command[0], adapter, *command[1:]).partition("name its base as the model, and add ")[2]
        assert shlex.split(advice) == ["--lora", str(adapter)]
        ggkit(command[0], lora.base, *command[1:], *shlex.split(advice))


def test_an_adapter_of_a_tied_matrix_is_merged_after_untying(tmp_path):
    lora = Adapter(tmp_path, "qwen2+output")
    command = ["quantize", lora.base, tmp_path / "merged.gguf", "--lora", lora.folder]
    assert "add --untie" in refusal(*command)
    ggkit(*command, "--untie")
    assert perplexity(command[2]) == pytest.approx(perplexity(lora.base, "--lora", lora.folder), rel=2e-4)


@pytest.mark.parametrize("name", ["llama+rslora", "llama+ends", "gpt2+transposed", "neox+fused", "qwen3+plain"])
def test_llama_cpp_applies_it_alike(llama, tmp_path, name):
    lora = Adapter(tmp_path, name)
    lora.convert()
    theirs = llama_perplexity(llama, "-m", lora.base, "--lora", lora.out, *TEXT, "-b", 32)
    assert theirs == pytest.approx(perplexity(lora.base, "--lora", lora.out), rel=1e-3)
    assert theirs != pytest.approx(perplexity(lora.base), rel=0.005)
