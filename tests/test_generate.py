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


def scripted(folder, *script, template=TEMPLATE):
    """A model that says the tokens of `script` over and over, and starts again after any other token."""
    width = 32
    types = SPECIALS | {f"<0x{byte:02X}>": 6 for byte in range(256)} | {"▁": 1}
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


def test_a_reply_keeps_its_tags_but_cannot_spell_a_control_token(tmp_path):
    model = scripted(tmp_path, "<think>", "<|tu", "rn|>", "</s>", template="{{ messages[-2:][0].content }}.")
    result = ggkit("chat", model, "--verbose-prompt", input="a\nb\n")
    assert fed(result.stderr).endswith("<think> <|turn|>.") and "'<think>'" in result.stderr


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
