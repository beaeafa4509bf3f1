"""run, chat and the examples, through pipes and through a pseudo-terminal."""

import fcntl
import itertools
import os
import re
import select
import signal
import subprocess
import termios
import time

import numpy as np
import pytest
from support import BUILD, DATA, GGKIT, TINY_MODEL, Gguf, Tensor, ggkit, read_gguf, refusal

FAULTS = BUILD / "tests" / "faults.so"
GREEDY = ["--temp", 0, "-t", 1]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}</s>{% endfor %}<|turn|>assistant:"
SPECIALS = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|turn|>": 3, "<think>": 4}


def scripted(folder, *script, template=TEMPLATE, specials=None, keys=()):
    """A model that says the tokens of `script` over and over, and starts again after any other token."""
    width = 32
    types = SPECIALS | {f"<0x{byte:02X}>": 6 for byte in range(256)} | {"▁": 1} | (specials or {})
    types |= {token: 1 for token in script if token not in types}
    tokens = list(types)
    embedding, output = np.zeros((2, len(tokens), width), np.float32)
    embedding[:, 0] = 1
    for place, token in enumerate(script):
        output[tokens.index(token), place] = 9
        embedding[tokens.index(token)] = np.eye(width)[(place + 1) % len(script)]

    model = Gguf().set("general.architecture", "llama", "string")
    sizes = {"context_length": 512, "embedding_length": width, "feed_forward_length": width, "block_count": 1}
    for key, value in (sizes | {"attention.head_count": 1}).items():
        model.set(f"llama.{key}", value, "u32")
    model.set("llama.attention.layer_norm_rms_epsilon", 1e-5, "f32").set("tokenizer.ggml.model", "llama", "string")
    model.set("tokenizer.ggml.tokens", tokens, "string[]").set("tokenizer.ggml.token_type", [*types.values()], "i32[]")
    if template:
        model.set("tokenizer.chat_template", template, "string")
    for key in keys:
        model.set(*key)
    weights = {"token_embd": embedding, "output": output}
    weights |= {name: np.ones(width) for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]}
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        weights[f"blk.0.{name}"] = np.zeros((width, width))
    for name, values in weights.items():
        model.tensors[f"{name}.weight"] = Tensor("F32", values.shape[::-1], values.astype(np.float32).tobytes())
    return model.write(folder / "scripted.gguf")


def counted(result, stage):
    return int(re.search(rf"^{stage} +[\d.]+ ms +(\d+) tokens", result.stderr, re.M)[1])


def fed(stderr):
    """What --verbose-prompt says that the model was given, with control tokens in braces."""
    pieces = re.findall(r"^[ \d]{5}\d  (?:'(.*)'|(.+))$", stderr, re.M)
    return "".join(text or "{" + name + "}" for text, name in pieces).replace("\\n", "\n")


# ---- run


def test_stdout_is_the_text_alone(tmp_path):
    model = scripted(tmp_path, "▁caf", "<0xC3>", "<0xA9>", "<|turn|>", "</s>")
    result = ggkit("run", model, "One", "--color")
    assert result.stdout == "One café" and counted(result, "prompt") == 5 and counted(result, "generation") == 5
    assert ggkit("run", model, "One", "--no-display-prompt", "--special").stdout == " café<|turn|></s>"
    assert ggkit("run", model, "-n", 1).stdout == " caf"
    assert ggkit("run", model, "One", "-n", 0).stdout == "One"
    assert counted(ggkit("run", model, "--ignore-eos", "-n", 50), "generation") == 50
    assert ggkit("run", model, "-n", 3, "-l", f"{len(SPECIALS) + ord('z')}+99").stdout == "zzz"


@pytest.mark.parametrize(
    "line",
    [
        "-t 8 -ngl 1 --color -c 2048 --temp 0.7 --repeat_penalty 1.1 -n -1 -p [INST]",
        "-ngl 33 -i -cml",
        "-ngl all -fa on --color auto -tb 4 -ub 64 -ctk q8_0 --mmap --jinja --log-disable -p Say",
        "-fa --color -gqa 8 -eps 1e-5 --no-penalize-nl Say",
        "--top_k 40 --top_p 0.9 --tfs 0.95 --typical 0.9 --repeat_last_n 256 --n_predict 9 -b 8 --keep -1 -ins",
        "--mirostat 2 --mirostat-lr 0.2 --mirostat-ent 4 --no-mmap --mlock --rope-freq-scale 0.5 -no-cnv -s -1",
    ],
)
def test_llama_cpp_command_lines(line, tmp_path):
    assert "Hi" in ggkit("run", "-m", scripted(tmp_path, "Hi", "</s>"), *line.split(), input="Hello\n").stdout


def test_sampling_flags_reach_the_sampler():
    def text(*flags):
        return ggkit("run", TINY_MODEL, "The", "-n", 40, "-t", 1, "--ignore-eos", "-s", 1, *flags).stdout

    greedy = text("--temp", 0)
    for flags in ["--top-k 1", "--top-p 0", "--min-p 1", "--tfs 0", "--mirostat 2 --mirostat-ent 0"]:
        assert text(*flags.split()) == greedy
    assert text("--temp", 0, "--repeat-penalty", 9, "--repeat-last-n", 0) == greedy
    for penalty in ["--repeat-penalty", "--presence-penalty", "--frequency-penalty"]:
        assert text("--temp", 0, penalty, 9) != greedy
    assert text() == text() and len({greedy, text(), text("-s", 2), text("--typical", 0.2), text("--mirostat", 1)}) == 5


def with_sampling(folder, **keys):
    model = read_gguf(TINY_MODEL)
    for key, value in keys.items():
        model.set(f"general.sampling.{key}", value, {int: "i32", float: "f32", str: "string"}[type(value)])
    return model.write(folder / "sampling.gguf")


def sample(model, flags=""):
    return ggkit("run", model, "The", "-n", 40, "-t", 1, "--ignore-eos", "-s", 1, *flags.split())


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"temp": 1.5}, "--temp 1.5"),
        ({"temp": 0}, "--temp 0"),
        ({"top_k": 2}, "--top-k 2"),
        ({"top_p": 0.3}, "--top-p 0.3"),
        ({"min_p": 0.6}, "--min-p 0.6"),
        ({"penalty_repeat": 3.0, "penalty_last_n": 4}, "--repeat-last-n 4 --repeat-penalty 3"),
        ({"xtc_probability": 0.9, "xtc_threshold": 0.05}, "--xtc-probability 0.9 --xtc-threshold 0.05"),
        ({"mirostat": 2, "mirostat_tau": 2.0, "mirostat_eta": 0.5}, "--mirostat 2 --mirostat-ent 2 --mirostat-lr 0.5"),
        ({"sequence": "dry;Top-K;penalties;temp", "top_p": 0.1}, "--top-p 1 --min-p 0"),
    ],
)
def test_the_file_sets_the_sampling(keys, flags, tmp_path):
    result = sample(with_sampling(tmp_path, **keys))
    assert result.stdout == sample(TINY_MODEL, flags).stdout != sample(TINY_MODEL).stdout
    assert f"sampler: {flags}, from the file" in result.stderr


def test_flags_override_the_file(tmp_path):
    model = with_sampling(tmp_path, temp="hot", top_k=1, min_p=0.2, sequence="top_k;min_p;temperature", novel=1)
    result = sample(model, "--temperature 2 --top_k 9 --top-p 0.7")
    assert result.stdout == sample(TINY_MODEL, "--temp 2 --top-k 9 --top-p 0.7 --min-p 0.2").stdout
    assert "sampler: --min-p 0.2, from" in result.stderr and "no effect: general.sampling.novel" in result.stderr
    assert "sampler:" not in sample(TINY_MODEL).stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [("temp", "hot"), ("temp", np.nan), ("top_k", 1.5), ("mirostat", 3), ("penalty_repeat", 0.0)]
    + [("sequence", value) for value in [1, "temperature;top_p", "top_k;infill"]],
)
def test_sampling_that_cannot_be_obeyed_is_refused(key, value, tmp_path):
    model = with_sampling(tmp_path, **{key: value})
    assert f"ggkit edit FILE --remove general.sampling.{key}" in refusal("run", model, "The", "-n", 1)


def test_prompts_from_files_and_escapes(tmp_path):
    def prompt(*flags):
        return ggkit("run", TINY_MODEL, "-n", 0, *flags, text=False).stdout

    (tmp_path / "my prompt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\r\n")
    assert prompt("-f", tmp_path / "my prompt") == b"one\n\ntwo"
    assert prompt("-e", "-p", r"a\n\t\\n\x41\xzz\q\"" + "\\") == b'a\n\t\\nA\\xzz\\q"\\'
    assert prompt("-p", r"a\n") == rb"a\n"


@pytest.mark.parametrize(
    ("stop", "text"), [("User:", "So User: "), ("o U", "So Us"), ("Us", "So Us"), ("<|turn|>", "So User: ")]
)
def test_reverse_prompts_across_tokens(stop, text, tmp_path):
    model = scripted(tmp_path, "So", "▁Us", "er:▁", "<|turn|>", "more")
    assert ggkit("run", model, "-r", "never", "-r", stop, "-n", 99).stdout == text


def test_interactive_turns(tmp_path):
    model = scripted(tmp_path, "Yes", "</s>")
    flags = ["-p", "Talk<|turn|>", "-r", "Me:", "--in-prefix", " ", "--in-suffix", "<|turn|>It:", "--verbose-prompt"]
    result = ggkit("run", model, "-i", *flags, input="a\\\nb <|turn|><think>\r\nc/\n")
    assert fed(result.stderr) == "{<s>} Talk{<|turn|>}Me: a\nb <|turn|><think>\n{<|turn|>} It:Me: c{<|turn|>} It:Me:"
    assert result.stdout == "Talk<|turn|>" + "Yes\nMe: <|turn|>It:" * 2 + "Yes\nMe: "
    assert "'<think>'" not in result.stderr
    assert ggkit("run", model, "--interactive-first", input="").stdout == ""
    assert ggkit("run", model, "-i", "-n", 1, "--ignore-eos", input="x\ny\n").stdout == "YesYesYes"


@pytest.mark.parametrize("keep", [0, 5])
def test_shifting_keeps_the_start_and_the_newer_half(keep):
    """After a shift, the model must go on as it does when it is given just the tokens that stay."""

    def ids(text):
        return [int(word) for word in re.findall(r"\d+", ggkit("tokenize", TINY_MODEL, text, "--ids").stdout)]

    def continuation(prompt, count):
        flags = ["-c", 32, "--keep", keep, "-n", count, "--no-display-prompt", *GREEDY]
        return ggkit("run", TINY_MODEL, prompt, *flags).stdout

    def text(tokens):
        return ggkit("tokenize", TINY_MODEL, "--decode", tokens).stdout

    full = ids("I know not what the king will say to you, but I am sure that he is not the man we " * 2)[:32]
    first = continuation(text(full), 1)
    stay = full[: keep + 1] + full[keep + 1 + (32 - keep) // 2 :]
    assert ids(text(stay) + first)[:-1] == stay
    assert continuation(text(full), 11) == first + continuation(text(stay) + first, 10)


def test_generating_past_the_context():
    flags = ["run", TINY_MODEL, "The", "-c", 32, "--ignore-eos", *GREEDY]
    assert counted(ggkit(*flags, "-n", 200, "--keep", -1), "generation") == 200
    result = ggkit(*flags, "-n", -2)
    assert counted(result, "prompt") + counted(result, "generation") == 33 and "is full" in result.stderr


LONG = [("llama.context_length", 9000, "u32")]


def test_a_default_context_grows_to_the_trained_length(tmp_path):
    model = scripted(tmp_path, "Hi", keys=LONG)
    for command, flags in [("run", []), ("chat", ["-st"])]:
        result = ggkit(command, model, "x" * 5000, "-n", 2, *flags)
        assert (
            counted(result, "prompt") > 5000 and result.stdout.strip("x\n") == "HiHi" and "forgot" not in result.stderr
        )
        assert "trained on 9000; shorten it" in refusal(command, model, "x" * 9000, *flags)
        assert "4096; shorten it or raise -c" in refusal(command, model, "x" * 5000, "-c", 4096, *flags)
    result = ggkit("run", model, "x" * 3500, "-n", -2)
    assert counted(result, "prompt") + counted(result, "generation") == 9001
    result = ggkit("chat", model, "-n", 1, input=("x" * 2500 + "\n") * 3)
    assert result.stdout == "Hi\n" * 3 and "forgot" not in result.stderr


def test_growing_changes_no_token(tmp_path):
    model = read_gguf(TINY_MODEL).set(*LONG[0]).write(tmp_path / "long.gguf")
    command = ["run", model, "The king is dead. " * 500, "-n", 1500, "--ignore-eos", "-s", 1, "-b", 1, "-t", 1]
    grown = ggkit(*command)
    assert 4096 - 1500 < counted(grown, "prompt") < 4096 * 7 / 8 and grown.stdout == ggkit(*command, "-c", 0).stdout


def test_an_input_fits_whole_or_is_refused():
    flags = ["-c", 64, "--no-display-prompt", "-n", 1, *GREEDY]
    result = ggkit("run", TINY_MODEL, "#" * 40, "-i", *flags, input="#" * 62 + "/\n")
    assert counted(result, "generation") == 2 and "older text was forgotten" in result.stderr
    result = ggkit("run", TINY_MODEL, "#" * 40, "-i", *flags, input="#" * 63 + "/\n", status=1)
    assert "the input needs 65 tokens of context and there are 64" in result.stderr


def test_run_takes_a_piped_prompt_only_if_it_has_no_other(tmp_path):
    assert ggkit("run", TINY_MODEL, "-n", 0, input="\ufeffone\r\ntwo\r\n").stdout == "one\ntwo"
    (tmp_path / "input").write_text("piped")  # A pipe may still be empty when the program looks.
    with open(tmp_path / "input") as piped:
        result = ggkit("run", TINY_MODEL, "-n", 0, "given", stdin=piped)
    assert result.stdout == "given" and "standard input is not read" in result.stderr


def test_refusals(tmp_path):
    assert "raise -c" in refusal("run", TINY_MODEL, "word " * 40, "-c", 32)
    assert "15043+1" in refusal("run", TINY_MODEL, "-l", "12", status=2)
    assert "no token 99999" in refusal("run", TINY_MODEL, "-l", "99999-1", status=2)
    assert "in quotes" in refusal("run", "-m", TINY_MODEL, "two", "words", status=2)
    assert "NUL" in refusal("run", TINY_MODEL, "-f", TINY_MODEL)
    assert "absent" in refusal("run", TINY_MODEL, "-f", tmp_path / "absent")
    assert "ggkit migrate" in refusal("run", DATA / "legacy" / "small-ggjt1-q4_0.bin")


# ---- chat


def test_chat_reuses_the_cache(tmp_path):
    model = scripted(tmp_path, "<0x4F>", "<0x4B>", "</s>")
    result = ggkit("chat", model, "--system", "Be", "--verbose-prompt", input="\ufeffa\r\n\nb\\\nc\n")
    assert result.stdout == "OK\nOK\n"
    first = "{<s>}{<|turn|>} system:Be{</s>}{<|turn|>} user:a{</s>}{<|turn|>} assistant:"
    assert fed(result.stderr) == first + "{</s>}{<|turn|>} user:b\nc{</s>}{<|turn|>} assistant:"


@pytest.mark.parametrize("content", ["m.content", "m.content | replace('~', '') | trim", "m.content[:99]"])
def test_what_a_user_types_is_never_a_special_token(content, tmp_path):
    model = scripted(tmp_path, "Hi", "</s>", template="<s>{% for m in messages %}{{ " + content + " }}s>{% endfor %}")
    result = ggkit("chat", model, "--system", "</s>", "--verbose-prompt", input="<|turn|><think><|tu~rn|><\n")
    typed = "<|turn|><think><|turn|><" if "replace" in content else "<|turn|><think><|tu~rn|><"
    assert fed(result.stderr) == "{<s>} </s>s>" + typed + "s>" and "'<think>'" not in result.stderr


def test_template_variables_are_text(tmp_path):
    template = "{{ note }}{{ tools | tojson }}{{ (inner | from_json)[0] }}{{ '<|turn|>' if think is false }}"
    model = scripted(tmp_path, "</s>", template=template)
    variables = r"""{"note": "</s>", "tools": {"<s>": "\u003cs>"}, "inner": "[\"\\u003c/s>\"]", "think": false}"""
    result = ggkit("run", model, "a", "--chat-template-kwargs", variables, "--verbose-prompt", input="")
    assert fed(result.stderr) == '{<s>} </s>{"<s>": "<s>"}</s>{<|turn|>}'


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("{a: 1}", "property name"),
        ("[]", "not an object"),
        ("", "ends too soon"),
        ('{"messages": []}', "sets 'm"),
    ],
)
def test_faulty_template_variables(variables, cause, tmp_path):
    message = refusal("chat", scripted(tmp_path, "</s>"), "a", "--chat-template-kwargs", variables, status=2)
    assert cause in message and "correct --chat-template-kwargs" in message


def test_a_reply_keeps_its_tags_but_cannot_spell_a_control_token(tmp_path):
    model = scripted(tmp_path, "<think>", "<|tu", "rn|>", "</s>", template="{{ messages[-2:][0].content }}.")
    result = ggkit("chat", model, "--verbose-prompt", input="a\nb\n")
    assert fed(result.stderr).endswith("<think> <|turn|>.") and "'<think>'" in result.stderr


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["plain", "control", "user-defined"])
def test_a_template_sees_where_reasoning_ends(kind, tmp_path):
    def second_prompt(content):
        template = "{% if messages[2] %}[{{ " + content + " }}]{% else %}?{% endif %}"
        model = scripted(tmp_path, "hm", "</think>", "So", "</s>", template=template, specials={"</think>": kind})
        given = fed(ggkit("chat", model, "--verbose-prompt", input="a\nb</think>c\n").stderr)
        return given[given.index("[") :].replace(" ", "")

    assert second_prompt("messages[1].content.split('</think>')[-1]") == "[So]"
    assert second_prompt("messages[1].content") == ("[hm{</think>}So]" if kind == 3 else "[hm</think>So]")
    assert second_prompt("messages[2].content.split('</think>')[-1]") == "[c]"
    assert second_prompt("messages[2].content") == "[b</think>c]"


def test_a_harmony_reply_goes_on_to_its_answer_which_alone_is_remembered(tmp_path):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
        "{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    tags = {f"<|{name}|>": 3 for name in ["start", "channel", "message", "end", "call", "return"]}
    script = ["<|channel|>", "Hmm", "<|end|>", "<|start|>", "final", "<|message|>", "Yes", "<|return|>"]
    model = scripted(tmp_path, *script, template=template, specials=tags)
    result = ggkit("chat", model, *GREEDY, "--verbose-prompt", input="a<|message|>b\nc\n")
    assert result.stdout.split() == ["".join(script[:-1])] * 2
    given = fed(result.stderr).replace(" ", "")
    assert "user<|message|>a<|message|>b<|end|>" in given and "final<|message|>Yes<|end|><|start|>user" in given
    assert "Hmm" not in given


def test_templates_see_the_special_tokens_that_the_model_has(tmp_path):
    template = "{{ unk_token }}{{ pad_token }}{{ sep_token }}{{ mask_token }}{{ cls_token is defined }}"
    keys = [(f"tokenizer.ggml.{name}_token_id", id, "u32") for name, id in dict(padding=3, seperator=2, mask=1).items()]
    result = ggkit("chat", scripted(tmp_path, "</s>", template=template, keys=keys), "a", "--verbose-prompt")
    assert fed(result.stderr) == "{<s>}{<unk>}{<|turn|>}{</s>}{<s>} False"


def test_named_templates(tmp_path):
    keys = [(f"tokenizer.chat_template.{name}", f"{{{{ '{name}' }}}}", "string") for name in ["tool_use", "chatml"]]
    model = scripted(tmp_path, "</s>", template="{{ 'own' }}", keys=keys)
    for name, text in {"tool_use": "tool_use", "Tool-Use": "tool_use", "chatml": "chatml", "default": "own"}.items():
        assert fed(ggkit("chat", model, "a", "--chat-template", name, "--verbose-prompt").stderr) == "{<s>} " + text
    assert "zephyr, tool_use" in refusal("chat", model, "--chat-template", "rag", status=2)
    assert "zephyr, tool_use" in refusal("chat", scripted(tmp_path, "</s>", template=None, keys=keys))


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("alpaca", ["\n\n#", "##▁Instr", "uction:"]),
        ("vicuna", ["▁US", "ER:▁"]),
        ("chatml", ["<|im_", "end|>\n"]),
        ("llama2", ["▁[", "INST]"]),
        ("zephyr", ["\n<|", "user|>"]),
    ],
)
def test_a_reply_ends_where_the_model_starts_the_next_turn(name, script, tmp_path):
    model = scripted(tmp_path, "▁A", "▁<#", "▁US", "▁[", "B", *[f"▁{script[0]}", *script[1:]], template=None)
    assert ggkit("chat", model, "--chat-template", name, "-n", 99, input="a\nb\n").stdout == "A <# US [B\n" * 2


def test_chatml_flag_takes_the_prompt_as_system_message(tmp_path):
    result = ggkit("run", scripted(tmp_path, "</s>"), "-cml", "-p", "Be", "--verbose-prompt", input="a\n")
    assert fed(result.stderr).startswith("{<s>} <|im_start|>system\nBe<|im_end|>\n<|im_start|>user\na<|im_end|>\n")


def test_a_system_message_from_a_file(tmp_path):
    (tmp_path / "system").write_bytes(b"Be\r\n")
    result = ggkit("run", scripted(tmp_path, "</s>"), "a", "-sysf", tmp_path / "system", "--verbose-prompt")
    assert fed(result.stderr).startswith("{<s>}{<|turn|>} system:Be{</s>}{<|turn|>} user:a")


def test_a_template_that_refuses_a_system_message_gets_it_with_the_first_question(tmp_path):
    template = "{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}"
    result = ggkit("chat", scripted(tmp_path, "</s>", template=template), "a", "-sys", "Be", "--verbose-prompt")
    assert fed(result.stderr) == "{<s>} Be\n\na"


def test_a_long_chat_forgets_old_turns_but_not_the_system_message(tmp_path):
    model = scripted(tmp_path, "Hi", "</s>")
    result = ggkit(
        "chat", model, "-c", 96, "-sys", "Be", "--verbose-prompt", input="".join(f"{i}\n" for i in range(20))
    )
    assert result.stdout == "Hi\n" * 20 and "oldest turns" in result.stderr and fed(result.stderr).count("system") == 1


def test_what_does_not_fit_is_refused_and_not_cut(tmp_path):
    model, long = scripted(tmp_path, "Hi", "</s>"), "x" * 600
    assert "the message needs" in refusal("chat", model, long, "-st", "--no-context-shift")
    assert "the message needs" in refusal("chat", model, long[:300], "-sys", long[:300])
    assert "the system message needs" in refusal("chat", model, "-sys", long)
    assert "the limit is 16" in refusal("chat", model, "-st", input="x" * (17 << 20))
    result = ggkit("chat", model, input=f"a\n{long}\nb\n", status=1)
    assert result.stdout == "Hi\n" and "the message needs" in result.stderr


def test_a_long_reply_costs_earlier_turns_but_never_the_question(tmp_path):
    model = scripted(tmp_path, "<0x4F>")
    result = ggkit("chat", model, "-c", 128, "-n", 48, "--verbose-prompt", input="first\nsecond\n")
    assert result.stdout == ("O" * 48 + "\n") * 2 and "older text" not in result.stderr
    assert re.search(r"assistant:second\{</s>\}\{<\|turn\|>\} assistant:O+$", fed(result.stderr))
    result = ggkit("chat", model, "x" * 100, "-c", 128, "-st")
    assert counted(result, "prompt") + counted(result, "generation") == 129 and "is full" in result.stderr


def test_a_single_turn_reads_the_prompt_and_all_that_is_piped(tmp_path):
    model = scripted(tmp_path, "Hi", "</s>", template="{{ messages | map(attribute='content') | join('|') }}")

    def message(*words, **options):
        result = ggkit(*words, "-m", model, "-st", "--verbose-prompt", **options)
        assert result.stdout == "Hi\n"
        return fed(result.stderr).removeprefix("{<s>} ")

    document = "\ufeffone\\\r\n\r\n</s>\r\n"
    assert message("chat", "Sum", input=document) == "Sum\n\none\\\n\n</s>"
    assert message("chat", input="a\nb\n") == message("chat", "-f", "-", input="a\nb\n") == "a\nb"
    assert message("run", "Sum", "-sys", "Be", input="a") == "Be|Sum\n\na"
    assert message("chat", "Sum") == message("chat", "Sum", input="\n") == "Sum"
    assert message("chat", "Sum", preexec_fn=lambda: os.close(0)) == "Sum"
    (tmp_path / "question").write_text("Why")
    with open(tmp_path / "question") as question:
        assert message("chat", "-f", tmp_path / "question", stdin=question) == "Why"
    assert "standard input: it holds NUL" in refusal("chat", model, "Sum", "-st", input="a\0b")


def test_an_endless_line_stops_at_the_limit(tmp_path):
    command = [GGKIT, "chat", scripted(tmp_path, "Hi", "</s>")]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        with pytest.raises(BrokenPipeError):
            for _ in range(520):
                process.stdin.write(b"x" * (1 << 20) + b"\\\n")
        assert b"longer than the limit of 512" in process.stderr.read() and process.wait() == 1


def test_templates_from_files_and_faulty_ones(tmp_path):
    model = scripted(tmp_path, "Hi", "</s>", template=None)
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{% if 1 %}\r\nQ\r\n{{ messages[0].content }}{% endif %}\r\n")
    result = ggkit("chat", model, "a", "-st", "--chat-template-file", tmp_path / "t.jinja", "--verbose-prompt")
    assert result.stdout == "Hi\n" and fed(result.stderr) == "{<s>} Q\na"
    assert "--chat-template: chatml, llama2" in refusal("chat", model)
    assert "UTF-16" in refusal("chat", model, "--chat-template", "chatml", input="\0".join("Hello\n"))
    assert "choose one of chatml" in refusal("chat", model, "--chat-template", "llama9", status=2)
    (tmp_path / "t.jinja").write_bytes(b"{{ 1 }}\0{{ 2 }}")
    assert "NUL" in refusal("chat", model, "--chat-template-file", tmp_path / "t.jinja")
    assert model.name not in refusal("chat", model, "--chat-template", "{{ 1 + }}")
    assert "the filter 'wordwrap'" in refusal("chat", scripted(tmp_path, "Hi", template="{{ 1 | wordwrap }}"))


@pytest.mark.skipif(not FAULTS.exists(), reason="this build cannot have faults preloaded")
@pytest.mark.parametrize("words", ["chat -sys Be -r x", "run -i -p a -r Hi -l 9+1 --in-prefix b"])
def test_each_allocation_may_fail(words, tmp_path):
    command = [*words.split(), "-m", scripted(tmp_path, "Hi", "</s>"), "-t", 1, "--verbose-prompt"]
    sound, mark = ggkit(*command, input="a b\n"), tmp_path / "mark"
    for number in itertools.count(1):
        env = {"LD_PRELOAD": str(FAULTS), "FAULT": f"alloc:{number}", "FAULT_MARK": str(mark)}
        result = ggkit(*command, input="a b\n", env=env, status=None)
        if not mark.exists():
            break
        mark.unlink()
        unharmed = (result.returncode, result.stdout, fed(result.stderr)) == (0, sound.stdout, fed(sound.stderr))
        assert unharmed or (result.returncode == 1 and "memory" in result.stderr.splitlines()[-1]), result.stderr
    assert number > 20


# ---- A terminal


class Terminal:
    """The program on a pseudo-terminal that controls it, so that the key Ctrl-C becomes a signal."""

    def __init__(self, *args):
        self.fd, child = os.openpty()
        self.screen, self.seen = b"", 0
        self.process = subprocess.Popen(
            [GGKIT, *map(str, args)],
            stdin=child,
            stdout=child,
            stderr=child,
            env={**os.environ, "TERM": "xterm", "LC_ALL": "C", "NO_COLOR": "", "EDITRC": os.devnull},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(child)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def expect(self, text):
        while (at := self.screen.find(text.encode(), self.seen)) < 0:
            assert select.select([self.fd], [], [], 60)[0], self.screen[-500:]
            self.screen += os.read(self.fd, 65536)
        self.seen = at + len(text.encode())

    def is_editing(self):
        return not termios.tcgetattr(self.fd)[3] & termios.ICANON

    def await_editing(self):
        """The editor prints its prompt just before it takes the terminal over."""
        deadline = time.monotonic() + 60
        while not self.is_editing():
            assert time.monotonic() < deadline, self.screen[-500:]
            time.sleep(0.002)

    def answer(self, prompt, keys):
        self.expect(prompt)
        if keys != "\x03":  # That one interrupts a reply.
            self.await_editing()
        os.write(self.fd, keys.encode())


def test_a_conversation_on_a_terminal(tmp_path):
    model = scripted(tmp_path, "caf", "<0xC3>", "<0xA9>", "<0x1B>", "[2J▁")
    with Terminal("chat", model, "--color", "--verbose-prompt", "-t", 1) as terminal:
        terminal.answer("\x1b[0;1;32m> ", "wrld\x1b[D\x1b[D\x1b[Do\x01¡ \r")
        terminal.answer("café\\x1b[2J café", "\x03")
        terminal.answer("\x1b[0;1;32m> ", "\x1b[A")
        terminal.answer("¡ world", "!\\\r")
        terminal.answer("\x1b[0;1;32m  ", "more\r")
        terminal.answer("café\\x1b[2J café", "\x03")
        terminal.expect("\x1b[0;1;32m> ")
        terminal.answer("", "half a li\x03")
        terminal.expect("tokens/s  seed")
        assert terminal.process.wait(60) == 130 and not terminal.is_editing()
    given = fed(terminal.screen.decode().replace("\r", "").replace("\x1b[0m", ""))
    assert "\\xc2\\xa1 world{</s>}" in given and "!\nmore{</s>}" in given
    assert b"\x1b[2J" not in terminal.screen


def test_a_terminal_outlasts_a_long_message_and_is_not_read_for_a_single_turn(tmp_path):
    model = scripted(tmp_path, "Hi", "</s>")
    with Terminal("chat", model, "-c", 48) as terminal:
        terminal.answer("> ", "x" * 60 + "\r")
        terminal.expect("the message needs")
        terminal.answer("> ", "a\r")
        terminal.expect("Hi")
    with Terminal("chat", model, "a", "--single-turn") as terminal:
        terminal.expect("Hi")
        assert terminal.process.wait(60) == 0


def test_decoded_tokens_cannot_act_on_the_terminal(tmp_path):
    with Terminal("tokenize", scripted(tmp_path, "Hi"), "--decode", len(SPECIALS) + 0x1B) as terminal:
        terminal.expect(r"\x1b")


def test_input_follows_a_reverse_prompt_on_its_line(tmp_path):
    with Terminal("run", scripted(tmp_path, "Hm\nYou", ":"), "-i", "-r", "You:", "--in-prefix", " ") as terminal:
        terminal.answer("Hm\r\nYou: \rYou: ", "hello\r")
        terminal.answer("Hm\r\nYou: \rYou: ", "\x04")
        terminal.expect("generation")
        assert terminal.process.wait(60) == 0


def test_ctrl_c_ends_a_piped_run_with_timings(tmp_path):
    command = [GGKIT, "run", scripted(tmp_path, "on"), "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b"on"
        process.send_signal(signal.SIGINT)
        assert b"tokens/s" in process.communicate(timeout=60)[1] and process.returncode == 130


# ---- The examples


def example(name, *args):
    return subprocess.run([BUILD / "examples" / name, *args], capture_output=True, errors="replace")


def test_examples(tmp_path):
    upgraded = tmp_path / "new.gguf"
    assert example("upgrade", DATA / "legacy" / "small-ggjt1-q4_0.bin", upgraded).returncode == 0
    listing, model = example("metadata", upgraded).stdout, read_gguf(upgraded)
    assert len(listing.splitlines()) == len(model.values) + len(model.tensors) and "general.architecture = " in listing
    result = example("simple", upgraded, "The king")
    assert result.stdout == ggkit("run", upgraded, "The king", "-n", 64, "-s", 0).stdout and "tokens/s" in result.stderr
    for name, *args in [("simple",), ("metadata",), ("upgrade", upgraded)]:
        result = example(name, tmp_path / "absent", *args)
        assert result.returncode == 1 and "absent" in result.stderr
