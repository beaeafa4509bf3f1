"""perplexity, compare, imatrix and bench, against a forward pass in NumPy."""

import gzip
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from support import DATA, TINY_MODEL, Tensor, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
SIZE, CHUNKS = 50, 5
ON_TEXT = ["-f", TEXT, "-c", SIZE, "--chunks", CHUNKS, "-t", 2]
EXACT = [*ON_TEXT, "--device", "scalar"]


def decode(tensor):
    if tensor.type == "F32":
        values = np.frombuffer(tensor.data, "<f4")
    elif tensor.type == "Q8_0":
        blocks = np.frombuffer(tensor.data, [("d", "<f2", (1,)), ("q", "i1", (32,))])
        values = blocks["d"].astype(float) * blocks["q"]
    else:
        blocks = np.frombuffer(tensor.data, [("d", "<f2", (1,)), ("q", "u1", (16,))])
        values = blocks["d"].astype(float) * (np.hstack([blocks["q"] & 15, blocks["q"] >> 4]) - 8.0)
    return values.astype(float).reshape(tensor.shape[::-1])


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


class Llama:
    """Runs all chunks at once, and keeps the input of every matrix."""

    def __init__(self, path, tokens):
        file = read_gguf(path)
        self.keys, self.inputs = file.values, {}
        self.weights = {name.removesuffix(".weight"): decode(tensor) for name, tensor in file.tensors.items()}
        x = self.weights["token_embd"][tokens]
        for blk in (f"blk.{i}." for i in range(self.keys["llama.block_count"])):
            x = x + self.multiply(blk + "attn_output", self.attend(blk, self.norm(blk + "attn_norm", x)))
            gate, up = (self.multiply(blk + name, self.norm(blk + "ffn_norm", x)) for name in ("ffn_gate", "ffn_up"))
            x = x + self.multiply(blk + "ffn_down", gate / (1 + np.exp(-gate)) * up)
        self.log_p = log_softmax(self.multiply("output", self.norm("output_norm", x)))[:, SIZE // 2 : -1]
        self.losses = -np.take_along_axis(self.log_p, tokens[:, SIZE // 2 + 1 :, None], -1).ravel()

    def multiply(self, name, x):
        self.inputs[name + ".weight"] = x.reshape(-1, x.shape[-1])
        return x @ self.weights[name].T

    def norm(self, name, x):
        eps = self.keys["llama.attention.layer_norm_rms_epsilon"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * self.weights[name]

    def attend(self, blk, x):
        heads = self.keys["llama.attention.head_count"]
        size = x.shape[-1] // heads
        q, k, v = (self.multiply(f"{blk}attn_{name}", x).reshape(CHUNKS, SIZE, -1, size) for name in "qkv")
        rotation = np.exp(1j * np.arange(SIZE)[:, None, None] * 10000.0 ** (-np.arange(0, size, 2) / size))
        q, k = ((part.view(complex) * rotation).view(float) for part in (q, k))
        k, v = (part.repeat(heads // part.shape[2], 2) for part in (k, v))
        scores = np.einsum("cqhd,ckhd->chqk", q, k) / np.sqrt(size) + np.triu(np.full((SIZE, SIZE), -np.inf), 1)
        return np.einsum("chqk,ckhd->cqhd", np.exp(log_softmax(scores)), v).reshape(x.shape)


@pytest.fixture(scope="module")
def tokens():
    ids = json.loads(ggkit("tokenize", "-m", TINY_MODEL, "-f", TEXT, "--ids").stdout)
    chunks = np.array(ids[: CHUNKS * SIZE]).reshape(CHUNKS, SIZE)
    chunks[:, 0] = ids[0]
    return chunks


@pytest.fixture(scope="module")
def base(tokens):
    return Llama(TINY_MODEL, tokens)


def with_noise(path, size, names=("blk.0.ffn_down.weight", "blk.1.attn_v.weight")):
    model, random = read_gguf(TINY_MODEL), np.random.default_rng(1)
    for name in names:
        values = decode(model.tensors[name])
        values += size * values.std() * random.standard_normal(values.shape)
        model.tensors[name] = Tensor("F32", model.tensors[name].shape, values.astype("<f4").tobytes())
    path.parent.mkdir(exist_ok=True)
    return model.write(path)


def standard_error(values):
    return values.std(ddof=1) / np.sqrt(values.size)


@pytest.mark.parametrize("batch", [1, 7, 25, 49, 512])
def test_perplexity(base, batch):
    *running, last = ggkit("perplexity", "-m", TINY_MODEL, *EXACT, "-b", batch).stdout.splitlines()
    value, error = map(float, re.fullmatch(r"Final estimate: PPL = (\d+\.\d{4}) \+/- (\d+\.\d{5})", last).groups())
    assert value == pytest.approx(np.exp(base.losses.mean()), rel=2e-5)
    assert error == pytest.approx(value * standard_error(base.losses), rel=1e-4)
    assert re.fullmatch(rf"\[1\][\d.]+,.*\[{CHUNKS}\]{value:.4f},", *running)


def test_text_as_people_save_it(tmp_path):
    expected = ggkit("perplexity", TINY_MODEL, *ON_TEXT).stdout
    (saved := tmp_path / "my text.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.read_bytes().replace(b"\n", b"\r\n"))
    assert ggkit("perplexity", TINY_MODEL, *ON_TEXT, "-f", saved).stdout == expected
    assert ggkit("perplexity", TINY_MODEL, *ON_TEXT, "-f", "-", input=TEXT.read_text()).stdout == expected
    saved.write_text(TEXT.read_text(), "utf-16")
    assert "UTF-16" in refusal("perplexity", TINY_MODEL, "-f", saved)


RUSSIAN, CHINESE = "Съешь ещё этих мягких булок.\n" * 200, "".join(map(chr, range(0x4E00, 0x5E00)))
NOISE = np.random.RandomState(1).bytes(5000)
NOT_TEXT = {
    "gzip": (gzip.compress(TEXT.read_bytes()), "a gzip archive"),
    "gzip, stored": (gzip.compress(TEXT.read_bytes(), 0), "a gzip archive"),
    "little-endian": (TEXT.read_text().encode("utf-16-le"), "is UTF-16"),
    "big-endian": (RUSSIAN.encode("utf-16-be"), "is UTF-16"),
    "without zeros": (CHINESE[0x21:].encode("utf-16-le")[:400], "UTF-16"),
    "legacy": (RUSSIAN.encode("cp1251"), "not UTF-8, the first in line 1"),
    "noise": (NOISE, "binary data near byte 0"),
    "noise after text": (b"some words\n" * 9000 + NOISE, "binary data near byte 98304"),
}


@pytest.mark.parametrize("name", NOT_TEXT)
def test_what_is_no_text_is_refused(name, tmp_path):
    content, message = NOT_TEXT[name]
    (path := tmp_path / "text.txt").write_bytes(content)
    out = tmp_path / "out.gguf"
    for command in [
        ["perplexity", TINY_MODEL, "-f"],
        ["compare", TINY_MODEL, TINY_MODEL, "-f"],
        ["imatrix", TINY_MODEL, "-o", out, "-f"],
        ["quantize", TINY_MODEL, out, "q8_0", "--allow-requantize", "--calibrate"],
    ]:
        assert message in refusal(*command, path, "-c", SIZE)
    assert not out.exists()


def test_a_few_stray_bytes_are_still_text(tmp_path):
    clean = ggkit("perplexity", TINY_MODEL, *ON_TEXT)
    (path := tmp_path / "text.txt").write_bytes(TEXT.read_bytes() + b"caf\xe9 \x93\x00\x1b[0m\x1a")
    stray = ggkit("perplexity", TINY_MODEL, *ON_TEXT, "-f", path)
    line = TEXT.read_bytes().count(b"\n") + 1
    assert stray.stdout == clean.stdout and f"2 stray bytes, the first in line {line}" in stray.stderr
    path.write_text(RUSSIAN + CHINESE)
    assert "stray" not in ggkit("perplexity", TINY_MODEL, *ON_TEXT, "-f", path).stderr


def test_too_little_text():
    assert "of the 200 tokens needed" in refusal("perplexity", TINY_MODEL, "-f", "-", "-c", 100, input="A few words.")
    assert "nothing to score" in refusal("perplexity", TINY_MODEL, "-f", TEXT, "-c", 2, status=2)
    assert "-f FILE" in refusal("perplexity", TINY_MODEL, status=2)


def test_compare(base, tokens, tmp_path):
    path = with_noise(tmp_path / "noisy.gguf", 0.3)
    other = Llama(path, tokens)
    rows = json.loads(ggkit("compare", TINY_MODEL, path, TINY_MODEL, *EXACT, "-b", 16, "--json").stdout)["models"]
    kl = (np.exp(base.log_p) * (base.log_p - other.log_p)).sum(-1).ravel()
    before, after = np.exp(base.losses.mean()), np.exp(other.losses.mean())
    tensors = read_gguf(path).tensors.values()
    expected = {
        "path": str(path),
        "bytes": path.stat().st_size,
        "bits_per_weight": 8 * sum(len(t.data) for t in tensors) / sum(np.prod(t.shape) for t in tensors),
        "perplexity": after,
        "perplexity_error": after * standard_error(other.losses),
        "perplexity_change": after - before,
        "perplexity_change_error": standard_error(after * other.losses - before * base.losses),
        "kl_mean": kl.mean(),
        "kl_mean_error": standard_error(kl),
        "kl_p99": np.percentile(kl, 99),
        "same_top": (base.log_p.argmax(-1) == other.log_p.argmax(-1)).mean(),
    }
    assert rows[1] == pytest.approx(expected, rel=1e-3)
    assert rows[2] == rows[0] and (rows[0]["kl_mean"], rows[0]["same_top"]) == (0, 1)


def test_compare_agrees_with_llama_cpp(llama, tmp_path):
    paths = [tmp_path / "base.gguf", tmp_path / "other.gguf"]
    for source, path in zip([TINY_MODEL, with_noise(tmp_path / "noisy.gguf", 0.3)], paths, strict=True):
        ggkit("quantize", source, path, "F32", "--allow-requantize")
    flags = ["-f", TEXT, "-c", "128", "--chunks", "4", "-t", "1"]
    ours = json.loads(ggkit("compare", *paths, *flags, "--json").stdout)["models"][1]
    peer = [llama / "llama-perplexity", *flags, "--kl-divergence-base", tmp_path / "logits", "-m"]
    subprocess.run([*peer, paths[0]], capture_output=True, check=True)
    for _ in range(8):  # It sometimes loses its last lines.
        report = subprocess.run([*peer, paths[1], "--kl-divergence"], capture_output=True, text=True).stdout
        if "Same top p:" in report:
            break
    for key, label, unit in ("kl_mean", "Mean +KLD", 1), ("kl_p99", "99.0% +KLD", 1), ("same_top", "Same top p", 100):
        assert ours[key] * unit == pytest.approx(float(re.search(rf"{label}: *([\d.]+)", report)[1]), rel=0.01)


def test_compare_plots_a_line_for_each_folder(tmp_path):
    names = {"a/<b>&'.gguf": 0.1, "c/y.gguf": 0.2, "a/z.gguf": 0.4}
    paths = [with_noise(tmp_path / name, size) for name, size in names.items()]
    command = ["compare", TINY_MODEL, *paths, *ON_TEXT, "--plot"]
    assert len(ggkit(*command, tmp_path / "chart.svg").stdout.splitlines()) == 5
    chart = ElementTree.parse(tmp_path / "chart.svg")
    assert [len(line.get("points").split()) for line in chart.findall("{*}polyline")] == [2, 1]
    heights = {text.text: float(text.get("y", 0)) for text in chart.findall("{*}text")}
    assert heights["<b>&'"] > heights["y"] > heights["z"]
    assert "--force" in refusal(*command, tmp_path / "chart.svg")
    assert "not an earlier output" in refusal(*command, paths[1], "--force")


def test_compare_needs_one_vocabulary(tmp_path):
    model = read_gguf(TINY_MODEL)
    vocabulary = model.values["tokenizer.ggml.tokens"]
    vocabulary[259:] = vocabulary[:258:-1]
    assert "vocabulary" in refusal("compare", TINY_MODEL, model.write(tmp_path / "m.gguf"), *ON_TEXT)


def test_compare_without_a_text(tmp_path):
    old, new = read_gguf(TINY_MODEL), read_gguf(with_noise(tmp_path / "m.gguf", 0.1, ["blk.0.attn_q.weight"]))
    new.set("llama.context_length", 99).set("note", "\x1b[31m", "string").values["tokenizer.ggml.tokens"][400] = "!?"
    new.tensors["extra"] = new.tensors.pop("output_norm.weight")
    new.tensors["blk.0.attn_k.weight"] = new.tensors["blk.0.ffn_up.weight"]
    path = new.write(tmp_path / "m.gguf")

    (result,) = json.loads(ggkit("compare", TINY_MODEL, path, "--json").stdout)
    assert {entry["key"] for entry in result["metadata"]} == {"llama.context_length", "note", "tokenizer.ggml.tokens"}
    changed = {entry["name"]: entry for entry in result["tensors"] if entry["status"] != "identical"}
    assert {name: entry["status"] for name, entry in changed.items()} == {
        "blk.0.attn_q.weight": "measured",
        "blk.0.attn_k.weight": "other shape",
        "output_norm.weight": "only in base",
        "extra": "only in other",
    }
    before, after = (decode(model.tensors["blk.0.attn_q.weight"]) for model in (old, new))
    entry = changed["blk.0.attn_q.weight"]
    assert entry["relative_error"] == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before))
    assert entry["largest_error"] == pytest.approx(abs(after - before).max())
    listing = ggkit("compare", TINY_MODEL, path).stdout
    assert "item 400" in listing and "\x1b" not in listing and "3 keys, 4 of 22 tensors" in listing


def test_compare_names_a_nan(tmp_path):
    path = with_noise(tmp_path / "m.gguf", np.nan, ["output.weight"])
    assert re.search("output.weight .* holds a NaN", ggkit("compare", TINY_MODEL, path).stdout)
    (result,) = json.loads(ggkit("compare", TINY_MODEL, path, "--json").stdout)
    assert [(t["relative_error"], t["largest_error"]) for t in result["tensors"] if "largest_error" in t] == [
        (None, None)
    ]


def test_compare_across_containers(tmp_path):
    checkpoint = DATA / "convert" / "models" / "llama"
    ggkit("convert", checkpoint, tmp_path / "m.gguf")
    assert " 0 of " in ggkit("compare", checkpoint, tmp_path / "m.gguf").stdout
    result = ggkit("compare", tmp_path / "m.gguf", checkpoint, "-f", TEXT, "-c", 16, "--chunks", 2, "--json")
    assert json.loads(result.stdout)["models"][1]["kl_mean"] == 0


def test_imatrix(base, tmp_path):
    ggkit("imatrix", "-m", TINY_MODEL, *EXACT, "-b", 32, "--band", 256, "-o", tmp_path / "i.gguf")
    file = read_gguf(tmp_path / "i.gguf")
    assert (file.values["imatrix.chunk_count"], file.values["imatrix.chunk_size"]) == (CHUNKS, SIZE)
    assert max(x.shape[1] for x in base.inputs.values()) > 256
    for name, x in base.inputs.items():
        assert decode(file.tensors[name + ".counts"]) == CHUNKS * SIZE
        assert decode(file.tensors[name + ".in_sum2"]) == pytest.approx((x * x).sum(0), rel=1e-3)
        if re.search("attn_[qkv]", name):
            assert decode(file.tensors[name + ".in_first"]) == pytest.approx(x[::SIZE].mean(0), abs=1e-4)
        else:
            assert name + ".in_first" not in file.tensors
        if not re.search("attn_[kv]|ffn_up", name):  # Those share another's input.
            bands = [x[:, start : start + 256] for start in range(0, x.shape[1], 256)]
            units = [band / np.linalg.norm(band, axis=0) for band in bands]
            exact = np.concatenate([np.tril(unit.T @ unit, -1)[np.tril_indices(unit.shape[1])] for unit in units])
            exact = np.pad(exact, (0, -exact.size % 32)).reshape(-1, 32)
            half_step = abs(exact).max(1, keepdims=True) / 254
            assert (abs(decode(file.tensors[name + ".in_corr"]) - exact) < half_step + 1e-4).all()


def test_imatrix_is_the_same_for_any_threads(tmp_path):
    for threads in 1, 3:
        ggkit("imatrix", TINY_MODEL, *EXACT, "--chunks", 2, "-t", threads, "-o", tmp_path / f"{threads}.gguf")
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()


def test_imatrix_harms_no_input(tmp_path):
    model, text = shutil.copy(TINY_MODEL, tmp_path), shutil.copy(TEXT, tmp_path)
    for output in model, text:
        assert "input" in refusal("imatrix", model, "-f", text, "-o", output, "--force")
    assert "multiple of 256" in refusal("imatrix", model, "-f", text, "--band", 100, status=2, cwd=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_bench_runs_every_combination():
    flags = ["-p", "4,0", "-n", "1-4*2", "-d", "0-8+8", "-t", 1, "-t", 2, "-r", 2, "--json"]
    rows = json.loads(ggkit("bench", "-m", TINY_MODEL, *flags).stdout)
    tests = [(4, 0), (0, 1), (0, 2), (0, 4)]
    expected = [(threads, depth, *test) for threads in (1, 2) for depth in (0, 8) for test in tests]
    assert [(row["n_threads"], row["n_depth"], row["n_prompt"], row["n_gen"]) for row in rows] == expected
    matrices = [t for name, t in read_gguf(TINY_MODEL).tensors.items() if len(t.shape) == 2 and "embd" not in name]
    assert rows[0]["gb_per_s"] is None
    assert rows[1]["gb_per_s"] == pytest.approx(rows[1]["avg_ts"] * sum(len(t.data) for t in matrices) / 1e9)


@pytest.mark.parametrize("values", ["", "x", "1,", "-1", "4-2", "0-8*2", "1-8+0", "1-1000", "99999999999999999999"])
def test_bench_refuses_a_bad_list(values):
    assert "-p takes" in refusal("bench", TINY_MODEL, "-p", values, status=2)
