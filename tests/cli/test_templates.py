"""The template engine against Jinja itself, set up as transformers sets it up."""

import os
import random
import subprocess
from datetime import datetime
from pathlib import Path

import jinja2.sandbox
import pytest
from support import BUILD


def raise_exception(message):
    raise jinja2.TemplateError(message)


JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
JINJA.globals.update(raise_exception=raise_exception, strftime_now=lambda format: datetime.now().strftime(format))

SYSTEM = [("system", " Be brief.\n")]
TURNS = [("user", "\u00a0Hi, Zoë {{ 1 }} \n"), ("assistant", "<think>\nhm\n</think>\n\nHello. "), ("user", "Why?")]
CONVERSATIONS = [TURNS[:1], TURNS, SYSTEM + TURNS[:1], SYSTEM + TURNS, TURNS[:2], TURNS[1:], [("user", "")]]


def ours(cases, *flags):
    """For each (template, conversation): whether it rendered, and the output or the error."""
    fields = [field for template, turns in cases for field in (template, *sum(turns, ()), "")]
    result = subprocess.run(
        [BUILD / "tests/support/render", *flags],
        input="\0".join([*fields, ""]).encode(),
        capture_output=True,
        check=True,
    )
    return [(text[0] == "+", text[1:]) for text in result.stdout.replace(b"\xff", b"").decode().split("\0")[:-1]]


def theirs(template, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return template.render(messages=messages, **names)
    except (jinja2.TemplateError, TypeError, ValueError, ZeroDivisionError):
        return None


def assert_like_jinja(templates, conversations):
    cases = [(template, turns) for template in templates for turns in conversations]
    results = zip(ours(cases), ours(cases, "quoted"), strict=True)
    for template in templates:
        compiled = JINJA.from_string(template)
        for turns, pair in zip(conversations, results, strict=False):
            for rendered, text in pair:
                assert (text if rendered else None) == theirs(compiled, turns), (template, turns, text)


EXPRESSIONS = r"""
1 + 2 * 3 - 4 ; -7 // 2 ; -7 % 3 ; 7 % -3 ; 7 // 2 ; -(1 + 2) ; 2 - -1 ; true + 1 ; 1 ~ 2 * 3 ; 'a' ~ none ~ nobody
'a' 'b' "c" ; '\n\t\\\'\x41\u00e9\U0001F600\q' ; "}}" ; '%}' ; 'ab' * 3 ; 'é' in 'café' ; '' in '' ; 'a' < 'b' ; 2 >= 2
1 == true ; 1 != 'a' ; none == None ; [1, [2]] == [1, [2]] ; {'a': 1, 'b': 2} == {'b': 2, 'a': 1} ; nobody == nobody
2 in (1, 2) ; 3 not in [1, 2,] ; 'role' in messages[0] ; 'x' in nobody
not 1 == 2 ; not not 0 ; (1,) | length ; () | length
0 or 'b' ; 'a' and '' ; '' or none ; 1 or nobody.x
0 and nobody.x ; 1 if 0 else 2 if 0 else 3 ; 1 if 0 ; 1 + 1 if 1 else 5
messages[0].role ; messages[-1]['content'] ; messages.0.role
messages[9] is defined ; messages[0].name is none ; none.x
{'a': {'b': 1}}.a.b ; 'héllo'[1] ; 'héllo'[-4:-1] ; 'héllo'[::-1] ; 'hello'[9:] ; 'hello'[3:0:-2] ; 'hello'[-9:9:2]
messages[1:] | length ; (messages[::-1] | first).role ; messages | last == messages[-1] ; ([1] + [2, 3]) | join('-')
' a ' | trim ; '\u2003a\x1f' | trim ; 'xaxx' | trim('x')
' a '.lstrip() ~ '.' ; ' a '.rstrip() ~ '.' ; '\n\n'.strip('\n')
'  '.lstrip() ~ '  '.rstrip() ; 'a' + ' b ' | trim + 'c' ; none | trim ; nobody | trim ; 5 | string + 'a' ; 'a' | safe
'éA' | upper ; 'ÉA'.lower() ; 'hELLO you' | capitalize ; 'the to-do list' | title ; 'héllo' | length ; nobody | count
'abc'.startswith('ab') ; 'abc'.endswith(('x', 'bc')) ; 'a'.endswith('ba') ; 'a,b,,c'.split(',') | join('|')
'a--b--c'.split('--', 1)[-1] ; 'a'.split('b')[0]
'aXbXc' | replace('X', '') ; 'aaa'.replace('a', 'bb', 2) ; '+'.join(['a', 'b'])
nobody | default('d') ; '' | default('d') ; '' | default('d', true) ; none | default(1) ; nobody | default
messages[0].get('role') ; messages[0].get('x') ; messages[0].get('x', 5) ; messages[0] | list | join ; 'ab' | reverse
[1, 2] | reverse | join ; [] | first is defined
messages | map(attribute='role') | join(' ') ; ['a'] | map('upper') | join
messages | selectattr('role', 'equalto', 'user') | list | length
messages | rejectattr('role', 'in', ['user']) | list | length
messages | selectattr('name') | list | length ; [0, 1, 2, 3] | select | join ; [1, 2, 3] | reject('odd') | join
range(3) | join ; range(1, 8, 3) | join ; range(5, -1, -2) | join
range(3, 1) | join ; strftime_now('%Y') ; strftime_now is defined
tools is none ; tools is not none ; not tools is defined
nobody is undefined ; 'a' is string and 1 is number ; true is integer
0 is false ; false is false ; true is boolean
messages is iterable ; none is iterable ; 'a' is sequence ; messages[0] is mapping
4 is even ; 1 is eq 1 ; 1 is in [1] ; 1 is ne(2) ; bos_token + eos_token ; add_generation_prompt
messages[3].content == 'Why?' ; 'Why' < messages[3].content ; messages[3].content < 'Whz'
messages[3].content in 'Oh. Why?' ; 'y?x' in messages[3].content ; {'Why?': 1}[messages[3].content]
messages[3].content.strip('W?') ; 'Wow?'.strip(messages[3].content) ; messages[2].content.replace('think>', '|')
messages[2].content.split('</think>') | join('|') ; 'aWhy?b'.split(messages[3].content) | join('|')
messages[1].content.endswith('ë {{ 1 }} \n') ; messages[3].content.endswith('.Why?') ; messages[3].content.endswith('')
'.Why?'.endswith(messages[3].content) ; messages[2].content.startswith('<think>') ; messages[3].content.startswith('h')
nobody.x ; nobody + 'a' ; 'a' + 1 ; 1 // 0 ; 1 < 'a'
none | length ; 1 in 'a' ; nobody() ; none.strip() ; raise_exception('no')
"""

STATEMENTS = [
    "{% for m in messages %}{{ loop.index }}{{ loop.index0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}"
    "{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.previtem.role if loop.previtem }}{{ loop.nextitem is defined }}"
    "{% endfor %}",
    "{% for m in messages if m.role == 'user' %}{{ loop.index }}/{{ loop.length }} {% else %}none{% endfor %}",
    "{% for x in [1, 2] %}{% for y in 'ab' %}{{ x }}{{ y }}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x > 3 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for k, v in messages[0].items() %}{{ k }}={{ v }};{% endfor %}{% set a, b = [1, 2] %}{{ b }}{{ k }}",
    "{% set x = 1 %}{% for i in [5, 6] %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}",
    "{% if true %}{% set x = 2 %}{% endif %}{{ x }}{% set messages = messages[1:] %}{{ messages | length }}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% set ns.r = m.role %}{% endfor %}"
    "{{ ns.n }}{{ ns.r }}",
    "{% set text %} a{{ 1 }} {% set y = 1 %}{% endset %}[{{ text | trim }}]{{ y }}",
    "{% macro tag(name, end='>') %}<{{ name }}{{ end }}{{ hidden }}{% endmacro %}"
    "{% for hidden in [1] %}{{ tag('a') + tag('b', '/>') + tag(end='!', name='c') }}{% endfor %}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(5) }}",
    "{% if tools %}{{ tools | tojson(indent=4) }}{{ 1.5 / 2 ** 2 }}{{ a.b.c() }}{% endif %}not reached, not refused",
    "a\r\n  {% if true %}\r\nb\r{% endif %}\n\n",
    "{ {a} }} %} #} {",
]

# Between them, these have the constructs that the templates of the well-known chat models use.
DIALOGUES = [
    """{% set skip = 1 if messages[0]['role'] == 'system' else 0 %}
{% for turn in messages[skip:] %}
    {% if (loop.index0 % 2 == 0) != (turn['role'] == 'user') %}
        {{ raise_exception('take turns') }}
    {% endif %}
    {# The first question carries the instructions. #}
    {% set words = (messages[0]['content'] + '\n' if skip and loop.first else '') + turn['content'] %}
{{ bos_token + 'Q: ' + words.strip() if turn['role'] == 'user' else 'A: ' + words | trim + eos_token }}
{% endfor %}""",
    """{%- set seen = namespace(question=-1) %}
{%- for turn in messages[::-1] %}
    {%- if seen.question < 0 and turn.role == "user" and not(turn.content.startswith('<result>')) %}
        {%- set seen.question = (messages|length - 1) - loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set said = turn.content %}
    {%- if loop.index0 < seen.question and '</think>' in said %}
        {%- set said = said.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '[' ~ turn.role | upper ~ ']' + said + '\n' -}}
{%- endfor %}
{%- if add_generation_prompt and not (quiet is defined and quiet is false) %}
    {{- "[ASSISTANT]" }}
{%- endif %}
""",
]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions():
    expressions = [text for line in EXPRESSIONS.strip().split("\n") for text in line.split(" ; ")]
    assert_like_jinja(["{{ " + text + " }}" for text in expressions], [SYSTEM + TURNS])


def test_statements():
    assert_like_jinja(STATEMENTS + DIALOGUES, CONVERSATIONS)


def test_white_space_around_tags():
    rng = random.Random(3)

    def tag(left, text, right):
        marks = ["", "", "-"] + ["+"] * (left != "{{")
        gap = "".join(rng.choices(["", " ", "\t", "\n", "\n", "x"], k=3))
        return f"{gap}{left}{rng.choice(marks)} {text} {rng.choice(marks)}{right}"

    parts = [("{%", "if 1", "%}"), ("{{", "1", "}}"), ("{#", "note", "#}"), ("{%", "endif", "%}")]
    templates = ["".join(tag(*part) for part in parts) + rng.choice(["", "\n", " \n\n"]) for _ in range(300)]
    assert_like_jinja(templates, [[]])


@pytest.mark.skipif("GGKIT_TEMPLATES" not in os.environ, reason="GGKIT_TEMPLATES names no folder of .jinja files")
def test_templates_of_real_models():
    templates = [path.read_text() for path in Path(os.environ["GGKIT_TEMPLATES"]).glob("*.jinja")]
    assert templates
    assert_like_jinja(templates, CONVERSATIONS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\nB<|im_end|>\n"
            "<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n",
        ),
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST]"),
        ("alpaca", "S\n\n### Instruction:\nA\n\n### Response:\nB\n\n### Instruction:\nC\n\n### Response:\n"),
        ("Vicuna", "S USER: A ASSISTANT: B</s>USER: C ASSISTANT:"),
        ("zephyr", "<|system|>\nS</s>\n<|user|>\nA</s>\n<|assistant|>\nB</s>\n<|user|>\nC</s>\n<|assistant|>\n"),
    ],
)
def test_built_in_templates(name, expected):
    assert ours([(name, [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")])]) == [(True, expected)]


REFUSALS = {
    "{{ messages | tojson }}": "line 1 of the chat template uses the filter 'tojson'",
    "\n\n{% include 'x' %}": "line 3 of the chat template uses the tag 'include'",
    "{{ 'a'.zfill(3) }}": "the method 'zfill'",
    "{{ 1 is prime }}": "the test 'prime'",
    "{{ lipsum() }}": "the function 'lipsum'",
    "{{ 1 / 2 }}": "the operator '/'",
    "{{ 1.5 }}": "floating-point",
    "{{ 1 < 2 < 3 }}": "chained comparison",
    "{{ [1] | join(',', attribute='x') }}": "further arguments of 'join'",
    "{{ [1] }}": "'printing' to a list",
    "{{ ghost.x }}": "'ghost', which is undefined",
    "{{ raise_exception('no \x1b[2J') }}": "refuses the conversation: no \\x1b[2J",
    "{% if 1 %}": "ends where it needs endif",
    "{% for x in [] %}{% endif %}": "needs endfor before 'endif",
    "{% else %}": "nothing open",
    "{% break %}": "outside a loop",
    "{{ 'a": "closing quote",
    "{# a": "end to the comment",
    "{{ 9223372036854775807 + 1 }}": "64 bits",
    "{{ " + "(" * 9999: "levels of nesting",
    "{{ " + "not " * 9999: "levels of nesting",
    "{{ 1" + "+1" * 9999 + " }}": "levels of nesting",
    "{% if 1 %}" * 9999: "levels of nesting",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "levels of nesting",
    "{% set n = namespace(x=[]) %}{% for i in range(999) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x == n.x }}": "nest",
    "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{{ b in r }}{% endfor %}{% endfor %}": "operations",
    "{{ range(2000000000) | length }}": "MiB of memory",
    "{{ 'abcdefgh' * 999 * 99999999999 }}": "MiB of output",
    " " * (2**20 + 1): "the limit is 1.00 MiB",
}


def test_refusals_name_the_cause():
    results = ours([(template, TURNS) for template in REFUSALS])
    for (template, cause), (rendered, message) in zip(REFUSALS.items(), results, strict=True):
        assert not rendered and cause in message, (template[:80], message)


def test_damaged_templates_fail_cleanly():
    rng = random.Random(4)
    sound = STATEMENTS + DIALOGUES
    cases = []
    for _ in range(3000):
        a, b = rng.choice(sound), rng.choice(sound)
        cut, start = rng.randrange(len(a)), rng.randrange(len(b))
        cases.append((a[:cut] + b[start : start + rng.randrange(12)] + a[cut + rng.randrange(12) :], TURNS))
    results = ours(cases)
    assert len(results) == len(cases)
    assert all(rendered or "of the chat template" in text for rendered, text in results)
