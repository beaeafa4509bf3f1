"""What all commands share: help, suggestions, exit codes, the man page and completions."""

import re
import subprocess

import pytest
from support import GGKIT, TINY_MODEL, ggkit, refusal


def commands():
    return re.findall(r"^  (\w+) ", ggkit("--help").stdout, re.MULTILINE)


def test_every_option_is_in_the_man_page_and_each_completion():
    man, bash, zsh, fish = (ggkit("manual", form).stdout for form in ["man", "bash", "zsh", "fish"])
    assert len(commands()) > 15
    for command in commands():
        text = ggkit(command, "--help").stdout
        assert text == ggkit("help", command).stdout
        assert max(map(len, text.splitlines())) <= 120, command
        section = man.split(f'.SS "ggkit {command} ')[1].split(".SS")[0]
        for option in re.findall(r"^  (?:-\w+, )*(--[\w-]+)", text.partition("\noptions:")[2], re.MULTILINE):
            assert option.replace("-", r"\-") in section
            assert re.search(rf"{command}\) words=.* {option}[ ']", bash)
            assert f"'*{option}[" in zsh
            assert re.search(rf"from {command}'.* -l {option[2:]} ", fish)


def test_bash_completes_commands_and_options():
    def complete(*words):
        script = f'source <("$0" manual bash); COMP_WORDS=(ggkit {" ".join(words)}); COMP_CWORD={len(words)}; _ggkit'
        return subprocess.check_output(["bash", "-c", script + '; echo "${COMPREPLY[@]}"', GGKIT], text=True).split()

    assert complete("mi") == ["migrate"]
    assert complete("edit", "--re") == ["--remove"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quantise", "did you mean quantize?"),
        ("isnpect", "did you mean inspect?"),
        ("zzz", "lists the commands"),
        ("inspect --jsno x", "did you mean --json?"),
        ("imatrix -m m --lora a", "ggkit quantize --lora"),
        ("perplexity m --rope_scale=2", "--rope-freq-scale"),
        ("inspect", "needs FILE"),
        ("inspect a b", "unexpected argument 'b'"),
        ("inspect a --get", "needs a value"),
        ("inspect a --json=1", "takes no value"),
        ("verify a -t 1025", "from -1 to 1024"),
        ("verify a -t 2x", "whole number"),
        ("split a --split-max-size 4X", "a size"),
    ],
)
def test_usage_mistakes(words, cause):
    assert cause in refusal(*words.split(), status=2)


def test_a_far_option_is_not_suggested():
    assert all("did you mean" not in refusal("run", option, status=2) for option in ["-np", "--no-space"])


def test_spellings_of_an_option_are_the_same():
    forms = [["-c", "99"], ["--ctx-size", "99"], ["--ctx_size=99"], ["-c", "5", "-c", "99", "--"]]
    assert all("for 99 tokens" in ggkit("inspect", *form, TINY_MODEL).stdout for form in forms)


def test_version_lists_the_back_ends():
    assert re.match(r"ggkit \d+\.\d+\.\d+\n.*cpu", ggkit("--version").stdout)


def test_losing_standard_output_is_a_failure():
    with open("/dev/full", "w") as full:
        result = subprocess.run([GGKIT, "inspect", TINY_MODEL], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and "standard output" in result.stderr
