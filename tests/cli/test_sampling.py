"""The sampler against distributions worked out here, over the whole vocabulary, from each stage's definition."""

import subprocess

import numpy as np
import pytest
from support import BUILD

OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
DEFAULTS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8}
LOGITS = np.random.default_rng(1).normal(0, 2, 203).astype(np.float32)
BEST = np.argsort(-LOGITS)
DRAWS = 10_000


def draw(logits, count, history=(), bias=None, **options):
    words = [f"{name}={value}" for name, value in options.items()] + [f"history={token}" for token in history]
    words += [f"bias={token}{value:+}" for token, value in (bias or {}).items()]
    result = subprocess.run(
        [BUILD / "tests/support/sample", str(count), *words],
        input=np.asarray(logits, np.float32).tobytes(),
        capture_output=True,
        check=True,
    )
    return np.array(result.stdout.split(), int)


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def keep(logits, tokens):
    return np.where(np.isin(np.arange(len(logits)), tokens), logits, -np.inf)


def ranked(logits):
    return np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]


def distribution(logits, top_k, top_p, min_p, temperature, tail_free=1, typical_p=1, history=(), bias=None, **more):
    logits = logits.astype(float)
    for token, value in (bias or {}).items():
        logits[token] += value
    window = more.get("repeat_last_n", 64)
    recent = history if window < 0 else history[max(0, len(history) - window) :]
    uses = np.bincount(np.array(recent, int), minlength=len(logits))
    scaled = logits * more.get("repeat_penalty", 1.0) ** np.where(logits > 0, -1, 1)
    fine = uses * more.get("frequency_penalty", 0) + more.get("presence_penalty", 0)
    logits = np.where(uses > 0, scaled - fine, logits)
    if top_k:
        logits = keep(logits, ranked(logits)[:top_k])
    if tail_free < 1:
        curvature = np.abs(np.diff(softmax(logits)[ranked(logits)], 2))
        logits = keep(logits, ranked(logits)[: max(1, np.argmax(curvature.cumsum() / curvature.sum() > tail_free))])
    if typical_p < 1:
        p = softmax(logits)[ranked(logits)]
        order = np.argsort(np.abs(-np.log(p) - (-p * np.log(p)).sum()))
        logits = keep(logits, ranked(logits)[order[: np.argmax(p[order].cumsum() > typical_p) + 1]])
    if top_p < 1:
        logits = keep(logits, ranked(logits)[: np.argmax(softmax(logits)[ranked(logits)].cumsum() >= top_p) + 1])
    logits = np.where(softmax(logits) >= min_p * softmax(logits).max(), logits, -np.inf)
    return softmax(logits / temperature)


def assert_drawn_from(tokens, p):
    counts = np.bincount(tokens, minlength=len(p))
    assert not counts[p == 0].any()
    expected = p * len(tokens)
    assert np.all(np.abs(counts - expected) <= 4.5 * np.sqrt(expected * (1 - p)) + 2)


HISTORY = [BEST[0], BEST[1], BEST[2], BEST[2], BEST[2], BEST[-1], BEST[4]]
CASES = [
    {},
    {"temperature": 0.5},
    {"temperature": 2},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 1000},
    {"top_p": 0},
    {"top_p": 0.6},
    {"top_p": 0.6, "top_k": 10},
    {"top_p": 0.9, "min_p": 0.02, "temperature": 3},
    {"min_p": 0.2},
    {"min_p": 0.2, "temperature": 4},
    {"tail_free": 0.9},
    {"tail_free": 0.7, "top_k": 20},
    {"typical_p": 0.3},
    {"typical_p": 0},
    {"typical_p": 0.5, "top_k": 30, "top_p": 0.7, "min_p": 0.3},
    {"tail_free": 0.97, "typical_p": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.1, "temperature": 1.5},
    {"bias": {BEST[0]: -np.inf, BEST[100]: 4}, "top_k": 5},
    {"history": HISTORY, "repeat_penalty": 1.3},
    {"history": HISTORY, "repeat_penalty": 1.3, "repeat_last_n": 3, "top_k": 5},
    {"history": HISTORY, "repeat_penalty": 1.3, "repeat_last_n": 0},
    {"history": HISTORY, "presence_penalty": 0.7, "repeat_last_n": -1},
    {"history": HISTORY, "frequency_penalty": 0.4, "repeat_penalty": 1.1, "bias": {BEST[2]: 2}},
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "+".join(case))
def test_stages(case):
    assert_drawn_from(draw(LOGITS, DRAWS, **OFF | case), distribution(LOGITS, **OFF | case))


@pytest.mark.parametrize("threshold", [0.03, 0.1, 0.6])
def test_xtc_keeps_the_least_likely_of_the_top_choices(threshold):
    excluded = BEST[: max(0, (softmax(LOGITS) >= threshold).sum() - 1)]
    rest = distribution(LOGITS, **OFF, bias=dict.fromkeys(excluded, -np.inf))
    tokens = draw(LOGITS, DRAWS, **OFF, xtc_probability=0.7, xtc_threshold=threshold)
    assert_drawn_from(tokens, 0.7 * rest + 0.3 * distribution(LOGITS, **OFF))


def test_repeat_penalty_lowers_negative_logits_too():
    options = OFF | {"history": HISTORY, "repeat_penalty": 1.2}
    assert_drawn_from(draw(LOGITS - 9, DRAWS, **options), distribution(LOGITS - 9, **options))


def test_defaults():
    assert_drawn_from(draw(LOGITS, DRAWS), distribution(LOGITS, **DEFAULTS))


@pytest.mark.parametrize("order", ["random", "rising", "falling"])
def test_top_k_of_a_large_vocabulary(order):
    logits = np.random.default_rng(2).normal(0, 1, 20_011).astype(np.float32)
    logits = {"random": logits, "rising": np.sort(logits), "falling": np.sort(logits)[::-1]}[order]
    assert set(draw(logits, 100, **OFF | {"top_k": 5})) == set(ranked(logits)[:5])


def mirostat_keeps(version, logits, mu):
    p = softmax(logits)[ranked(logits)]
    if version == 2:
        return max(1, (-np.log2(p) <= mu).sum())
    t, b = np.log(np.arange(2, 101) / np.arange(1, 100)), np.log(p[:99] / p[1:100])
    s = t @ b / (t @ t)
    return max(1, int(((s - 1) * 2**mu / (1 - len(logits) ** (1 - s))) ** (1 / s)))


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_at_a_fixed_threshold(version):
    logits = LOGITS.astype(float) / 1.3
    p = softmax(keep(logits, ranked(logits)[: mirostat_keeps(version, logits, mu=6)]))
    assert 1 < np.count_nonzero(p) < 100
    assert_drawn_from(draw(LOGITS, 4000, mirostat=version, mirostat_tau=3, mirostat_eta=0, temperature=1.3), p)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 4])
def test_mirostat_steers_to_its_target(version, tau):
    """Follows the threshold from the tokens drawn: each must be within it, and their surprise must average tau."""
    logits, mu, surprises = LOGITS.astype(float), 2 * tau, []
    for token in draw(LOGITS, 500, mirostat=version, mirostat_tau=tau, temperature=1):
        kept = BEST[: mirostat_keeps(version, logits, mu)]
        assert token in kept
        surprises.append(-np.log2(np.exp(logits[token]) / np.exp(logits[kept]).sum()))
        mu -= 0.1 * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.1)


def test_seed_decides_the_draws():
    assert list(draw(LOGITS, 50, seed=5)) == list(draw(LOGITS, 50, seed=5)) != list(draw(LOGITS, 50, seed=6))


@pytest.mark.parametrize("options", [{}, OFF, {"mirostat": 1}, {"mirostat": 2}, {"tail_free": 0.5, "typical_p": 0.5}])
def test_logits_that_are_not_finite(options):
    assert set(draw([np.nan, 1, -np.inf, np.nan], 20, **options)) == {1}
    assert set(draw([0, np.inf, 1], 20, **options)) == {1}
    assert set(draw([np.nan, -np.inf] * 50, 2, **options)) == {-1}


def test_zero_temperature_takes_the_first_of_the_best():
    assert set(draw([0, 3, 1, 3], 20, temperature=0)) == {1}
    assert set(draw([0, 3, 1, 3], 20, temperature=0, history=[1], repeat_penalty=1.1)) == {3}
