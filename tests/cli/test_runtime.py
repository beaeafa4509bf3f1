"""Loading, devices, offload and the self-test. tests/mocks/mock_gpu.c stands in for a GPU."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import BUILD, DATA, GGKIT, ROOT, TINY_MODEL, Tensor, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
SCORE = ["-f", TEXT, "-c", 32, "--chunks", 2, "-t", 1, "--json"]
BRIEF = ["-p", 2, "-n", 0, "-r", 1, "-t", 1]


def perplexity(model, *flags):
    return json.loads(ggkit("perplexity", model, *SCORE, *flags).stdout)["perplexity"]


class Install:
    """A copy of the program with no plug-ins but the stand-in, if that."""

    def __init__(self, folder, plugin_folder=None):
        self.program = folder / "bin" / "ggkit"
        self.program.parent.mkdir(parents=True)
        shutil.copy(GGKIT, self.program)
        if plugin_folder:
            (folder / plugin_folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(BUILD / "tests" / "mock_gpu.so", folder / plugin_folder / "ggkit-cuda.so")

    def __call__(self, *args, status=0, cwd=None, **mock):
        env = os.environ | {f"MOCK_{name.upper()}": str(value) for name, value in mock.items()}
        result = subprocess.run([self.program, *map(str, args)], capture_output=True, text=True, env=env, cwd=cwd)
        assert result.returncode == status, result.stdout + result.stderr
        return result


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return Install(tmp_path_factory.mktemp("with a gpu"), "lib/ggkit")


def test_summary_is_short_and_verbose_adds_the_metadata():
    summary = ggkit("perplexity", TINY_MODEL, *SCORE).stderr
    assert re.match(r"model: +gqa-q4_0.gguf: llama, 0.574M parameters, Q4_0.*\ndevice: +cpu .*\nmemory: ", summary)
    assert "8.00 KiB of cache for 32 tokens" in summary  # 2 layers * 2 * 32 values * 2 bytes * 32.
    assert "llama.block_count" in ggkit("perplexity", TINY_MODEL, *SCORE, "--verbose").stderr


def test_a_split_model_loads_like_a_whole_one(tmp_path):
    ggkit("quantize", TINY_MODEL, tmp_path / "part.gguf", "COPY", "--split-max-size", "150K")
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 1
    assert perplexity(parts[0]) == perplexity(parts[0], "--no-mmap") == perplexity(TINY_MODEL)


def test_rope_flags_equal_the_keys(tmp_path):
    model = read_gguf(TINY_MODEL).set("llama.rope.freq_base", 500.0, "f32")
    model.set("llama.rope.scaling.type", "linear", "string").set("llama.rope.scaling.factor", 4.0, "f32")
    changed = perplexity(model.write(tmp_path / "rope.gguf"))
    assert changed == perplexity(TINY_MODEL, "--rope-freq-base", 500, "--rope_freq_scale", 0.25)
    assert changed != perplexity(TINY_MODEL, "--rope-freq-base", 500) != perplexity(TINY_MODEL)


@pytest.mark.parametrize("form", [{"version": 1}, {"version": 2}, {"order": ">"}])
def test_only_canonical_files_run(tmp_path, form):
    assert "ggkit migrate" in refusal("bench", read_gguf(TINY_MODEL).write(tmp_path / "old.gguf", **form))


def test_a_type_without_kernels_is_named(tmp_path):
    model = read_gguf(TINY_MODEL)
    shape = model.tensors["blk.1.attn_q.weight"].shape
    model.tensors["blk.1.attn_q.weight"] = Tensor("I32", shape, bytes(4 * shape[0] * shape[1]))
    assert "blk.1.attn_q.weight has type I32" in refusal("bench", model.write(tmp_path / "m.gguf"))


def test_a_nan_is_an_error_and_not_a_result(tmp_path):
    model = read_gguf(TINY_MODEL)
    norm = model.tensors["blk.0.ffn_norm.weight"]
    norm.data = np.float32("nan").tobytes() + norm.data[4:]
    path = model.write(tmp_path / "nan.gguf")
    for device in "cpu", "scalar":
        assert "not a number" in refusal("perplexity", path, *SCORE, "--device", device)
        assert "not a number" in refusal("bench", path, *BRIEF, "--json", "--device", device)


def test_a_very_long_context_is_not_the_default_and_is_refused_with_one_that_fits(tmp_path):
    model = read_gguf(TINY_MODEL).set("llama.context_length", 2**31 - 1)
    # Enough layers that no machine has room.
    for layer in range(2, 100):
        for name in [name for name in model.tensors if name.startswith("blk.1.")]:
            model.tensors[name.replace("blk.1.", f"blk.{layer}.")] = model.tensors[name]
    path = model.set("llama.block_count", 100).write(tmp_path / "long.gguf")
    assert "for 4096 tokens" in ggkit("run", path, "a", "-n", 1, "-t", 1).stderr
    fits = int(re.search(r"does not fit in memory on cpu; -c (\d+) would", refusal("run", path, "a", "-c", 0))[1])
    assert 4096 < fits < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (100 * 128)


def test_learned_positions_bound_the_context(tmp_path):
    ggkit("convert", DATA / "convert" / "models" / "gpt2", path := tmp_path / "gpt2.gguf")
    positions = read_gguf(path).values["gpt2.context_length"]
    assert f"only {positions} positions" in ggkit("run", path, "a", "-n", 1, "-c", positions + 1).stderr
    assert f"only {positions} positions" in refusal("bench", path, "-p", positions + 1, "--json")


def test_unknown_device():
    assert "--list-devices" in refusal("bench", TINY_MODEL, "--device", "tpu", status=2)


def test_a_plugin_in_the_working_directory_is_not_loaded(tmp_path):
    plain = Install(tmp_path, "elsewhere")
    result = plain("bench", TINY_MODEL, *BRIEF, "-ngl", 99, cwd=tmp_path / "elsewhere")
    assert re.search(r"no usable GPU .*; running on the CPU\n", result.stderr)
    assert "not installed" in plain("bench", TINY_MODEL, "--device", "cuda0", status=1).stderr


def test_a_plugin_beside_the_program_is_found(tmp_path):
    install = Install(tmp_path, "bin")
    listed = install("bench", "--list-devices").stdout
    assert [line.split()[0] for line in listed.splitlines()] == ["cpu", "scalar", "cuda0"]
    assert "cuda" in install("--version").stdout


@pytest.mark.parametrize(("fault", "reason"), [("software", "used only when named"), ("abi", "not from this version")])
def test_unfit_gpus_are_passed_over(gpu, fault, reason):
    assert re.search(f"{reason}.*running on the CPU", gpu("bench", TINY_MODEL, *BRIEF, "-ngl", 1, fault=fault).stderr)


@pytest.mark.parametrize(
    ("flags", "placement"),
    [
        (["-ngl", 1], r"cuda0 .*, 1 of 2 layers; the rest"),
        (["-ngl", 1, "--no-mmap", "-b", 5], r"cuda0 .*, 1 of 2 layers"),
        (["-ngl", 99], r"cuda0 .*, 2 of 2 layers\n"),
        (["--device", "CUDA0"], r"cuda0 .*, 2 of 2 layers\n"),
        (["--device", "cuda", "-ngl", 0], "cpu "),
        (["--device", "cpu", "-ngl", 99], "cpu "),
    ],
)
def test_offload(gpu, flags, placement):
    result = gpu("perplexity", TINY_MODEL, *SCORE, *flags)
    assert re.search(f"device: +{placement}", result.stderr)
    expected = perplexity(TINY_MODEL, "--device", "scalar")
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_that_the_gpu_lacks_runs_on_the_cpu(gpu, tmp_path, layer):
    model = read_gguf(TINY_MODEL)
    model.tensors[f"blk.{layer}.ffn_down.scale"] = Tensor("F32", (1,), np.float32(0.5).tobytes())
    path = model.write(tmp_path / "scaled.gguf")
    result = gpu("perplexity", path, *SCORE, "-ngl", 99)
    assert "cuda0 has no kernels for scaled or capped products, so 1 of the 2 layers" in result.stderr
    assert re.search(r"device: +cuda0 .*, 1 of 2 layers", result.stderr)
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(perplexity(path, "--device", "scalar"), rel=0.01)


@pytest.mark.parametrize("layer", [0, 1])
def test_calibration_follows_a_model_across_devices(gpu, tmp_path, layer):
    """In F32, since the inputs of quantized matrices are rounded on some devices only."""
    ggkit("quantize", TINY_MODEL, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    model = read_gguf(tmp_path / "f32.gguf")
    model.tensors[f"blk.{layer}.ffn_down.scale"] = Tensor("F32", (1,), np.float32(0.5).tobytes())
    command = ["imatrix", model.write(tmp_path / "scaled.gguf"), *SCORE[:-1], "-o"]
    gpu(*command, tmp_path / "cut.gguf", "-ngl", 99)
    gpu(*command, tmp_path / "whole.gguf", "--device", "scalar")
    cut, whole = (read_gguf(tmp_path / name).tensors for name in ("cut.gguf", "whole.gguf"))
    for name in [name for name in whole if name.endswith(("in_sum2", "sketch"))]:
        found, expected = (np.frombuffer(tensors[name].data, "<f4") for tensors in (cut, whole))
        assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected), name


def test_too_little_device_memory_names_the_layers_that_fit(gpu):
    one_layer = 6 * 1000 + 32
    for memory, fits in (one_layer, 1), (one_layer - 1, 0):
        assert f"use -ngl {fits}," in gpu("perplexity", TINY_MODEL, *SCORE, "-ngl", 9, memory=memory, status=1).stderr
        gpu("perplexity", TINY_MODEL, *SCORE, "-ngl", fits, memory=memory)


def test_auto_takes_the_layers_that_fit(gpu):
    for memory, placement in (6000, "too little for a layer"), (7000, "1 of 2 layers"), (14000, "2 of 2 layers"):
        assert placement in gpu("perplexity", TINY_MODEL, *SCORE, "-ngl", "auto", memory=memory).stderr
    bench = ["bench", TINY_MODEL, "-p", 0, "-n", 1, "-d", 200, "-r", 1, "-ngl", "auto", "-np"]
    assert "2 of 2 layers" in gpu(*bench, 1, memory=14000).stderr
    assert "1 of 2 layers" in gpu(*bench, 4, memory=14000).stderr


@pytest.mark.parametrize("arch, layers, cpu_expert_layers", [("qwen35moe", 3, 2), ("gemma4", 4, -1)])
def test_a_sequence_is_the_same_across_devices_however_it_is_fed(tmp_path, arch, layers, cpu_expert_layers):
    shutil.copy(BUILD / "tests" / "mock_gpu.so", tmp_path / "ggkit-cuda.so")
    program = shutil.copy(BUILD / "tests" / "test_families", tmp_path)
    command = [program, "--offload", "cuda0", str(layers), str(cpu_expert_layers), arch]
    result = subprocess.run(command, cwd=ROOT, env={**os.environ, "MOCK_FAULT": "able"}, capture_output=True, text=True)
    assert result.returncode == 0 and f"OK ] {arch}" in result.stdout, result.stdout + result.stderr


def test_a_lost_device_is_an_error(gpu):
    result = gpu("perplexity", TINY_MODEL, *SCORE, "-ngl", 1, "-b", 8, fault="lost", status=1)
    assert "the device was lost" in result.stderr and not result.stdout


def test_inputs_are_collected_across_the_cut(gpu, tmp_path):
    def sums(*flags):
        gpu("imatrix", TINY_MODEL, *SCORE[:-1], "-o", tmp_path / "i.gguf", "--force", *flags)
        tensors = read_gguf(tmp_path / "i.gguf").tensors
        return [np.frombuffer(t.data, "<f4").sum() for name, t in tensors.items() if name.endswith(("sum2", "rows"))]

    assert sums("-ngl", 1) == pytest.approx(sums("--device", "scalar"), rel=0.05)


def test_selftest_passes_on_the_cpu():
    assert "cases passed" in ggkit("selftest", "--device", "cpu", "-m", TINY_MODEL).stdout
    assert "no case" in ggkit("selftest", "--device", "cpu", "--only", "nothing", status=2).stderr


@pytest.mark.parametrize(
    ("fault", "case", "finding"),
    [
        ("one weight", "Q4_0: batch sizes", r"step 0 \(random Q4_0 \[544, 37\]\).*value 36 of"),
        ("one weight", "Q4_0: long rows", "value 2 of"),
        ("one weight", "model:", r"step 1 \(.*blk.0.attn_v.weight Q4_0"),
        ("no bias", "Q6_K: gate of mixed", "should be"),
        ("no epsilon", "F16: RMS norm", "should be"),
        ("no mean", "Q5_K: LayerNorm", "should be"),
        ("no clamp", "Q8_0: three", "should be -?1.5 "),
        ("other pairs", "model:", r"step 2 \(attention of layer 0\)"),
        ("no alibi", "ALiBi", "should be"),
        ("scale", "heads of 80", "should be"),
        ("score", "scoring", "loss 0 of row 0 is 0,"),
        ("skipped step", "whole models", "right alone, but run together"),
        ("lost", "long cache", "the device was lost"),
    ],
)
def test_selftest_can_fail(gpu, fault, case, finding):
    command = ["selftest", "--device", "cuda0", "-t", 1, "--only", case, *["-m", TINY_MODEL] * (case == "model:")]
    result = gpu(*command, fault=fault, status=1)
    assert re.search(f"FAILED .*{finding}", result.stdout) and "does not agree" in result.stderr


def test_selftest_covers_every_gpu_by_default(gpu):
    assert re.findall(r"^\w+", gpu("selftest", "--only", "Q4_0: add").stdout, re.M) == ["cpu", "cuda0"]
