"""Calibrating on the model's own text, and merging importance matrices."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from quantize_models import floats, importance_matrix, tensor
from support import DATA, ROOT, TINY_MODEL, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
THEIRS, THEIR_OLD = DATA / "quantize" / "imatrix.gguf", DATA / "quantize" / "imatrix.dat"
OWN = ["--self-calibrate", "-c", 128, "--chunks", 5, "--gradient-tokens", 0, "-t", 1]
QUERY = "blk.0.attn_q.weight"


def imatrix(path, *args):
    ggkit("imatrix", *args, "-o", path, "--force")
    return read_gguf(path)


def merged(path, *files):
    return imatrix(path, *(word for file in files for word in ("--in-file", file)))


def values(stored):
    if stored.type == "BF16":
        return (np.frombuffer(stored.data, "<u2").astype("<u4") << 16).view("<f4").astype(float)
    if stored.type == "Q8_0":
        blocks = np.frombuffer(stored.data, [("d", "<f2", (1,)), ("q", "i1", (32,))])
        return (blocks["d"].astype(float) * blocks["q"]).ravel()
    return floats(stored).ravel().astype(float)


def with_template(path, template):
    ggkit("edit", TINY_MODEL, "--set", f"tokenizer.chat_template=string:{template}", "-o", path)
    return path


def test_the_own_text_depends_on_the_seed_alone(tmp_path):
    first = imatrix(tmp_path / "i", TINY_MODEL, *OWN)
    assert values(first.tensors[f"{QUERY}.counts"]) == 5 * 128
    assert first.values["imatrix.datasets"] == ["self-calibration, seed 0"]
    assert imatrix(tmp_path / "i", TINY_MODEL, *OWN, "-t", 3).tensors == first.tensors
    assert imatrix(tmp_path / "i", TINY_MODEL, *OWN, "--seed", 1).tensors != first.tensors


def test_questions_go_through_a_template_that_works(tmp_path):
    def run(name, template):
        result = ggkit(
            "imatrix", with_template(tmp_path / name, template), *OWN, "-c", 256, "-o", tmp_path / f"{name}.i"
        )
        return read_gguf(tmp_path / f"{name}.i").tensors, result.stderr

    plain = imatrix(tmp_path / "i", TINY_MODEL, *OWN, "-c", 256).tensors
    assert run("works", "[{{ messages[0].content }}]")[0] != plain
    assert run("wordy", "word " * 200 + "{{ messages[0].content }}")[0] == plain
    tensors, notes = run("fails", "{{ raise_exception('no') }}")
    assert tensors == plain and notes.count("plain text") == 1


def test_a_model_that_ends_at_once_still_fills_its_chunks(tmp_path):
    ggkit("quantize", TINY_MODEL, tmp_path / "m", "F32")
    model = read_gguf(tmp_path / "m")
    model.values.pop("ggkit.hash.xxh3")
    embedding, output = (floats(model.tensors[f"{name}.weight"]).copy() for name in ("token_embd", "output"))
    embedding[:, 0], output[model.values["tokenizer.ggml.tokens"].index("</s>"), 0] = 1000, 1000
    model.tensors |= {"token_embd.weight": tensor(embedding), "output.weight": tensor(output)}
    assert ggkit("run", model.write(tmp_path / "m"), "-p", "The", "-n", 9).stdout.strip() in ("", "The")
    assert values(imatrix(tmp_path / "i", tmp_path / "m", *OWN).tensors[f"{QUERY}.counts"]) == 5 * 128


def test_an_encoder_cannot_write(tmp_path):
    message = refusal("imatrix", DATA / "legacy" / "bert-f16.bin", "--self-calibrate", cwd=tmp_path)
    assert "bert is an encoder" in message and "-f TEXT" in message


def test_the_own_text_gains_nearly_what_the_scored_text_does(tmp_path):
    ways = {
        "none": [],
        "unrelated": ["--calibrate", ROOT / "LICENSE"],
        "own": ["--self-calibrate"],
        "scored": ["--calibrate", TEXT],
    }
    for name, flags in ways.items():
        ggkit("quantize", TINY_MODEL, tmp_path / name, "IQ4_NL", "--allow-requantize", "--pure", "-c", 128, *flags)
    report = ggkit("compare", TINY_MODEL, *(tmp_path / name for name in ways), "-f", TEXT, "-c", 64, "--json")
    none, unrelated, own, scored = (model["kl_mean"] for model in json.loads(report.stdout)["models"][1:])
    assert own < unrelated < none and none - own > 0.8 * (none - scored)


def test_calibration_is_suggested_where_it_would_help(tmp_path):
    def notes(model, *args):
        return ggkit("quantize", model, *args, "--allow-requantize", "--dry-run").stderr

    ggkit("quantize", TINY_MODEL, tmp_path / "m", "F16")
    assert "--self-calibrate would" in notes(tmp_path / "m", "Q4_0")
    assert "--calibrate TEXT would" in notes(DATA / "legacy" / "bert-f16.bin", "Q4_0")
    for args in ["Q8_0"], ["COPY"], ["Q4_0", "--imatrix", THEIRS], ["Q4_0", "--self-calibrate", "--chunks", 1]:
        assert "calibrate would" not in notes(tmp_path / "m", *args)
    assert "--self-calibrate" in refusal("quantize", tmp_path / "m", "Q2_K_S", status=2)


def test_every_family_writes_or_is_refused(shared, tmp_path):
    models = sorted((shared / "zoo").glob("**/*.gguf"))
    assert len(models) > 30
    for model in models:
        result = ggkit("imatrix", model, *OWN, "-o", tmp_path / "i", "--force", status=None)
        assert "640 tokens" in result.stdout or ("bert" in str(model) and "is an encoder" in result.stderr), model


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--self-calibrate", "-f", TEXT], "takes the place of a text"),
        (["-f", TEXT, "--seed", 1], "--seed applies"),
        (["--self-calibrate", "--parse-special"], "--parse-special applies"),
        (["--self-calibrate", "--chunks", 10**6], "at most 16384 chunks"),
        (["--in-file", THEIRS, "--band", 256], "--band applies"),
        (["-f", TEXT, "--small", "--band", 256], "--small keeps nothing"),
        (["--in-file", f"{THEIRS},{THEIRS}"], "named twice"),
        ([], "--self-calibrate"),
    ],
)
def test_options_that_cannot_be_meant(flags, cause, tmp_path):
    assert cause in refusal("imatrix", TINY_MODEL, *flags, status=2, cwd=tmp_path)


def test_special_tokens_are_parsed_on_request(tmp_path):
    """With nothing but end tokens after the start token, the first layer's input is known."""
    (tmp_path / "text").write_text("</s>" * 40)
    ggkit("quantize", TINY_MODEL, tmp_path / "m", "F32")
    model = read_gguf(tmp_path / "m")
    rows = floats(model.tensors["token_embd.weight"])[[1] + [2] * 15]
    epsilon = model.values["llama.attention.layer_norm_rms_epsilon"]
    inputs = (
        rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * floats(model.tensors["blk.0.attn_norm.weight"])
    )
    for flags in [], ["--parse-special"]:
        file = imatrix(tmp_path / "i", tmp_path / "m", "-f", tmp_path / "text", "-c", 16, "--chunks", 1, *flags)
        assert np.allclose(values(file.tensors[f"{QUERY}.in_sum2"]), (inputs**2).sum(0), rtol=1e-3) == bool(flags)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    imatrix(folder / "a", TINY_MODEL, "-f", TEXT, "-c", 64, "--chunks", 12, "--band", 256)
    imatrix(folder / "b", TINY_MODEL, "-f", ROOT / "LICENSE", "-c", 64, "--chunks", 4, "--band", 256)
    return folder / "a", folder / "b"


def products(file, name):
    """Of a weight whose inputs are one band."""
    sizes = np.sqrt(values(file.tensors[f"{name}.in_sum2"]))
    lower = np.tril_indices(len(sizes))
    owner = file.values.get(f"ggkit.imatrix.same_input.{name}", name)
    return values(file.tensors[f"{owner}.in_corr"])[: len(lower[0])] * np.outer(sizes, sizes)[lower]


def test_merging_adds_sums_and_weighs_means(parts, tmp_path):
    a, b, both = read_gguf(parts[0]), read_gguf(parts[1]), merged(tmp_path / "i", *parts)
    assert {name: (t.type, t.shape) for name, t in both.tensors.items()} == {
        name: (t.type, t.shape) for name, t in a.tensors.items()
    }
    assert both.values["imatrix.chunk_count"] == 16 and len(both.values["imatrix.datasets"]) == 2
    for name, stored in both.tensors.items():
        x, y, found = values(a.tensors[name]), values(b.tensors[name]), values(stored)
        if name.endswith((".in_sum2", ".counts")):
            assert found == pytest.approx(x + y, rel=1e-6)
        elif name.endswith("_sketch"):
            assert found @ found == pytest.approx(0.75 * x @ x + 0.25 * y @ y, rel=0.01)
        elif not name.endswith(".in_corr"):
            assert found == pytest.approx(0.75 * x + 0.25 * y, rel=1e-4, abs=1e-6 * abs(x).max())
    expected = products(a, QUERY) + products(b, QUERY)
    assert np.linalg.norm(products(both, QUERY) - expected) < 0.01 * np.linalg.norm(expected)


def test_the_share_of_own_text_is_kept_merged_and_used(parts, tmp_path):
    key = "ggkit.imatrix.own_share"
    own = imatrix(tmp_path / "own", TINY_MODEL, *OWN, "--band", 256)
    assert own.values[key] == 1 and key not in read_gguf(parts[0]).values
    assert merged(tmp_path / "i", tmp_path / "own", parts[0]).values[key] == pytest.approx(640 / (640 + 768))
    assert key not in imatrix(tmp_path / "i", "--in-file", tmp_path / "own", "--small").values

    command = ["quantize", TINY_MODEL, tmp_path / "out", "Q4_1", "--allow-requantize", "--force"]

    def quantized(*flags):
        ggkit(*command, *flags)
        return read_gguf(tmp_path / "out").tensors

    ggkit("edit", tmp_path / "own", "--remove", key, "-o", tmp_path / "unmarked")
    direct = quantized(*OWN, "--band", 256)
    assert direct == quantized("--imatrix", tmp_path / "own") != quantized("--imatrix", tmp_path / "unmarked")
    ggkit("edit", tmp_path / "own", "--set", f"{key}=f32:2")
    assert "between 0 and 1" in refusal(*command, "--imatrix", tmp_path / "own")


def test_a_text_is_added_to_a_file_in_that_file_s_bands(parts, tmp_path):
    command = [TINY_MODEL, "-f", ROOT / "LICENSE", "-c", 64, "--chunks", 4, "--in-file", parts[0]]
    assert imatrix(tmp_path / "one", *command).tensors == merged(tmp_path / "two", *parts).tensors
    assert "bands of 256, not 512" in refusal("imatrix", *command, "--band", 512, status=2, cwd=tmp_path)


def test_llama_cpp_s_forms_weigh_by_their_tokens(parts, tmp_path):
    (tmp_path / "same").write_bytes(THEIRS.read_bytes())
    new, old = merged(tmp_path / "new", THEIRS, tmp_path / "same"), merged(tmp_path / "old", THEIRS, THEIR_OLD)
    for name, stored in new.tensors.items():
        assert values(stored) == pytest.approx(2 * values(read_gguf(THEIRS).tensors[name]))
        assert values(old.tensors[name]) == pytest.approx(values(stored), rel=1e-4)
    assert "has no correlations" in ggkit("imatrix", "--in-file", f"{THEIRS},{parts[0]}", "-o", tmp_path / "i").stderr
    ours, both = read_gguf(parts[0]), read_gguf(tmp_path / "i")
    assert both.tensors["output.weight.in_sum2"] == ours.tensors["output.weight.in_sum2"]
    assert np.linalg.norm(products(both, QUERY) - products(ours, QUERY)) < 0.01 * np.linalg.norm(products(ours, QUERY))


def test_products_of_the_first_version_become_correlations(tmp_path):
    """Two bands, of which the last needs padding; an input that is never used, and others of very unequal sizes."""
    random = np.random.default_rng(1)
    x = (random.normal(size=(500, 270)) + random.normal(size=(500, 1))) * random.lognormal(0, 4, 270)
    x[:, 9] = 0
    lower = [(i, k) for i in range(270) for k in range(i - i % 256, i + 1)]
    exact = (x.T @ x)[tuple(zip(*lower, strict=True))]
    old = importance_matrix({"w": (x * x).sum(0)}).set("ggkit.imatrix.band", 256, "u32")
    old.tensors["w.in_prod"] = tensor(exact)
    found = values(merged(tmp_path / "new", old.write(tmp_path / "old")).tensors["w.in_corr"])
    sizes = np.linalg.norm(x, axis=0)
    expected = [
        value / (sizes[i] * sizes[k]) if value and i != k else 0 for value, (i, k) in zip(exact, lower, strict=True)
    ]
    assert found == pytest.approx(np.pad(expected, (0, -len(lower) % 32)), abs=1 / 254)


def test_experts_add_up_one_by_one(tmp_path):
    name, sums = "blk.0.ffn_up_exps.weight", np.arange(24).reshape(3, 8)
    stacked, flat = importance_matrix({name: sums}, 10), importance_matrix({name: sums.ravel()}, 4)
    stacked.tensors[f"{name}.counts"] = tensor([[0], [10], [30]])
    both = merged(tmp_path / "i", flat.write(tmp_path / "flat"), stacked.write(tmp_path / "stacked")).tensors
    assert (floats(both[f"{name}.in_sum2"]) == 2 * sums).all() and list(values(both[f"{name}.counts"])) == [4, 14, 34]


@pytest.mark.parametrize(
    ("sums", "cause", "beside_the_model"),
    [
        ({QUERY: np.ones(7)}, f"{QUERY} has 7 x 1 inputs", "does not have the size"),
        ({"blk.0.other.weight": np.ones(7)}, "no entry in common", "names no tensor"),
        ({QUERY: np.ones(128), "blk.5.attn_q.weight": np.ones(128)}, "last layer is blk.5", "blk.5.attn_q"),
    ],
)
def test_a_matrix_of_another_model_is_refused(sums, cause, beside_the_model, parts, tmp_path):
    other = importance_matrix(sums).write(tmp_path / "other")
    assert cause in refusal("imatrix", "--in-file", parts[0], "--in-file", other, cwd=tmp_path)
    assert beside_the_model in refusal("imatrix", TINY_MODEL, "--self-calibrate", "--in-file", other, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [other]


def test_bands_must_agree_and_inputs_stay(parts, tmp_path):
    imatrix(tmp_path / "wide", TINY_MODEL, *OWN)
    files = ["--in-file", f"{parts[0]},{tmp_path / 'wide'}"]
    assert "bands of 1024, but of 256" in refusal("imatrix", *files, cwd=tmp_path)
    assert "input" in refusal("imatrix", *files, "--small", "-o", tmp_path / "wide", "--force")


def test_the_small_form_is_llama_cpp_s(parts, tmp_path):
    small, full = imatrix(tmp_path / "i", "--in-file", parts[0], "--small"), read_gguf(parts[0])
    assert small.tensors == {name: t for name, t in full.tensors.items() if name.endswith((".in_sum2", ".counts"))}
    assert small.values["imatrix.datasets"] == ["text.txt"]
    assert not any(key.startswith("ggkit.imatrix") for key in small.values)
    direct = imatrix(tmp_path / "j", TINY_MODEL, "-f", TEXT, "-c", 64, "--chunks", 12, "--small")
    assert (direct.tensors, direct.values) == (small.tensors, small.values)


def test_llama_quantize_reads_every_form(parts, llama, tmp_path):
    imatrix(tmp_path / "small", "--in-file", parts[0], "--small")
    merged(tmp_path / "converted", THEIR_OLD)

    def quantized(*flags):
        command = [llama / "llama-quantize", "--allow-requantize", *flags, TINY_MODEL, tmp_path / "out", "Q4_1", "1"]
        subprocess.run(command, check=True, capture_output=True)
        return read_gguf(tmp_path / "out").tensors

    assert quantized("--imatrix", tmp_path / "small") == quantized("--imatrix", parts[0]) != quantized()
    assert quantized("--imatrix", tmp_path / "converted") == quantized("--imatrix", THEIR_OLD)


def test_a_released_matrix_shrinks_and_prices_as_before(shared, tmp_path):
    folder = shared / "released" / "8b26678"
    old = shutil.copy(folder / "imatrix.gguf", tmp_path / "old")
    merged(tmp_path / "new", old)
    command = ["quantize", folder / "migrated.gguf", "--allow-requantize", "--target-bpw", 5, "--dry-run", "--json"]
    before, after = (json.loads(ggkit(*command, "--imatrix", tmp_path / name).stdout) for name in ("old", "new"))
    assert after["estimated_divergence"] == pytest.approx(before["estimated_divergence"], rel=0.05)
    assert (tmp_path / "new").stat().st_size < 0.45 * old.stat().st_size
