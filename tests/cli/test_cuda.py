"""The CUDA back end's own source, run on the host through tests/mocks/cuda_host. None of this is a run on a GPU."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from support import BUILD, DATA, TINY_MODEL, read_gguf

HOST = BUILD / "cuda-host"
TEXT = DATA / "measure" / "text.txt"
SHORT_RUN = ["bench", "-m", TINY_MODEL, "--device", "cuda", "-p", 0, "-n", 1, "-d", 5, "-r", 1, "--no-warmup", "--json"]

pytestmark = pytest.mark.skipif(not (HOST / "ggkit-cuda.so").exists(), reason="no C++ compiler for the CUDA stand-in")


def run(*command, status=0, **card):
    """Keywords set up the pretend card. The result's `counts` are the stand-in's, if it was loaded."""
    env = {**os.environ, **{f"CUDA_HOST_{key.upper()}": str(value) for key, value in {**card, "report": 1}.items()}}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, timeout=600)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    report = re.search(r"^cuda_host: (calls.*)", result.stderr, re.MULTILINE)
    result.counts = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", report[1])} if report else {}
    assert result.counts.get("leaked", 0) == 0
    return result


def ggkit(*args, **options):
    return run(HOST / "ggkit", *args, **options)


def perplexity(device, length, *flags, **card):
    args = ["-m", TINY_MODEL, "-f", TEXT, "-c", length, "--chunks", 1, "-t", 1, "--device", device, "--json", *flags]
    return json.loads(ggkit("perplexity", *args, **card).stdout)["perplexity"]


def test_selftest():
    assert "cases passed" in ggkit("selftest", "--device", "cuda", "-t", 1, shared=227 << 10).stdout


@pytest.mark.parametrize("case", ["a vocabulary", "7B model's width"])
def test_selftest_grows_with_the_card(case):
    args = ["selftest", "--device", "cuda", "-t", 1, "--only", case]
    small, large = ggkit(*args), ggkit(*args, processors=132)
    assert "1 case passed" in large.stdout and large.counts["peak"] > 30 * small.counts["peak"]


def test_a_row_too_long_for_shared_memory_takes_the_tiled_kernel():
    args = ["selftest", "--device", "cuda", "-t", 1, "--only", "rows past shared memory"]
    roomy, cramped = ggkit(*args, shared=227 << 10), ggkit(*args, sm=75)
    assert cramped.counts["kernels"] > roomy.counts["kernels"]


@pytest.mark.parametrize(
    "length, flags, card",
    [
        (96, [], {}),
        (12, ["-b", 1], {"processors": 132}),
        (24, ["-b", 11, "-ctk", "q8_0", "-ctv", "q8_0"], {}),
        (12, ["-b", 3, "-ngl", 1], {"sm": 75}),
    ],
)
def test_perplexity_is_the_scalar_one(length, flags, card):
    # A partial offload and a q8_0 cache round to 8 bits; CUDA rounds nothing else to fewer than 11.
    tolerance = 0.02 if "-ngl" in flags or "-ctk" in flags else 0.002
    assert perplexity("cuda", length, *flags, **card) == pytest.approx(perplexity("scalar", length), rel=tolerance)


def test_a_generated_token_costs_one_graph_and_a_few_calls():
    args = ["bench", "-m", TINY_MODEL, "--device", "cuda", "-p", 0, "-r", 1, "--no-warmup", "-n"]
    one, two = ggkit(*args, 1).counts, ggkit(*args, 2).counts
    # Choose the device, wait, send the token and replay; choose it, fetch the logits and wait.
    assert (two["replays"] - one["replays"], two["calls"] - one["calls"]) == (1, 7)


def test_kernels_overlap_only_where_their_code_waits_and_nobody_objects(monkeypatch):
    assert ggkit(*SHORT_RUN).counts["overlapped"] > 0
    assert ggkit(*SHORT_RUN, code=80).counts["overlapped"] == 0
    monkeypatch.setenv("GGKIT_CUDA_OVERLAP", "0")
    assert ggkit(*SHORT_RUN).counts["overlapped"] == 0
    monkeypatch.setenv("GGKIT_CUDA_OVERLAP", "off")
    assert "set it to 0 or 1" in ggkit(*SHORT_RUN, status=2).stderr


def test_listing_devices_leaves_no_context():
    result = ggkit("selftest", "--list-devices")
    assert "256.0 MiB free" in result.stdout and result.counts["contexts"] == 0


def test_a_card_that_the_plugin_has_no_code_for_names_the_build_that_would():
    assert "CUDA_ARCHS=87" in ggkit(*SHORT_RUN, status=1, sm=87, code=0).stderr


def test_a_card_that_does_not_load_fails_the_selftest():
    args = ["selftest", "--only", "Q4_0: batch sizes"]
    assert "no NVIDIA driver" in ggkit(*args, driver=0).stderr
    assert "update the driver" in ggkit(*args, driver=12080, status=1).stderr


def test_a_lost_card_is_an_error_and_leaks_nothing():
    calls = ggkit(*SHORT_RUN).counts["calls"]
    results = [ggkit(*SHORT_RUN, fail_at=call, status=None) for call in range(1, calls, 7)]
    # Only a loss while cleaning up, after the answer has come back, may pass.
    statuses = [result.returncode for result in results]
    assert statuses == sorted(statuses, reverse=True) and set(statuses) <= {0, 1}
    assert all(result.counts["replays"] == 1 for result in results if result.returncode == 0)
    failed = [result for result in results if result.returncode]
    assert len(failed) > len(results) / 2
    assert all(not result.stdout and "cuda" in result.stderr for result in failed)


@pytest.mark.parametrize(
    "card, message",
    [({"sm": 0}, "no CUDA-capable device"), ({"sm": 61}, "older than sm_75"), ({"memory": 1}, "-ngl 0")],
)
def test_an_unusable_card_is_named_before_anything_is_allocated(card, message):
    result = ggkit(*SHORT_RUN, status=1, **card)
    assert message in result.stderr and result.counts["peak"] == 0


@pytest.mark.parametrize("card, message", [({"sm": 0}, "no real GPU"), ({"driver": 12080}, "does not load")])
def test_gpu_check_fails_if_it_has_no_card_to_check(card, message):
    assert message in run(HOST / "gpu-check", status=1, **card).stdout


def test_gpu_check_rehearsal():
    report = run(HOST / "gpu-check", "--rehearse", "--only", "answers").stdout
    assert "6 runs agree" in report and "6 steps passed, 0 failed" in report
    report = run(HOST / "gpu-check", "--rehearse", "--only", "7B F16").stdout
    assert re.search(r"prefill \d+ tokens/s.*\n +decode", report) and "(target 20 s: met)" in report


def test_gpu_check_reports_a_failure_and_goes_on():
    report = run(HOST / "gpu-check", "--rehearse", "--only", "answers", fail_at=60, status=1).stdout
    assert report.count("FAILED") == 5 and "1 steps passed, 5 failed" in report


@pytest.mark.parametrize(
    "model, flags, placement",
    [
        ("qwen35moe", [], "4 of 4 layers\n"),
        ("qwen35moe", ["--cpu-moe"], "4 of 4 layers, 4 of them without their experts"),
        ("gpt-oss", ["-ngl", 3, "--n-cpu-moe", 2], "3 of 4 layers, 1 of them without their experts"),
        ("gemma4-moe", ["--cpu-moe"], "without their experts"),
        ("gemma4", ["-ngl", 1], "1 of "),
    ],
)
def test_todays_families_across_devices(shared, model, flags, placement):
    args = [
        "perplexity",
        "-m",
        shared / "zoo" / f"{model}.gguf",
        "-f",
        TEXT,
        "-c",
        32,
        "--chunks",
        1,
        "-t",
        1,
        "--json",
    ]
    result = ggkit(*args, "--device", "cuda", *flags)
    assert placement in result.stderr
    expected = json.loads(ggkit(*args, "--device", "scalar").stdout)["perplexity"]
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(expected, rel=0.002)


def test_selftest_passes_layers_that_share_a_cache(shared):
    ggkit("selftest", "--device", "cpu", "-t", 1, "--only", "Q4_0: add", "-m", shared / "zoo" / "gemma4.gguf")


def test_selftest_takes_what_fits():
    args = ["selftest", "--device", "cuda", "-t", 1, "--only", "Q4_0: add", "-m", TINY_MODEL]
    assert "which has 64.0 MiB free" in ggkit(*args, memory=64, status=1).stderr
    assert "too little for a layer" in ggkit(*args, "-ngl", "auto", memory=64).stderr


def test_imatrix_with_experts_on_the_cpu(shared, tmp_path):
    args = ["imatrix", shared / "zoo" / "qwen3moe.gguf", "-f", TEXT, "-c", 16, "--chunks", 1, "-t", 1, "--small", "-o"]
    ggkit(*args, tmp_path / "cpu.gguf")
    assert "without their experts" in ggkit(*args, tmp_path / "cut.gguf", "--cpu-moe").stderr
    whole, cut = (read_gguf(tmp_path / name).tensors for name in ("cpu.gguf", "cut.gguf"))
    assert whole.keys() == cut.keys()
    for name in whole:
        expected, found = (np.frombuffer(tensors[name].data, "<f4") for tensors in (whole, cut))
        assert np.abs(found - expected).max() <= 0.02 * expected.max(), name
