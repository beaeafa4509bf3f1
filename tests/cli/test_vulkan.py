"""The Vulkan plug-in on Mesa's software device, under the validation layers and tests/mocks/vulkan_spy.c."""

import json
import re
import subprocess

import numpy as np
import pytest
from support import BUILD, DATA, ROOT, TINY_MODEL, Gguf, Tensor, ggkit, read_gguf, refusal

PLUGIN = BUILD / "ggkit-vulkan.so"
SPY = BUILD / "tests" / "vulkan-spy.so"
TEXT = ROOT / "LICENSE"

# Vulkan's own minimums, and buffers just large enough for the longest rows of the self-test.
PHONE = "threads=128,shared=16K,buffer=768K,work=4M,unified=0"
# Here every matrix, cache and batch of the tiny model takes several buffers.
CRAMPED = PHONE + ",buffer=16K"

ENVIRONMENT = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT:"
    "VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT",
    "XDG_CACHE_HOME": str(BUILD / "tests" / "cache"),
    "GGKIT_VULKAN_LIMITS": "",
    "ASAN_OPTIONS": "verify_asan_link_order=0:symbolize=0",
    "LSAN_OPTIONS": f"print_suppressions=0:suppressions='{DATA / 'vulkan' / 'leaks.supp'}'",
}
NO_LAYERS = {"VK_INSTANCE_LAYERS": ""}
LAYER_MESSAGE = re.compile(r"Validation (Error|Warning|Performance)|VUID-|SYNC-HAZARD")


@pytest.fixture(scope="module")
def device():
    if not (PLUGIN.exists() and SPY.exists()):
        pytest.skip("the Vulkan plug-in is not built, or this is not Linux")
    found = re.search(r"^(vulkan\d+) +llvmpipe", ggkit("selftest", "--list-devices", env=ENVIRONMENT).stdout, re.M)
    if not found:
        pytest.skip("Mesa's software Vulkan device is not installed")
    return found[1]


@pytest.fixture(scope="module")
def spy(device):
    """Runs a command on the device. The result's `counts` are what the spy saw."""

    def run(*args, limits="", status=0, silent=True, **env):
        env = {**ENVIRONMENT, "LD_PRELOAD": SPY, "GGKIT_VULKAN_LIMITS": limits, **env}
        result = ggkit(*args, "--device", device, "-t", 1, status=status, env={k: str(v) for k, v in env.items()})
        assert not (silent and LAYER_MESSAGE.search(result.stdout + result.stderr)), result.stdout + result.stderr
        result.counts = {name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", result.stderr.split("spy:")[-1])}
        assert result.counts["live"] == result.counts["still_open"] == 0
        return result

    return run


def scoring(model=TINY_MODEL, context=64):
    return "perplexity", "-m", model, "-f", TEXT, "-c", context, "--chunks", 1


def generating(tokens):
    return "run", TINY_MODEL, "KING RICHARD", "-n", tokens, "-c", 256, "--temp", 0, "--ignore-eos"


def perplexity(result):
    return float(re.search(r"Final estimate: PPL = ([0-9.]+)", result.stdout)[1])


def reference(*args):
    return ggkit(*args, "--device", "scalar", "-t", 1)


def test_exports_one_symbol(device):
    symbols = subprocess.run(["nm", "-D", "--defined-only", PLUGIN], capture_output=True, text=True, check=True)
    assert [line.split()[-1] for line in symbols.stdout.splitlines()] == ["gk_plugin_backend"]


def test_no_array_is_sized_by_a_specialization_constant(device):
    """Metal cannot do that, so MoltenVK would refuse the shader or keep the default size. It has no cooperative
    matrices."""
    op_type_array, op_constant = 28, 43
    shaders = re.findall(r"(\w+)_code\[\] = \{(.*?)\}", (BUILD / "ggkit-shaders.h").read_text(), re.S)
    assert shaders
    for name, text in shaders:
        if name.endswith("_cooperative"):
            continue
        words, at = [int(word, 16) for word in re.findall(r"0x\w+", text)], 5
        constants = set()
        while at < len(words):
            length, op = divmod(words[at], 1 << 16)
            if op == op_constant:
                constants.add(words[at + 2])
            assert op != op_type_array or words[at + 3] in constants, name
            at += length


def test_validation_layers_are_listening(spy):
    result = spy(*generating(1), silent=False, SPY_NO_BARRIERS=1)
    assert "SYNC-HAZARD" in result.stdout + result.stderr, "install Vulkan's validation layers"


# The whole self-test takes the software device minutes to compile. The embeddings reach every type's decoder.
NATIVE_CASES = ["embedding with", "Q5_K: batch", "BF16: LayerNorm", "a gate in Q4_K", "routing", "recurrence"]
NATIVE_CASES += ["round its ring", "q8_0 cache", "attention: several"]
PHONE_CASES = ["IQ3_S: batch", "in a group of 19", "heads of 576"]


@pytest.mark.parametrize(
    "cases, limits",
    [pytest.param(cases, "", id=cases) for cases in NATIVE_CASES]
    + [pytest.param(cases, PHONE, id="phone, " + cases) for cases in PHONE_CASES],
)
def test_selftest(spy, cases, limits):
    assert "passed" in spy("selftest", "--only", cases, limits=limits).stdout


@pytest.mark.parametrize("cases, buffer", [("a gate in MXFP4", "16K"), ("groups of 2", "64K"), ("scoring", "16K")])
def test_selftest_with_every_table_split(spy, cases, buffer):
    assert "passed" in spy("selftest", "--only", cases, limits=f"{PHONE},buffer={buffer},work=16K").stdout


def test_selftest_names_the_step_that_goes_wrong(spy):
    # The first dispatches embed, norm, multiply, append and attend.
    result = spy("selftest", "-m", TINY_MODEL, "--only", " steps on ", status=1, **NO_LAYERS, SPY_SKIP=5)
    assert "step 2 (attention of layer 0)" in result.stdout


def test_software_device_is_used_only_when_named(device):
    assert f"device:  {device} " not in ggkit(*scoring(), "-ngl", 99, "-t", 1, env=ENVIRONMENT).stderr


def test_unified_memory_takes_weights_without_a_copy(spy):
    result = spy(*scoring())
    assert perplexity(result) == pytest.approx(perplexity(reference(*scoring())), rel=1e-3)
    # Nor do logits come back. Only tokens and positions are copied, once for the layers and once for the logits.
    assert result.counts["copied"] <= 2 * 64 * 8


def test_small_buffers_and_staging(spy):
    result = spy(*scoring(), limits=CRAMPED)
    assert perplexity(result) == pytest.approx(perplexity(reference(*scoring())), rel=1e-3)
    assert result.counts["largest"] <= 16 << 10
    assert result.counts["copied"] > sum(len(tensor.data) for tensor in read_gguf(TINY_MODEL).tensors.values())
    multiplications = 64 * 400_000
    assert result.counts["submissions"] > multiplications / (4 << 20)


def test_partial_offload(spy):
    result = spy(*scoring(), "-ngl", 1)
    assert "1 of 2 layers" in result.stderr
    assert perplexity(result) == pytest.approx(perplexity(reference(*scoring())), rel=1e-2)


def test_generation_replays_its_commands(spy):
    tokens = 140  # Past two tiles of keys, so that attention splits the context.
    result = spy(*generating(tokens))
    assert result.stdout == reference(*generating(tokens)).stdout
    assert result.counts["submissions"] - result.counts["recordings"] >= tokens - 5
    # Logits come back with their batch, and a layer takes five dispatches.
    assert result.counts["submissions"] <= tokens + 2
    few = spy(*generating(2), **NO_LAYERS).counts["dispatches"] - spy(*generating(1), **NO_LAYERS).counts["dispatches"]
    assert few == 2 + 2 * 5


def test_cooperative_matrices_agree_with_plain_arithmetic(spy):
    result, plain = spy(*scoring()), spy(*scoring(), limits="matrices=0,dot=0")
    assert plain.counts["cooperative"] == 0
    if not result.counts["cooperative"]:
        pytest.skip("glslc, the Vulkan headers or Mesa is older than cooperative matrices")
    assert perplexity(result) == pytest.approx(perplexity(plain), rel=1e-3)


def test_listing_opens_no_device(spy):
    assert spy("selftest", "--list-devices").counts["opened"] == 0


@pytest.fixture
def phi2_q4_k_m(tmp_path):
    """1280 is the least width that has both whole heads of 80 and whole K-quant blocks."""
    tiny, model, random = read_gguf(TINY_MODEL), Gguf(), np.random.default_rng(2)
    model.set("general.architecture", "phi2", "string").set("phi2.attention.layer_norm_epsilon", 1e-5, "f32")
    width, ffn, vocab = 1280, 256, len(tiny.values["tokenizer.ggml.tokens"])
    sizes = {"context_length": 64, "embedding_length": width, "feed_forward_length": ffn, "block_count": 1}
    for key, value in {**sizes, "attention.head_count": 16, "rope.dimension_count": 32}.items():
        model.set("phi2." + key, value, "u32")
    for key in tiny.values:
        if key.startswith("tokenizer."):
            model.set(key, tiny.values[key], tiny.types[key])
    shapes = {"token_embd": (width, vocab), "output_norm": (width,), "output": (width, vocab)}
    layer = {"attn_norm": (width,), "attn_qkv": (width, 3 * width), "attn_output": (width, width)}
    layer |= {"ffn_up": (width, ffn), "ffn_down": (ffn, width)}
    for name, shape in (shapes | {"blk.0." + name: shape for name, shape in layer.items()}).items():
        weights = random.standard_normal(shape, np.float32) / shape[0] ** 0.5 + (len(shape) == 1)
        model.tensors[name + ".weight"] = Tensor("F32", shape, weights.astype("<f4").tobytes())
        if name != "token_embd":
            model.tensors[name + ".bias"] = Tensor("F32", shape[-1:], random.random(shape[-1], np.float32).tobytes())
    ggkit("quantize", model.write(tmp_path / "f32.gguf"), tmp_path / "phi2.gguf", "Q4_K_M", "-t", 1)
    return tmp_path / "phi2.gguf"


def test_phi2_on_a_phone(spy, phi2_q4_k_m):
    assert {"Q4_K", "Q6_K"} <= {tensor.type for tensor in read_gguf(phi2_q4_k_m).tensors.values()}
    assert "passed" in spy("selftest", "-m", phi2_q4_k_m, "--only", " steps on ", limits=PHONE).stdout
    args = scoring(phi2_q4_k_m, 32)
    on_cpu = ggkit(*args, "--device", "cpu", "-t", 1)
    assert perplexity(spy(*args, limits=PHONE)) == pytest.approx(perplexity(on_cpu), rel=1e-2)


@pytest.mark.parametrize("fault", ["SPY_LOSE", "SPY_DROP"])
def test_lost_device_is_an_error_and_never_wrong_text(spy, fault):
    whole = spy(*generating(4), **NO_LAYERS)
    last = whole.counts["submissions"]
    # While clearing the buffers, in the prompt, and in replayed tokens.
    for submission in 1, 2, last - 1, last:
        result = spy(*generating(4), status=1, **NO_LAYERS, **{fault: submission})
        assert "the device was lost" in result.stderr
        assert whole.stdout.startswith(result.stdout.rstrip("\n")) and result.stdout != whole.stdout


def test_lost_device_gives_no_perplexity(spy):
    result = spy(*scoring(), status=1, **NO_LAYERS, SPY_DROP=2)
    assert "the device was lost" in result.stderr and "PPL" not in result.stdout


def test_every_device_allocation_may_fail(spy):
    for allocation in range(spy(*generating(1), limits="unified=0", **NO_LAYERS).counts["allocations"]):
        result = spy(*generating(1), limits="unified=0", status=1, **NO_LAYERS, SPY_NO_MEMORY=allocation + 1)
        assert "out of memory; lower -ngl" in result.stderr


def test_too_little_memory_is_reported_before_loading(spy):
    limits = CRAMPED + ",memory=750K"
    result = spy(*scoring(), limits=limits, status=1)
    assert result.counts["allocations"] == 0
    assert "-ngl 1," in result.stderr
    staging_buffers = 6 * (16 << 10)
    assert spy(*scoring(), "-ngl", 1, limits=limits).counts["allocated"] <= (750 << 10) + staging_buffers


@pytest.mark.parametrize(
    "context, limits, message", [(512, CRAMPED, "one head's cache at this length needs"), (65537, "", "at most 65536")]
)
def test_too_long_a_context_is_refused(spy, context, limits, message):
    assert message in spy(*generating(1), "-c", context, limits=limits, status=1, **NO_LAYERS).stderr


def test_pipeline_cache_is_kept_and_damage_is_ignored(spy, tmp_path):
    def bytes_given_to_the_driver():
        env = {"XDG_CACHE_HOME": tmp_path / "new", "MESA_SHADER_CACHE_DIR": ENVIRONMENT["XDG_CACHE_HOME"]}
        return spy(*generating(1), **NO_LAYERS, **env).counts["cached"]

    assert bytes_given_to_the_driver() == 0
    assert bytes_given_to_the_driver() > 0
    (file,) = (tmp_path / "new" / "ggkit").iterdir()
    good = file.read_bytes()
    file.write_bytes(bytes([good[0] ^ 1]) + good[1:])
    assert bytes_given_to_the_driver() == 0
    assert file.read_bytes() == good


@pytest.mark.parametrize("limits", ["threads=64", "buffer=", "buffer=1Mb", "work=nan", "colour=3"])
def test_senseless_limits_are_refused(device, limits):
    env = {**ENVIRONMENT, "GGKIT_VULKAN_LIMITS": limits}
    assert "GGKIT_VULKAN_LIMITS" in refusal(*scoring(), "--device", device, env=env)


def test_missing_driver_is_a_clear_message(device, tmp_path):
    env = {"VK_ICD_FILENAMES": str(tmp_path / "none.json"), "VK_DRIVER_FILES": str(tmp_path / "none.json")}
    assert "no Vulkan driver" in refusal(*scoring(), "--device", device, env=env)


def corpus_scoring(shared, tmp_path, file):
    ggkit("migrate", shared / "corpus" / file, tmp_path / "model.gguf")
    return "perplexity", "-m", tmp_path / "model.gguf", "-f", shared / "corpus" / "eval.txt", "-c", 256


@pytest.mark.parametrize(
    "file, limits", [("llama/wide-ggjt3-q3_k_l.bin", ""), ("families/mpt-clip-qv2-q5_0.bin", PHONE)]
)
def test_start_of_corpus(spy, shared, tmp_path, file, limits):
    args = *corpus_scoring(shared, tmp_path, file), "--chunks", 1
    assert perplexity(spy(*args, limits=limits)) == pytest.approx(perplexity(reference(*args)), rel=1e-3)


@pytest.mark.parametrize("name, layers, limits", [("qwen35moe", 99, PHONE + ",buffer=64K"), ("gemma3", 3, "")])
def test_known_answer(spy, shared, name, layers, limits):
    """As check-zoo does, but that would hide the layers' messages. The answer is from transformers."""
    entry = json.loads((shared / "zoo" / "manifest.json").read_text())["models"][name]
    text = "-f", shared / "corpus" / "eval.txt", "-c", 256, "--chunks", 4
    result = spy("perplexity", "-m", shared / "zoo" / entry["gguf"], *text, "-ngl", layers, limits=limits)
    assert perplexity(result) == pytest.approx(entry["transformers"]["perplexity"], rel=0.002)
