"""chat on a pseudo-terminal: pasting, commands and reasoning."""

import json
import os
import re
import signal
import termios

import pytest
from support import ggkit, refusal
from test_generate import GREEDY, LONG, TEMPLATE, Terminal, fed, scripted

MARKS_ON, MARKS_OFF, DIM, PLAIN = "\x1b[?2004h", "\x1b[?2004l", "\x1b[0;2m", "\x1b[0m"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Chat(Terminal):
    def __init__(self, model, *flags):
        super().__init__("chat", model, *GREEDY, *flags)
        self.file = model.parent / "saved.json"

    def enter(self, keys, outcome="Hi"):
        self.answer("\n> ", keys + "\r")
        self.expect(outcome)

    def messages(self):
        self.enter(f"/save {self.file}", "saved ")
        return [message["content"] for message in json.loads(self.file.read_text())]

    def is_restored(self):
        """After the program's end. Both ends of a pseudo-terminal share their modes."""
        self.expect(MARKS_OFF)
        status = self.process.wait(60)
        assert termios.tcgetattr(self.fd)[3] & termios.ECHO and not self.is_editing()
        return status


@pytest.fixture
def model(tmp_path):
    return scripted(tmp_path, "Hi", "</s>")


# ---- Pasting


def test_a_pasted_block_is_one_message(model):
    with Chat(model) as chat:
        chat.enter("Fix: " + pasted("a\r\tb\r\n\r\né\n/exit\r") + "Why?")
        chat.enter(pasted("/exit\r"))
        chat.enter("\x1b[A")
        chat.enter(pasted(" /x\\"))
        chat.enter(pasted("\x1b[2J\x01\x15\x04\x1b[201\0") + pasted(""))
        chat.enter(pasted("/gone") + "\x15/help", "/regen")
        expected = ["Fix: a\n\tb\n\né\n/exit\nWhy?", "/exit", "/exit", " /x\\", "\x1b[2J\x01\x15\x04\x1b[201"]
        assert chat.messages()[::2] == expected
    assert MARKS_ON.encode() in chat.screen and b"\x1b[2J" not in chat.screen and b"\x15" not in chat.screen


def test_a_paste_that_the_screen_cannot_hold_is_folded(tmp_path):
    tall, wide = "/exit\n" + "é\n" * 40, "x" * 5000
    with Chat(scripted(tmp_path, "Hi", "</s>", keys=LONG)) as chat:
        chat.answer("\n> ", pasted(tall))
        chat.answer("[paste 1: 41 lines]", "and " + pasted(tall) + "\r")
        chat.expect("Hi")
        chat.enter("\x1b[A")
        chat.enter(pasted(wide) + "[paste 9]")
        assert chat.messages()[::2] == [f"{tall}and {tall[:-1]}"] * 2 + [wide + "[paste 9]"]


def test_a_paste_during_a_reply_waits_unseen(tmp_path):
    with Chat(scripted(tmp_path, "Hi"), "first") as chat:
        for keys, shown in [(pasted("/clear\rb") + "\r", ">  /clear"), ("", "")]:
            chat.expect("HiHi")
            assert not termios.tcgetattr(chat.fd)[3] & (termios.ECHO | termios.ICANON)
            chat.answer("", "\x03" + keys)
            chat.expect(shown)
        assert chat.messages()[::2] == ["first", "/clear\nb"]
    assert b"[200~" not in chat.screen and MARKS_OFF.encode() not in chat.screen


def test_run_takes_a_pasted_slash_as_text(model):
    with Terminal("run", model, "-if", "--in-suffix", "!", "--verbose-prompt") as terminal:
        terminal.answer(MARKS_ON, pasted("/a\rb/") + "\r")
        terminal.expect("Hi")
    assert fed(terminal.screen.decode().replace("\r", "").replace("\n!", "\n")).endswith("/a\nb/\n!")


@pytest.mark.parametrize(("keys", "status"), [("/exit\r", 0), ("\x04", 0), ("\x03", 130)])
def test_leaving_restores_the_terminal(keys, status, model):
    with Chat(model) as chat:
        chat.enter("a")
        chat.answer("\n> ", keys)
        assert chat.is_restored() == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("replying", [False, True])
def test_a_signal_restores_the_terminal(number, replying, tmp_path):
    with Chat(scripted(tmp_path, "Hi")) as chat:
        chat.answer("\n> ", "typed" + "\r" * replying)
        chat.expect("HiHi" if replying else "typed")
        os.kill(chat.process.pid, number)
        assert chat.is_restored() == -number


# ---- Commands


def test_going_back(model):
    with Chat(model, "-sys", "Be") as chat:
        chat.enter("/regen", "no reply")
        chat.enter("a")
        chat.enter("b")
        chat.enter("/regen")
        assert chat.messages() == ["Be", "a", "Hi", "b", "Hi"]
        chat.enter("/Undo ", "took back")
        chat.enter("<|turn|>")
        assert chat.messages() == ["Be", "a", "Hi", "<|turn|>", "Hi"]
        chat.enter("/clear", "starts again")
        chat.enter("/undo", "nothing to take back")
        chat.enter(f"/save {chat.file}", "already exists")
        chat.file.unlink()
        assert chat.messages() == ["Be"]


def test_the_model_sees_only_the_turns_that_are_left(tmp_path):
    template = "{{ messages | length }}{% for m in messages %}{{ m.content }},{% endfor %}"
    with Chat(scripted(tmp_path, "Hi", "</s>", template=template), "--verbose-prompt") as chat:
        for keys, outcome in [("a", "\nHi"), ("b", "\nHi"), ("/undo", "took"), ("/undo", "took"), ("c", "\nHi")]:
            chat.enter(keys, outcome)
    assert fed(chat.screen.decode().replace("\r", "")).endswith("b,1c,")


def test_forgotten_turns_are_saved_and_can_be_reached(model):
    with Chat(model, "-c", 96, "-sys", "Be") as chat:
        for letter in "abcdefgh":
            chat.enter(letter)
        assert chat.messages()[1::2] == list("abcdefgh") and b"oldest turns" in chat.screen
        for _ in range(7):
            chat.enter("/undo", "took back")
        chat.enter("/regen")
        assert chat.messages() == ["Be", "a", "Hi"]


def test_what_is_no_command(model):
    with Chat(model) as chat:
        chat.enter("/regn", "did you mean /regen?")
        chat.enter("/clear the table", "stands alone")
        chat.enter("/read", "name one file")
        for message in [" /exit", "/etc/hosts is?", "// note"]:
            chat.enter(message)
        assert chat.messages()[::2] == ["/exit", "/etc/hosts is?", "// note"]
    assert ggkit("chat", model, input="/exit\n/help\n").stdout == "Hi\nHi\n"


def test_reading_files(model, tmp_path):
    path = tmp_path / "my notes"
    with Chat(model) as chat:
        for content, cause in [(b"\n", "is empty"), ("é".encode("utf-16"), "UTF-16"), (b"caf\xe9", "not UTF-8")]:
            path.write_bytes(content)
            chat.enter(f"/read {path}", cause)
        chat.enter(f"/read {tmp_path}", "is a folder")
        chat.enter(f"/read {tmp_path}/absent", "absent: ")
        path.write_bytes("\ufeff/exit\r\né\r\n".encode())
        chat.enter(f"/read {path}", "will follow")
        chat.enter("/undo", "what was read")
        chat.enter("/read " + pasted(f"'{path}' "), "will follow")
        chat.enter("/read " + str(path).replace(" ", "\\ "), "will follow")
        chat.enter("Compare")
        chat.enter("Again")
        assert chat.messages()[::2] == ["Compare\n\n/exit\né\n\n/exit\né", "Again"]


def test_saving_replaces_only_its_own_file(model, tmp_path):
    path, weights = tmp_path / "my chat.txt", model.read_bytes()
    with Chat(model) as chat:
        chat.enter(f"/save {path}", "nothing to save")
        chat.enter("a")
        chat.enter(f"/save {model}", "already exists")
        chat.enter(f"/save {path}", "saved 2")
        assert path.read_text() == "[user]\na\n\n[assistant]\nHi\n"
        path.write_text("mine")
        chat.enter(f"/save {path}", "already exists")
        chat.messages()
        chat.enter(f"/read {chat.file}", "will follow")
        chat.enter(f"/save {chat.file}", "already exists")
    assert path.read_text() == "mine" and model.read_bytes() == weights


# ---- Reasoning

HARMONY = "{{ messages[-1].content }}<|start|>assistant"
HARMONY_TAGS = {f"<|{name}|>": 3 for name in ["start", "channel", "message", "end", "call", "return"]}
FORMS = {
    "think": (["<think>", "\nHm", "\n</th", "ink>\n\n", "So", "</s>"], TEMPLATE, {}),
    "opened": (["Hm", "▁\n", "</think>", "\n\nSo", "</s>"], TEMPLATE + "<think>{{ '\n' }}", {"</think>": 3}),
    "gemma": (
        ["<|channel>", "thought\n", "Hm", "<channel|>", "So", "</s>"],
        TEMPLATE,
        {"<|channel>": 3, "<channel|>": 3},
    ),
    "harmony": (
        "<|channel|> analysis<|message|> Hm <|end|> <|start|> final <|message|> So <|return|>".split(),
        HARMONY,
        HARMONY_TAGS,
    ),
}


def reasoner(folder, form):
    script, template, specials = FORMS[form]
    keys = [("tokenizer.ggml.add_space_prefix", False, "bool")]
    return scripted(folder, *script, template=template, specials=specials, keys=keys)


@pytest.mark.parametrize("form", FORMS)
def test_reasoning_is_dimmed(form, tmp_path):
    with Chat(reasoner(tmp_path, form)) as chat:
        for keys in ["a", "/regen"]:
            chat.enter(keys, f"\n{DIM}Hm{PLAIN}\r\n\r\nSo\r\n")


def test_without_color_reasoning_keeps_its_tags(tmp_path):
    model, text = reasoner(tmp_path, "think"), "<think>\nHm\n</think>\n\nSo\n"
    assert ggkit("chat", model, "a", *GREEDY).stdout == text
    with Chat(model, "--color", "off") as chat:
        chat.enter("a", text.replace("\n", "\r\n"))


def test_reasoning_can_be_turned_off(tmp_path):
    def prompt(model, *flags):
        return re.sub(" +", "", fed(ggkit("chat", model, "a", "-n", 1, "--verbose-prompt", *flags).stderr))

    model = scripted(tmp_path, "</s>", template="{{ x }}[{{ enable_thinking }}]")
    assert prompt(model) == prompt(model, "-rea", "auto", "--reasoning-budget", -1) == "{<s>}[]"
    assert prompt(model, "--reasoning", "on") == "{<s>}[True]"
    variables = ["--chat-template-kwargs", '{"enable_thinking": true, "x": 1}']
    assert prompt(model, "--reasoning-budget", 0, *variables) == "{<s>}1[False]"
    assert "on, off or auto" in refusal("chat", model, "--reasoning", "low", status=2)
    assert "from -1 to 0" in refusal("chat", model, "--reasoning-budget", 99, status=2)
    assert prompt(reasoner(tmp_path, "opened"), "-rea", "off").endswith("<think>\n\n{</think>}\n\n")
    assert prompt(reasoner(tmp_path, "harmony"), "-rea", "off").endswith("assistant<|channel|>final<|message|>")
    with Chat(scripted(tmp_path, "Hi", "</s>", template="<think>"), "-rea", "off") as chat:
        chat.enter("a", "\nHi")
