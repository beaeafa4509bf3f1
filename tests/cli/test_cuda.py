"""The CUDA back end's own source, run on the host through tests/mocks/cuda_host. None of this is a run on a GPU."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import BUILD, DATA, ROOT, TINY_MODEL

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
    assert "cases passed" in ggkit("selftest", "--device", "cuda", "-t", 1).stdout


def test_an_old_card_with_little_shared_memory_falls_back_on_cublas():
    args = ["selftest", "--device", "cuda", "-t", 1, "--only", "Q4_K: long rows"]
    roomy, cramped = ggkit(*args, sm=75), ggkit(*args, sm=75, shared=16384)
    assert cramped.counts["kernels"] > roomy.counts["kernels"]


@pytest.mark.parametrize(
    "length, flags, card",
    [
        (96, [], {}),
        (12, ["-b", 1], {}),
        (12, ["-b", 3, "-ngl", 1], {"sm": 75}),
    ],
)
def test_perplexity_is_the_scalar_one(length, flags, card):
    # The CPU's share of a partial offload rounds activations to 8 bits; CUDA rounds nothing to fewer than 11.
    tolerance = 0.02 if "-ngl" in flags else 0.002
    assert perplexity("cuda", length, *flags, **card) == pytest.approx(perplexity("scalar", length), rel=tolerance)


def test_a_generated_token_costs_one_graph_and_a_few_calls():
    args = ["bench", "-m", TINY_MODEL, "--device", "cuda", "-p", 0, "-r", 1, "--no-warmup", "-n"]
    one, two = ggkit(*args, 1).counts, ggkit(*args, 2).counts
    # Choose the device, wait, send the token and replay; choose it, fetch the logits and wait.
    assert (two["replays"] - one["replays"], two["calls"] - one["calls"]) == (1, 7)


def test_contexts_in_several_threads():
    assert run(HOST / "gpu-threads", TINY_MODEL, "cuda").stdout == "6 of 6 runs agree\n"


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


def test_gpu_check_without_a_card():
    result = run(sys.executable, ROOT / "bench/gpu_check.py", "--build", HOST, sm=0, status=1)
    assert "no real GPU" in result.stderr and not result.stdout


def test_gpu_check_rehearsal():
    flags = ["--build", HOST, "--rehearse", "--only", "speed", "--type", "F16"]
    report = run(sys.executable, ROOT / "bench/gpu_check.py", *flags).stdout
    assert len(re.findall(r"\(target \d+(%| s): (met|MISSED)\)", report)) == 3 and "0 checks failed" in report
