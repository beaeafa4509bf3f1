"""ggkit quantize: types, rules and stages. tests/data/quantize/make.py recorded the other programs' answers."""

import json
import os
import re

import numpy as np
import pytest
import quantize_models as models
from quantize_models import floats, tensor
from support import DATA, TINY_MODEL, Gguf, Tensor, ggkit, llama_perplexity, read_gguf, refusal

FIXTURES = DATA / "quantize"


def types_of(*args):
    report = json.loads(ggkit("quantize", *args, "--dry-run", "--json").stdout)
    return {entry["name"]: entry["type"] for entry in report["tensors"]}


def quantized(source, *args):
    out = source.with_name("out.gguf")
    ggkit("quantize", source, out, *args, "--force", "-t", 1)
    return read_gguf(out)


def round_trip(source, *args):
    """The weights that a quantized model stands for."""
    quantized(source, *args)
    return decoded(source.with_name("out.gguf").rename(source.with_name("small.gguf")))


def decoded(source):
    return {name: floats(t) for name, t in quantized(source, "f32").tensors.items()}


@pytest.fixture
def model():
    return models.outline(2)


@pytest.fixture
def source(model, tmp_path):
    return model.write(tmp_path / "my model-F16.gguf")


@pytest.fixture
def tied(tmp_path):
    return models.outline(2, tied=True).write(tmp_path / "tied.gguf")


def test_decoders_agree_with_the_gguf_package(model, tmp_path):
    known = np.load(FIXTURES / "blocks.npz")
    for type in [*models.BLOCK_TYPES, "BF16"]:
        model.tensors[f"{type}.weight"] = Tensor(type, (256, 2), known[type].tobytes())
    ours = decoded(model.write(tmp_path / "blocks.gguf"))
    for type in [*models.BLOCK_TYPES, "BF16"]:
        assert np.array_equal(ours[f"{type}.weight"].ravel(), known[f"{type} values"]), type


@pytest.mark.parametrize("name", models.OUTLINES)
def test_recipes_choose_as_llama_quantize(name, tmp_path):
    model = models.outline(**models.OUTLINES[name])
    path, imatrix = model.write(tmp_path / "m.gguf"), models.even_importance(model).write(tmp_path / "i.gguf")
    cases = [case[1:] for case in json.loads((FIXTURES / "recipes.json").read_text()) if case[0] == name]
    assert {recipe for recipe, _, _ in cases} == set(models.RECIPES)
    for recipe, weighted, expected in cases:
        options = ["--imatrix", imatrix] if weighted else []
        assert models.summarize(types_of(path, recipe, *options)) == expected, (recipe, weighted)


@pytest.mark.parametrize(
    ("recipe", "base"),
    [("Q2_K_L", "Q2_K"), ("Q3_K_XL", "Q3_K_L"), ("Q4_K_L", "Q4_K_M"), ("Q5_K_L", "Q5_K_M"), ("Q6_K_L", "Q6_K")],
)
def test_large_recipes_widen_the_embedding_and_the_output(recipe, base, source, tied):
    for path in source, tied:
        assert quantized(path, recipe) == quantized(path, base, "--tensor-type", "^(output|token_embd)=q8_0")


def test_the_smallest_types_ask_for_calibration(model, source):
    for recipe in models.CALIBRATED_RECIPES:
        assert "--self-calibrate" in refusal("quantize", source, recipe, status=2)
    for type, warned in ("iq2_xs", True), ("iq3_s", False):
        notes = ggkit("quantize", source, "q4_0", "--tensor-type", f"ffn_up={type}", "--dry-run").stderr
        assert bool(re.search("loses much.*--self-calibrate", notes)) == warned
    del model.tensors["blk.1.ffn_up.weight"]
    types = types_of(source, "iq2_xxs", "--imatrix", models.even_importance(model).write(source.with_name("i.gguf")))
    assert [types[f"blk.{layer}.ffn_up.weight"] for layer in (0, 1)] == ["IQ2_XXS", "IQ3_S"]


def test_mxfp4_is_for_experts_and_keeps_what_it_can_hold(source, tmp_path):
    assert "only to experts" in ggkit("quantize", source, "mxfp4_moe", "--dry-run").stderr
    model, random = models.outline(1, kinds=models.EXPERTS, experts=2), np.random.RandomState(4)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[random.randint(0, random.randint(1, 9, (32, 1)), (32, 32))]
    weights = (levels * random.choice([-1, 1], (32, 32)) * 2.0 ** random.randint(-20, 9, (32, 1))).reshape(2, 2, 256)
    model.tensors["blk.0.ffn_up_exps.weight"] = tensor(weights)
    path = model.write(tmp_path / "experts.gguf")
    assert types_of(path, "mxfp4_moe")["blk.0.ffn_up_exps.weight"] == "MXFP4"
    assert np.array_equal(round_trip(path, "mxfp4_moe")["blk.0.ffn_up_exps.weight"], weights)


@pytest.mark.parametrize("type", models.WRITTEN_TYPES)
def test_error_is_below_llama_quantize(type, tmp_path):
    model, sums = models.error_trial()
    path, imatrix = model.write(tmp_path / "m.gguf"), models.importance_matrix(sums).write(tmp_path / "i.gguf")
    theirs = json.loads((FIXTURES / "errors.json").read_text())
    for key, options in [(type, []), (f"{type} weighted", ["--imatrix", imatrix])]:
        ours = round_trip(path, "copy", "--tensor-type", f"blk={type}", *options)
        for (name, importance), limit in zip(sums.items(), theirs[key], strict=True):
            squares = (ours[name] - floats(model.tensors[name])) ** 2
            assert (squares * (importance if options else 1)).sum() < limit, (key, name)


@pytest.mark.parametrize("type", ["q4_k_m", "Q5_1", "iq3_m", "bf16"])
def test_reported_error_and_size_are_the_real_ones(type, model, source):
    out = source.with_name("reported.gguf")
    report = json.loads(ggkit("quantize", source, out, type, "--json").stdout)
    assert report["bytes"] == out.stat().st_size and report["file_type"] == type.upper()
    assert f"({report['bytes']} bytes)" in ggkit("quantize", source, type, "--dry-run").stdout
    values = decoded(out)
    for entry in report["tensors"]:
        weights = floats(model.tensors[entry["name"]]).astype(float)
        error = np.linalg.norm(values[entry["name"]] - weights)
        assert entry["relative_error"] == pytest.approx(error / np.linalg.norm(weights), rel=1e-3)
        assert entry["rms_error"] == pytest.approx(error / weights.size**0.5, rel=1e-3)
        assert entry["copied"] == ("norm" in entry["name"])


def test_operands_as_llama_quantize_takes_them(source):
    table = ggkit("quantize", source, "q4_k", 2).stdout
    assert re.search(r"^attn_q +Q4_K +2 +576 bytes +[67]\.\d+%$", table, re.M)
    by_name = source.with_name("my model-Q4_K_M.gguf")
    ggkit("quantize", source, source.with_name("n.gguf"), 15, 1)
    assert by_name.read_bytes() == source.with_name("n.gguf").read_bytes()
    assert "Q4_K_M" in refusal("quantize", source, "q4_z", status=2)
    assert "no TYPE" in refusal("quantize", source, "out.gguf", status=2)
    assert "threads" in refusal("quantize", source, "q4_0", "out.gguf", status=2)
    assert "--imatrix" in refusal("quantize", source, "q2_k_s", status=2)


@pytest.mark.parametrize("type", ["q4_0", "iq3_s"])
def test_threads_do_not_change_the_bytes(type, tmp_path):
    model = models.outline(1, kinds=[], tied=True, rows=4111)
    source = model.write(tmp_path / "m.gguf")
    for threads in 1, 3:
        ggkit("quantize", source, tmp_path / f"{threads}.gguf", type, "--pure", threads)
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()


@pytest.mark.parametrize("base", ["q4_k_m", "f16", "copy"])
def test_rules_win_over_any_base(base, source):
    rules = ["--tensor-type", r"blk\.0\.ffn_down=Q8_0", "--tensor-type", "FFN_(down|up)=q5_k"]
    types = types_of(source, base, *rules, "--output-tensor-type", "iq4_nl", "--token-embedding-type", "BF16")
    names = ["blk.0.ffn_down", "blk.1.ffn_down", "blk.0.ffn_up", "output", "token_embd", "blk.0.attn_norm"]
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "Q5_K", "Q5_K", "IQ4_NL", "BF16", "F32"]
    assert types["blk.0.attn_output.weight"] == ("Q4_K" if base == "q4_k_m" else "F16")


def test_output_rules_reach_a_tied_embedding(tied):
    for rule in [("--output-tensor-type", "f16"), ("--leave-output-tensor",), ("--tensor-type", "^output=f16")]:
        assert types_of(tied, "q4_0", *rule)["token_embd.weight"] == "F16"
    both = ["q4_0", "--output-tensor-type", "f16", "--token-embedding-type", "q5_0"]
    assert "--untie" in ggkit("quantize", tied, *both, "--dry-run").stderr
    untied = quantized(tied, *both, "--untie").tensors
    assert untied["token_embd.weight"].type == "Q5_0"
    assert untied["output.weight"] == read_gguf(tied).tensors["token_embd.weight"]


def test_rules_reach_a_router_only_when_aimed_at_it(tmp_path):
    source = models.outline(1, kinds=models.EXPERTS, experts=2).write(tmp_path / "m.gguf")
    assert types_of(source, "q4_0", "--tensor-type", "ffn_gate=q8_0")["blk.0.ffn_gate_inp.weight"] == "F16"
    assert types_of(source, "q4_0", "--tensor-type", "gate_inp=q8_0")["blk.0.ffn_gate_inp.weight"] == "Q8_0"


SPARED = {
    "llama": """blk.0.ffn_gate_tid2eid blk.0.engram_gate v.blk.0.conv2d_spatial a.blk.0.conv_dw a.gen.wav.quant.out
        blk.0.indexer.k_proj blk.0.indexer.q_proj v.sam.neck.0 v.sam.net_2 mm.patch_merger a.rvq.codebook
        mm.a.code_embd blk.0.ssm_conv1d_q blk.0.time_mix_w1""",
    "glm5-next": "blk.0.hc_attn_fn blk.0.indexer.attn_q_b blk.0.ssm_beta blk.0.attn_k_b blk.0.indexer_compressor_ape",
    "kimi-k31": "blk.0.indexer.attn_k blk.0.indexer.proj",
    "inkling2_loop": "blk.0.attn_k_conv blk.0.loop_gate",
    "limite": "blk.0.attn_gate blk.0.mudd_w1",
    "metis16": "cont_proj depth_mem_q blk.0.ffn_exp_embd",
    "vllm-decision2": "decision.head",
    "zaya1": "blk.0.ffn_router_down blk.0.cca_conv_grp",
}


@pytest.mark.parametrize("arch", SPARED)
def test_recipes_spare_what_llama_quantize_spares(arch, tmp_path):
    model = models.outline(1, arch=arch, kinds=["cont_proj", "decision.head", "ffn_latent_up", "attn_q_a"])
    spared = SPARED["llama"].split() + SPARED[arch].split()
    others = SPARED["zaya1" if arch != "zaya1" else "limite"].split() + ["blk.0.cont_proj", "blk.0.decision.head"]
    model.tensors |= {f"{name}.weight": tensor(np.ones((2, 256))) for name in spared + others}
    for recipe in "Q4_0", "F16":
        types = types_of(model.write(tmp_path / "m.gguf"), recipe)
        assert {types[f"{name}.weight"] for name in spared} == {"F32"}
        assert {types[f"{name}.weight"] for name in others} == {recipe}


def test_recipes_give_some_architectures_more_bits(tmp_path):
    kinds = ["attn_q_a", "ffn_latent_up", "attn_qkv_gate"]
    for arch, expected in (
        ("llama", "Q3_K Q3_K Q5_K"),
        ("glm5-next", "Q8_0 Q3_K Q5_K"),
        ("muse-spark", "Q3_K Q8_0 Q5_K"),
    ):
        model = models.outline(1, arch=arch, kinds=kinds, tied=True)
        model.tensors["per_layer_token_embd.weight"] = model.tensors["token_embd.weight"]
        types = types_of(model.write(tmp_path / "m.gguf"), "q3_k_l")
        assert [types[f"blk.0.{kind}.weight"] for kind in kinds] == expected.split()
        assert types["per_layer_token_embd.weight"] == "Q6_K"


PATTERNS = r"""blk.12.attn_q ^BLK\.1\.ffn_down\.weight$ blk\.(1|12|\d3)\.ffn attn_q|ffn_up\.w|^token attn_qx? attn_z*k
    (attn_z)?attn_v (?:ffn_up|)attn_k blk\.1[0-2]\. blk\.1{2}\. x{0}attn_v (zz){0,1}ffn_g \x61ttn_\x51
    [^.]_v\b [\]|x]?n_k (?!attn_q)attn (?<=attn_)k (?x)ffn_up(?#q) ((f)(f)n_(u|d)) (t)\1n_q
    []a]ttn_q blk\.1+\.ffn_gate\.weightx?$""".split()


def test_patterns_match_as_python_s(tmp_path):
    model = models.outline(14, columns=32)
    source, matrices = model.write(tmp_path / "m.gguf"), [name for name in model.tensors if "norm" not in name]
    for pattern in PATTERNS:
        types = types_of(source, "copy", "--tensor-type", f"{pattern}=q8_0")
        expected = [name for name in matrices if re.search(pattern, name, re.I)]
        assert [name for name in types if types[name] == "Q8_0"] == expected, pattern


@pytest.mark.parametrize(
    ("rule", "message"),
    [("ffn_dwon=q8_0", "matches no"), ("attn_norm=f16", "matches no"), ("ffn", "REGEX=TYPE"), ("(=f16", "regular")]
    + [("ffn=q4_k_m", "not a tensor type"), ("ffn=tq1_0", "not a tensor type")],
)
def test_bad_rules(rule, message, source):
    assert message in refusal("quantize", source, "q4_0", "--tensor-type", rule, status=2)


def test_recipe_files(source, tmp_path):
    recipe = tmp_path / "mix.txt"
    recipe.write_bytes(b"\xef\xbb\xbf# mine\r\n\r\n attn_q = Q8_0 # why\r\nffn_up=q5_1")
    mixed = quantized(source, "q3_k_m", "--recipe", recipe, "--save-recipe", tmp_path / "saved.txt")
    assert [mixed.tensors[f"blk.1.{kind}.weight"].type for kind in ["attn_q", "ffn_up"]] == ["Q8_0", "Q5_1"]
    assert quantized(source, "--recipe", tmp_path / "saved.txt").tensors == mixed.tensors
    recipe.write_text("attn_q=q8_0 ffn_up=q5_1\n")
    assert quantized(source, "q3_k_m", "--tensor-type-file", recipe) == mixed
    recipe.write_bytes(b"# mine\rattn_q=q8_0\r")
    assert "CR alone" in refusal("quantize", source, "q4_0", "--recipe", recipe, status=2)
    recipe.write_text("attn_q=q8_0\nnothing=q5_1\n")
    assert "mix.txt:2:" in refusal("quantize", source, "q4_0", "--recipe", recipe, status=2)
    assert "input" in refusal(
        "quantize", source, tmp_path / "saved.txt", "--recipe", tmp_path / "saved.txt", "--force", status=None
    )


def test_dry_run_shows_fallbacks_and_writes_nothing(tmp_path):
    model = models.outline(1, columns=96)
    model.tensors["blk.0.ffn_down.weight"] = tensor(np.ones((2, 50)))
    listing = ggkit("quantize", model.write(tmp_path / "m.gguf"), "q4_k_s", "--pure", "--dry-run").stdout
    assert re.search(r"^blk.0.attn_q.weight .* F16 +Q5_0 .* fallback: Q4_K", listing, re.M)
    assert re.search(r"^blk.0.ffn_down.weight .* F32 +F16 .* fallback: Q4_K", listing, re.M)
    assert os.listdir(tmp_path) == ["m.gguf"]


def test_quantized_input_is_copied_or_refused(tmp_path):
    source, original = tmp_path / "m.gguf", read_gguf(TINY_MODEL)
    original.write(source)
    assert quantized(source, "q4_0", "--pure", "--leave-output-tensor").tensors == original.tensors
    assert "--allow-requantize" in refusal("quantize", source, "q5_0")
    assert quantized(source, "q5_0", "--allow-requantize").tensors["blk.0.attn_q.weight"].type == "Q5_0"


def test_take(model, source, tmp_path):
    small = quantized(source, "q4_0", "--pure")
    path = small.write(tmp_path / "small.gguf")
    expected = small.tensors | {"output.weight": model.tensors["output.weight"]}
    for base in [], ["q4_0"]:
        assert quantized(path, *base, "--take", f"^output={source}").tensors == expected
    assert (
        quantized(path, "--take", f"^output={source}", "--output-tensor-type", "q8_0").tensors["output.weight"].type
        == "Q8_0"
    )
    assert "no tensor matches" in refusal("quantize", path, "copy", "--take", f"nothing={source}", status=2)
    model.tensors["output.weight"] = model.tensors["token_embd.weight"]
    assert (
        "same model?" in ggkit("quantize", path, "copy", "--take", f"^output={model.write(source)}", "--dry-run").stderr
    )
    models.outline(2, rows=3).write(source)
    assert "output.weight is [256, 3]" in refusal("quantize", path, "copy", "--take", f"^output={source}")


def test_metadata_and_layers(model, source):
    out = quantized(source, "f16", "--override-kv", "general.name=str:Mine", "--prune-layers", "0")
    assert (out.values["general.name"], out.values["llama.block_count"]) == ("Mine", 1)
    kept = {name.replace("blk.1", "blk.0"): t for name, t in model.tensors.items() if "blk.0" not in name}
    assert out.tensors == kept
    assert "below 2" in refusal("quantize", source, "q8_0", "--prune-layers", "0,2", status=2)


def test_keep_split(source, tmp_path):
    ggkit("quantize", source, tmp_path / "a", "f16", "--split-max-size", "12K")
    parts = sorted(tmp_path.glob("a-*"))
    ggkit("quantize", parts[0], tmp_path / "b", "q8_0", "--keep-split")
    assert len(list(tmp_path.glob("b-*"))) == len(parts) > 1
    models.outline(2, tied=True).write(source)
    ggkit("quantize", source, tmp_path / "e", "f16", "--split-max-size", "1K")  # A part for each tensor.
    parts = sorted(tmp_path.glob("e-*"))
    ggkit("quantize", parts[0], tmp_path / "f", "q8_0", "--keep-split", "--untie")
    assert len(list(tmp_path.glob("f-*"))) == len(parts) == 16


@pytest.mark.parametrize(
    "options",
    [
        "--override-kv general.alignment=u32:64",
        "--override-kv split.count=u16:2",
        "--override-kv ggkit.hash.table=u64:1",
        "--band 0",
        "--chunks 3",
        "--prune-layers 0 --prune-layers 1",
        "--keep-split --split-max-size 1M",
        "--threads 2 1",
        "--exclude-weights attn_[qk] --calibrate absent.txt",
    ],
)
def test_options_that_would_be_dropped_are_refused(options, source):
    flag, value = options.split()[:2]
    message = refusal("quantize", source, "q4_0", *options.split(), status=2)
    assert (value.split("=")[0] if "=" in value else flag) in message
    assert os.listdir(source.parent) == [source.name]


def test_idle_options_are_named(model, source, tmp_path):
    imatrix = models.even_importance(model).write(tmp_path / "i.gguf")
    notes = ggkit("quantize", source, tmp_path / "o.gguf", "copy", "--pure", "-c", 64, "--imatrix", imatrix).stderr
    assert all(f"{name} has no effect" in notes for name in ["--pure", "--ctx-size", "i.gguf"])
    assert "quantize.imatrix.file" not in read_gguf(tmp_path / "o.gguf").values
    assert "no weight matrices" in ggkit("quantize", imatrix, "q4_0", "--dry-run").stderr


def adapter_of(factors):
    """From each weight's name to its A and B."""
    adapter = Gguf().set("general.architecture", "llama", "string").set("general.type", "adapter", "string")
    adapter.set("adapter.type", "lora", "string")
    for name, (a, b) in factors.items():
        adapter.tensors |= {f"{name}.lora_a": tensor(a), f"{name}.lora_b": tensor(b)}
    return adapter


def test_lora(model, source, tmp_path):
    random = np.random.RandomState(4)
    left, right = random.normal(size=(2, 3)), random.normal(size=(3, 256))
    adapter = adapter_of({"blk.1.attn_q.weight": (right, left), "token_embd.weight": (left, right.T)})
    adapter.set("adapter.lora.alpha", 6, "f32")
    path = adapter.write(tmp_path / "adapter.gguf")
    merged = quantized(source, "f32", "--lora", f"{path}:0.25", "--lora", path).tensors
    for name, original in model.tensors.items():
        update = 1.25 * 6 / 3 * left @ right if f"{name}.lora_a" in adapter.tensors else 0
        assert np.allclose(floats(merged[name]), floats(original) + update, rtol=0, atol=1e-5)
    assert {t.type for t in quantized(source, "--lora", path).tensors.values() if len(t.shape) == 2} == {"F16"}
    small = quantized(source, "q8_0").write(tmp_path / "small.gguf")
    assert "--allow-requantize" in refusal("quantize", small, "q8_0", "--lora", path)
    adapter.tensors["blk.1.attn_q.weight.lora_a"] = tensor(right[:, :128])
    assert "blk.1.attn_q.weight" in refusal("quantize", source, "f16", "--lora", adapter.write(path))


def test_each_expert_has_its_own_lora(tmp_path):
    model, name = models.outline(1, kinds=["ffn_up_exps"], experts=3, rows=5), "blk.0.ffn_up_exps.weight"
    a, b = np.random.RandomState(4).normal(size=(3, 4, 256)), np.random.RandomState(5).normal(size=(3, 5, 4))
    adapter = adapter_of({name: (a, b)}).write(tmp_path / "adapter.gguf")
    for type, tolerance in ("f32", 1e-5), ("q8_0", 0.1):
        merged = round_trip(model.write(tmp_path / "m.gguf"), type, "--lora", adapter)[name]
        assert np.allclose(merged, floats(model.tensors[name]) + b @ a, rtol=0, atol=tolerance)


ONES = np.ones((1, 256)), np.ones((2, 1))


@pytest.mark.parametrize(
    "setting",
    [
        ("adapter.type", "control_vector", "string"),
        ("adapter.lora.alpha", "16", "string"),
        ("adapter.lora.alpha", np.nan, "f32"),
        ("adapter.alora.invocation_tokens", [5, 6], "u32[]"),
        ("adapter.lora.use_dora", True, "bool"),
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused(setting, source, tmp_path):
    adapter = adapter_of({"blk.0.attn_q.weight": ONES}).set(*setting).write(tmp_path / "adapter.gguf")
    assert setting[0] in refusal("quantize", source, "f16", "--lora", adapter)


def test_merges_that_would_be_wrong_are_refused(model, source, tied, tmp_path):
    def lora(factors):
        return ["f32", "--lora", adapter_of(factors).write(tmp_path / "adapter.gguf")]

    assert "no matrices" in refusal("quantize", source, *lora({}))
    message = refusal("quantize", source, *lora({"blk.0.attn_q.weight": (ONES[0] * np.nan, ONES[1])}))
    assert "adapter.gguf: tensor blk.0.attn_q.weight.lora_a has a NaN" in message
    embedding = lora({"token_embd.weight": (ONES[1], ONES[0].T)})
    assert "--untie" in refusal("quantize", tied, *embedding)
    merged = quantized(tied, *embedding, "--untie").tensors
    assert np.array_equal(floats(merged["token_embd.weight"]), floats(merged["output.weight"]) + 1)
    model.tensors["blk.0.attn_q.scale"] = tensor([2])
    assert "stored scaled" in refusal("quantize", model.write(source), *lora({"blk.0.attn_q.weight": ONES}))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "a NaN"), (-np.inf, "an infinite")])
@pytest.mark.parametrize("type", ["q4_0", "f16"])
def test_a_weight_that_is_not_finite_is_named(type, value, word, model, source):
    weights = np.zeros((300, 256))
    weights[290, 7] = value
    model.tensors["blk.1.ffn_up.weight"] = tensor(weights, "F16")
    message = refusal("quantize", model.write(source), source.with_name("out.gguf"), type)
    assert f"blk.1.ffn_up.weight has {word} weight in row 290, column 7" in message
    assert os.listdir(source.parent) == [source.name]


def with_weight(value, type="F32"):
    weights = np.random.RandomState(7).normal(size=(300, 256)).astype("<f4")
    weights[290, 7] = value
    if type == "BF16":
        return Tensor(type, (256, 300), (weights.view("<u4") >> 16).astype("<u2").tobytes())
    return tensor(weights)


@pytest.mark.parametrize(
    ("stored", "value", "options"),
    [("F32", -1e9, [type, "--pure"]) for type in models.BLOCK_TYPES]
    + [("BF16", 2**17, ["q4_k_m"]), ("BF16", 2**16, ["f16"]), ("F32", 3.4e38, ["bf16"])]
    + [("F32", 65505, ["copy", "--tensor-type", "ffn_up=f16"]), ("F32", 1e6, ["q4_0", "--prune-layers", "0"])],
)
def test_a_tensor_out_of_range_keeps_its_type(stored, value, options, model, source):
    name = "blk.0.ffn_up.weight" if "--prune-layers" in options else "blk.1.ffn_up.weight"
    ordinary, out = quantized(source, *options).tensors, source.with_name("kept.gguf")
    huge = model.tensors["blk.1.ffn_up.weight"] = with_weight(value, stored)
    dry = json.loads(ggkit("quantize", model.write(source), *options, "--dry-run", "--json").stdout)
    run = ggkit("quantize", source, out, *options, "--json", "--save-recipe", source.with_name("recipe"))
    report = json.loads(run.stdout)
    assert read_gguf(out).tensors == ordinary | {name: huge} and run.stderr.count(f"{name} stays {stored}") == 1
    assert report["bytes"] == dry["bytes"] == out.stat().st_size
    for entries in dry["tensors"], report["tensors"]:
        found = {entry["name"]: entry["out_of_range"] for entry in entries if "out_of_range" in entry}
        assert found == {name: pytest.approx(abs(value))}
    assert f"ffn_up\\.weight$={stored}" in source.with_name("recipe").read_text()
    assert sorted(os.listdir(source.parent)) == ["kept.gguf", source.name, "out.gguf", "recipe"]


@pytest.mark.parametrize("type", [*models.BLOCK_TYPES, "F16"])
def test_weights_at_the_edge_of_the_range_are_held(type, model, source):
    weights = np.random.RandomState(8).choice([-65504, 0, 65504], (8, 256))
    model.tensors["blk.1.ffn_up.weight"] = tensor(weights)
    assert types_of(model.write(source), type, "--pure")["blk.1.ffn_up.weight"] == type
    error = round_trip(source, type, "--pure")["blk.1.ffn_up.weight"] - weights
    assert np.abs(error).max() < 65504 * (0.5 if type in ["Q2_K", "Q3_K"] else 0.15)


def test_a_merge_out_of_range_is_kept_in_f32(model, source, tmp_path):
    name = "blk.0.attn_q.weight"
    adapter = adapter_of({name: ONES}).write(tmp_path / "adapter.gguf")
    merged = quantized(source, "--lora", f"{adapter}:1e5").tensors[name]
    assert np.array_equal(floats(merged), floats(model.tensors[name]).astype("<f4") + np.float32(1e5))


def test_a_nan_after_a_weight_out_of_range_is_still_refused(model, source):
    model.tensors |= {"blk.0.ffn_up.weight": with_weight(1e9), "blk.1.ffn_up.weight": with_weight(np.nan)}
    for options in [], ["--dry-run"]:
        assert "blk.1.ffn_up.weight has a NaN" in refusal("quantize", model.write(source), "q4_0", *options)
    assert os.listdir(source.parent) == [source.name]


def test_take_tells_close_relatives_apart(model, source, tmp_path):
    model.tensors["output_norm.weight"] = tensor(np.ones(256))
    command = ["quantize", model.write(source), "copy", "--dry-run", "--take"]
    assert "same model?" not in ggkit(*command, f"^output={source}").stderr
    model.tensors["output_norm.weight"] = tensor(np.full(256, 1.05))
    assert "same model?" in ggkit(*command, f"^output.weight={model.write(tmp_path / 'other.gguf')}").stderr


def test_the_input_is_never_the_output(source):
    before = source.read_bytes()
    os.symlink(source, source.with_name("soft"))
    os.link(source, source.with_name("hard"))
    for out in source, source.with_name("soft"), source.with_name("hard"):
        assert "input" in refusal("quantize", source, out, "q4_0", "--force", status=None)
    assert source.read_bytes() == before


def test_both_of_llama_imatrix_s_formats(tmp_path):
    source = quantized(read_gguf(TINY_MODEL).write(tmp_path / "m.gguf"), "f16").write(tmp_path / "f16.gguf")
    name = "blk.0.attn_q.weight"
    importance, weights = floats(read_gguf(FIXTURES / "imatrix.gguf").tensors[f"{name}.in_sum2"]), decoded(source)[name]
    costs = []
    for options in [], ["--imatrix", FIXTURES / "imatrix.gguf"], ["--imatrix", FIXTURES / "imatrix.dat"]:
        costs.append(((round_trip(source, "iq4_nl", *options)[name] - weights) ** 2 * importance).sum())
    assert costs[1] < costs[0] and costs[2] == pytest.approx(costs[1], rel=1e-4)
    values = quantized(source, "q4_0", "--imatrix", FIXTURES / "imatrix.dat").values
    assert (values["quantize.imatrix.file"], values["quantize.imatrix.dataset"]) == ("imatrix.dat", "LICENSE")


def test_each_expert_has_its_own_importance(tmp_path):
    model, name = models.outline(1, kinds=["ffn_up_exps"], experts=2, rows=5), "blk.0.ffn_up_exps.weight"
    sums = np.ones((2, 256))
    sums[0, ::32] = sums[1, 1::32] = 1e4
    imatrix = models.importance_matrix({name: sums}).write(tmp_path / "i.gguf")
    values = round_trip(model.write(tmp_path / "m.gguf"), "q5_1", "--imatrix", imatrix)[name]
    error = np.abs(values - floats(model.tensors[name]))
    for expert in 0, 1:
        assert error[expert, :, expert::32].mean() < error[expert, :, 1 - expert :: 32].mean() / 5


def test_imatrix_coverage(model, source, tmp_path):
    path, name = tmp_path / "i.gguf", "blk.0.attn_q.weight"
    command = ["quantize", source, "q4_1", "--imatrix", path, "--dry-run"]
    models.importance_matrix({name: np.arange(256)}).write(path)
    assert "no data for 13 of" in ggkit(*command).stderr
    for sums, message in [
        ({name: np.ones(128)}, f"128 values for {name}"),
        ({"other.weight": np.ones(256)}, "covers no tensor"),
        ({name: np.full(256, np.nan)}, "NaN"),
    ]:
        models.importance_matrix(sums).write(path)
        assert message in refusal(*command)
    for content in b"", b"some text, not a matrix", (FIXTURES / "imatrix.dat").read_bytes()[:999], source.read_bytes():
        path.write_bytes(content)
        assert "not an importance matrix" in refusal(*command)

    models.even_importance(model).write(path)
    plain, weighted = quantized(source, "q4_1").tensors, quantized(source, "q4_1", "--imatrix", path).tensors
    assert plain[name] != weighted[name]
    for flag, named, others in ("--include-weights", weighted, plain), ("--exclude-weights", plain, weighted):
        out = quantized(source, "q4_1", "--imatrix", path, flag, "attn_q").tensors
        assert out == {key: (named if "attn_q" in key else others)[key] for key in out}


def test_a_tensor_without_importances_gets_a_safer_type(tmp_path):
    model = models.outline(8, kinds=["attn_q", "ffn_down", "ffn_up_exps"], experts=20)
    source, imatrix = model.write(tmp_path / "m.gguf"), models.even_importance(model)
    full = imatrix.write(tmp_path / "full.gguf")
    for name in "token_embd", "output", "blk.0.attn_q", "blk.0.ffn_down":
        del imatrix.tensors[f"{name}.weight.in_sum2"], imatrix.tensors[f"{name}.weight.counts"]
    imatrix.tensors["blk.1.attn_q.weight.counts"] = tensor([[0]])
    for layer, unseen in (2, 1), (3, 2):
        imatrix.tensors[f"blk.{layer}.ffn_up_exps.weight.in_sum2"] = tensor(np.ones((20, 256)) * (np.c_[:20] >= unseen))
    gaps = imatrix.write(tmp_path / "gaps.gguf")

    def changes(*options):
        usual, types = (types_of(source, *options, "--imatrix", path) for path in (full, gaps))
        return {name.removesuffix(".weight"): types[name] for name in types if types[name] != usual[name]}

    coarse = dict.fromkeys(["blk.0.attn_q", "blk.1.attn_q", "blk.3.ffn_up_exps"], "Q3_K")
    assert changes("q2_k_s") == changes("q2_k") == coarse
    assert changes("q2_k_s", "--pure") == coarse | {"blk.0.ffn_down": "Q3_K"}
    assert changes("iq4_xs") == {"blk.0.ffn_down": "Q5_K"}
    assert changes("q4_0") == {"blk.0.ffn_down": "Q4_0"}
    assert changes("q4_k_m") == changes("q2_k", "--pure") == changes("q2_k_s", "--tensor-type", "blk=q2_k") == {}
    assert types_of(source, "q2_k_s", "--imatrix", full, "--exclude-weights", "attn_q")["blk.5.attn_q.weight"] == "Q3_K"


def test_no_part_of_an_importance_matrix_is_dropped_in_silence(model, source, tmp_path):
    def command(parts, *keys):
        imatrix = models.even_importance(model)
        imatrix.tensors |= {name: tensor(np.ones(count)) for name, count in parts.items()}
        for key in keys:
            imatrix.set(*key)
        return ["quantize", source, "q4_0", "--dry-run", "--imatrix", imatrix.write(tmp_path / "i.gguf")]

    assert "a layer that" in refusal(*command({"blk.2.attn_q.weight.in_sum2": 256, "blk.2.attn_q.weight.counts": 1}))
    assert "such as blk.1.x" in ggkit(*command({"blk.1.x.in_sum2": 256, "blk.1.x.counts": 1})).stderr
    assert "lacks its sums" in refusal(*command({"blk.1.x.counts": 1}))
    assert "ggkit.imatrix.band" in refusal(*command({"output.weight.in_prod": 256 * 257 // 2}))
    keys = ("ggkit.imatrix.band", 256, "u32"), ("ggkit.imatrix.same_input.output.weight", "absent", "string")
    assert "not there" in refusal(*command({}, *keys))


@pytest.mark.parametrize("part", ["weight", "bias"])
def test_the_last_norm_stands_in_for_the_output_s_importances(part, tmp_path):
    model, name = models.outline(1, tied=True, rows=64), "token_embd.weight"
    layers = models.importance_matrix({"blk.0.attn_q.weight": np.ones(256)}).write(tmp_path / "i.gguf")

    def error(*options):
        values = round_trip(model.write(tmp_path / "m.gguf"), "q4_k_m", *options)[name]
        return ((values - floats(model.tensors[name]))[:, ::64] ** 2).sum()

    blind, measured = error(), models.even_importance(model).write(tmp_path / "even.gguf")
    as_measured = error("--imatrix", measured)
    model.tensors[f"output_norm.{part}"] = tensor(np.where(np.arange(256) % 64, 1, 15))
    assert error() == error("--imatrix", layers) < blind / 4
    assert error("--imatrix", measured) == as_measured


def correlated(tmp_path, tokens, columns=768, band=512, first=None):
    """A matrix, calibration inputs that have a few strong directions, and more such inputs to judge with."""
    random, name = np.random.RandomState(5), "blk.0.attn_q.weight"
    mixing = random.normal(size=(24, columns)) * random.lognormal(0, 0.5, columns)
    seen, unseen = (random.normal(size=(n, 24)) @ mixing + random.normal(size=(n, columns)) for n in (tokens, 512))
    if first is not None:
        seen[0] = first
    products = seen.T @ seen
    imatrix = models.importance_matrix({name: products.diagonal()}, tokens).set("ggkit.imatrix.band", band, "u32")
    plain = imatrix.write(tmp_path / "plain.gguf")
    imatrix.tensors[f"{name}.in_prod"] = tensor(
        np.concatenate([products[i, i - i % band : i + 1] for i in range(columns)])
    )
    model = models.outline(1, columns=columns, kinds=["attn_q"], rows=19)
    source = model.write(tmp_path / "m.gguf")

    def output_error(type, path, inputs):
        error = round_trip(source, type, "--pure", "--imatrix", path)[name] - floats(model.tensors[name])
        return ((error @ inputs.T) ** 2).sum()

    def ratio(type, inputs=unseen):
        return output_error(type, imatrix.write(tmp_path / "full.gguf"), inputs) / output_error(type, plain, inputs)

    return imatrix, ratio


def test_correlations_lower_the_output_error(tmp_path):
    _, ratio = correlated(tmp_path, 6000)
    for type in models.BLOCK_TYPES:
        assert ratio(type) < 0.6, type


def test_the_first_token_is_spared(tmp_path):
    imatrix, ratio = correlated(tmp_path, 6000)
    first, name = np.random.RandomState(6).normal(size=768) * 5, "blk.0.attn_q.weight.in_first"
    assert ratio("q4_0", first) > 0.5  # It is unlike the other tokens.
    imatrix.tensors[name] = tensor(first)
    assert ratio("q4_0", first) < 0.1 and ratio("q4_0") < 0.6
    for damage in 1e30, np.inf, np.nan:
        imatrix.tensors[name] = tensor(np.full(768, damage))
        assert ratio("q4_0") == 1
    imatrix.tensors[name] = tensor(first[1:])
    flags = ["--imatrix", imatrix.write(tmp_path / "short.gguf")]
    assert "wrong size" in refusal("quantize", tmp_path / "m.gguf", tmp_path / "refused.gguf", "q4_0", *flags)


def test_huge_values_in_the_first_token_do_not_pass_for_damage(tmp_path):
    first = np.ones(768)
    first[[3, 100, 101, 600, 601, 700]] = 5000
    imatrix, ratio = correlated(tmp_path, 6000, first=first)
    imatrix.tensors["blk.0.attn_q.weight.in_first"] = tensor(first)
    assert ratio("q4_1") < 0.8


def test_poor_correlations_do_no_harm(tmp_path):
    assert correlated(tmp_path, 16)[1]("q4_k") == 1
    imatrix, ratio = correlated(tmp_path, 300)  # Fewer tokens than columns: a singular matrix.
    assert ratio("q4_k") < 1
    products = imatrix.tensors["blk.0.attn_q.weight.in_prod"]
    for damage in 1e30, np.nan:
        products.data = np.full(products.shape, damage, "<f4").tobytes()
        assert ratio("q4_k") == 1


@pytest.mark.parametrize("recipe", models.RECIPES)
def test_llama_cpp_gives_the_same_perplexity(recipe, shared, llama, tmp_path):
    source, out = shared / "corpus" / "llama" / "wide-ggjt3-q4_0-hf.bin", tmp_path / "out.gguf"
    text, size = shared / "corpus" / "eval.txt", ["-c", "256", "-t", "1"]
    calibration = ["--calibrate", text, "--chunks", 4] if recipe in models.CALIBRATED_RECIPES else []
    ggkit("quantize", source, out, recipe, "--allow-requantize", *calibration, *size)
    options = ["-m", out, "-f", text, "--chunks", "12", *size]
    ours = re.search(r"\[12\]([\d.]+)", ggkit("perplexity", *options).stdout)
    assert float(ours[1]) == pytest.approx(llama_perplexity(llama, *options), rel=0.002)
