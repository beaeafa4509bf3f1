"""The template engine against Jinja itself, set up as transformers sets it up."""

import json
import os
import random
import re
import subprocess
from datetime import datetime
from pathlib import Path
from types import GeneratorType

import jinja2
import pytest
from support import BUILD


def raise_exception(message):
    raise jinja2.TemplateError(message)


def to_json(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    value = list(value) if isinstance(value, GeneratorType) else value  # What `map` gives is a list in ggkit.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


# transformers' sandbox also forbids changing a list, and it has no from_json. Templates for other runtimes use both.
JINJA = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
JINJA.filters.update(tojson=to_json, from_json=json.loads)
JINJA.globals.update(raise_exception=raise_exception, strftime_now=lambda format: datetime.now().strftime(format))

SYSTEM = [("system", " Be brief.\n")]
TURNS = [("user", "\u00a0Hi, Zoë {{ 1 }} \n"), ("assistant", "<think>\nhm\n</think>\n\nHello. "), ("user", "Why?")]
CONVERSATIONS = [TURNS[:1], TURNS, SYSTEM + TURNS[:1], SYSTEM + TURNS, TURNS[:2], TURNS[1:], [("user", "")]]

# A conversation that is a dict holds the template's variables.
SCHEMA = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "A <b>town</b>, like \"Zürich\" or 'Oslo'.\nNot a 🌍."},
        "Days": {"type": "integer", "description": "How far ahead", "minimum": -1, "default": 3},
        "unit": {"type": "string", "description": "The scale", "enum": ["C", "F"], "default": "C"},
        "hours": {"type": "array", "description": "When", "items": {"type": "number", "maximum": 23.5}},
        "detail": {"type": "object", "description": "More", "properties": {"wind": {"type": "boolean"}}},
    },
    "required": ["place", "Days"],
}
UNIONS = {
    "type": "object",
    "properties": {
        "a": {"type": ["string", "null"], "description": "", "nullable": True},
        "b": {"oneOf": [{"type": "string", "description": "Words"}, {"type": "number", "default": 1e-7}]},
        "c": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}], "default": None},
        "d": {"$ref": "#/$defs/point", "title": "D"},
        "e": {"type": "array", "items": {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]}},
        "items": {"type": "array"},
    },
    "$defs": {"point": {"type": "object", "properties": {"x": {"type": "number"}}, "additionalProperties": False}},
}
ARGUMENTS = {"place": "Zü\"rich\\ <'a'>\n", "Days": 2, "hours": [1.5, 20.0], "detail": {"wind": True, "x": None}}


def tool(name, parameters):
    return {
        "type": "function",
        "function": {"name": name, "description": f"Gives the {name}.", "parameters": parameters},
    }


def with_calls(arguments, count, **reply):
    ids = [f"call0000{i}" for i in range(count)]
    calls = [{"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "name": "weather", "content": '{"sky": "grey"}'} for id in ids]
    return [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": calls, **reply}, *results]


TOOLS = [tool("weather", SCHEMA), tool("time", {"type": "object", "properties": {}})]
RULES, QUESTION = [{"role": "system", "content": "Be brief."}], [{"role": "user", "content": "And then?"}]
ANSWER = [{"role": "assistant", "content": "Yes.", "reasoning_content": "Grey.", "thinking": "Grey."}]
PARTS = [{"type": "text", "text": "Hi", "source_lang_code": "en", "target_lang_code": "de"}]
WITH_VARIABLES = [
    {"tools": TOOLS, "messages": QUESTION},
    {"tools": [*TOOLS, tool("shape", UNIONS)], "messages": RULES + QUESTION},
    {"tools": [entry["function"] for entry in TOOLS], "messages": QUESTION},
    {"tools": TOOLS, "messages": RULES + with_calls(ARGUMENTS, 1, content="")},
    {
        "tools": TOOLS,
        "messages": with_calls(ARGUMENTS, 2, content="Wait.", reasoning_content="Hm.") + ANSWER + QUESTION,
    },
    {"tools": TOOLS, "messages": with_calls(json.dumps(ARGUMENTS), 2, content=None)},
    {"tools": TOOLS, "messages": with_calls({}, 1) + ANSWER, "add_generation_prompt": False},
    {"tools": [], "messages": RULES + QUESTION, "enable_thinking": False, "thinking": False, "thinking_budget": 512},
    {"messages": QUESTION + ANSWER + QUESTION, "enable_thinking": True, "thinking": True, "reasoning_effort": "high"},
    {"messages": [{"role": "user", "content": PARTS}]},
    {"tools": TOOLS, "messages": QUESTION, "documents": [{"doc_id": 1, "title": "Sky", "text": "It is grey."}]},
    {"messages": QUESTION, "functions": json.dumps(TOOLS), "datetime": "noon"},
]


def fields_of(template, turns):
    return [template, json.dumps(turns), ""] if isinstance(turns, dict) else [template, "{}", *sum(turns, ()), ""]


def ours(cases, *flags):
    """For each (template, conversation): whether it rendered, and the output or the error."""
    fields = [field for template, turns in cases for field in fields_of(template, turns)]
    result = subprocess.run(
        [BUILD / "tests/support/render", *flags],
        input="\0".join([*fields, ""]).encode(),
        capture_output=True,
        check=True,
    )
    return [(text[0] == "+", text[1:]) for text in result.stdout.replace(b"\xff", b"").decode().split("\0")[:-1]]


def theirs(template, turns):
    given = turns if isinstance(turns, dict) else {"messages": [{"role": r, "content": c} for r, c in turns]}
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return template.render(names | given)
    except (jinja2.TemplateError, TypeError, ValueError, ZeroDivisionError, IndexError, AttributeError, RecursionError):
        return None


def assert_like_jinja(templates, conversations):
    cases = [(template, turns) for template in templates for turns in conversations]
    results = zip(ours(cases), ours(cases, "quoted"), strict=True)
    for template in templates:
        compiled = JINJA.from_string(re.sub(r"(\{%-? *(?:end)?)generation", lambda m: m[1] + "with", template))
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
1.5 + 1 ; 7 / 2 ; 6 / 3 ; 2 ** 10 ; 2 ** -1 ; (-1) ** 99 ; -7.5 // 2 ; -7.5 % 2 ; 1 == 1.0 ; 0.1 + 0.2 ; 1.5 > 1 ; 1 / 0
[1e16, 1e15, 1.5e-5, 0.0001, 123.456, 5e-324, 1.7976931348623157e308, 100.0, 0.0] ; 1.0 is float ; 1.0 is integer
' -12 ' | int ; '1.9' | int ; 'x' | int ; 'x' | int(7) ; none | int ; -2.7 | int ; '2e2' | float ; 3 | float ; -3 | abs
[1, 'a', none, true, (1,), (), (1, 2), {'k': [nobody]}] ; ["it's", 'a"b', '\'"', '\\\n\x01\x7f\u00a0é\u200b\U000e0001']
messages ; messages[0].items() | list ; {1: 'a', 2.5: none}[1] ; {0: 'a'}.get(0) ; 1 in {1: 2} ; (1, 2) == [1, 2]
messages | tojson ; messages | tojson(indent=2) ; 'é🙂\x7f\x08' | tojson(ensure_ascii=true) ; nobody | tojson
{'b': [], 'a': {}, 'c': [1.0, none]} | tojson(sort_keys=true, separators=(',', ':')) ; {1: (2,)} | tojson(indent=0)
' {"a": [-1, 2.50, -1E+2, true, null], "\\u00e9": "\\ud83d\\ude42\\n\\/"} ' | from_json ; '[1,]' | from_json
'{a: 1}' | from_json ; '1 2' | from_json ; '"a' | from_json ; messages | tojson | from_json == messages
['b', 'A', 'a', 'B'] | sort ; ['b', 'A', 'a', 'B'] | sort(reverse=true) ; ['b', 'B'] | sort(case_sensitive=true)
messages | sort(attribute='role') ; {'b': 1, 'A': 3, 'a': 2} | dictsort ; {'b': 1, 'a': 2} | dictsort(by='value')
[2, 1, 3] | min ; [2, 3.5] | max ; [1, 2.5] | sum ; ['a', 'A', 'b'] | unique | list ; nobody | items | list
[[1, [2]]] | map(attribute='1.0') | list ; messages | map(attribute='x', default=0) | list ; [[1, [2]]].0.1.0
['ab'] | map('replace', 'a', 'c') | list ; [1, 5] | select('gt', 2) | list ; 1 is sameas true ; true is sameas true
dict([('a', 1)], b=2) ; dict({'a': 1}, a=2) ; {'a': 1}.keys() | list ; {'a': 1}.values() | list
{'items': 1}.items is number ; {'items': 1}['items'] ; {}['items'] is defined ; {}.get('items')
' a  b\nc '.split() ; ' a b c '.split(none, 1) ; '<{}{{}}{}>'.format(1, 'b') ; '{1}{0}{x}'.format(1, 2, x=3)
'a\nb\n\nc\r\nd\n' | indent(2) ; 'a\n\nb\n' | indent('>', true, true) ; '<' + ('<' | safe) + '"&' ; '<' ~ ('<' | safe)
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
    "{% filter trim | upper %} a{{ 1 }} {% endfilter %}{% set x | length %}abc{% endset %}{{ x }}",
    "{% set a = [1] %}{% set b = a %}{% set c = a | list %}{{ b.append(2) }}{{ a.pop(0) }}{{ a }}{{ b }}{{ c }}",
    "{% for x in 'ab' %}{% macro f(y=1) %}{{ x }}{{ y }}{% endmacro %}{{ f() }}{{ f(nobody) }}{% endfor %}",
    "{% if tools %}{{ tools | pprint }}{{ 1 < 2 < 3 }}{{ a.b.c() }}{% endif %}not reached, not refused",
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


def test_variables():
    calls = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}{% endfor %}"
    assert_like_jinja(
        ["{{ tools | tojson }}{{ enable_thinking }}{{ messages | tojson(indent=1) }}", calls], WITH_VARIABLES
    )


def test_output_may_be_built_in_one_string():
    grow = "{% set n = namespace(s='') %}{% for i in range(9000) %}{% set n.s = n.s + 'abcdefghi' ~ i %}{% endfor %}"
    assert_like_jinja([grow + "{% set a = n.s + 'a' %}{% set b = n.s + 'b' %}{{ a }}{{ b }}{{ n.s }}"], [[]])


def test_fractions_print_as_in_python():
    rng = random.Random(6)
    numbers = [round(rng.uniform(-9, 9), rng.randrange(18)) * 10.0 ** rng.randrange(-20, 20) for _ in range(500)]
    assert ours([("{{ x }}", {"x": numbers})]) == [(True, str(numbers))]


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
    templates = [text for text in templates if not re.search(r"\btts_\w+\(", text)]  # Speech needs its own functions.
    assert templates
    assert_like_jinja(templates, CONVERSATIONS + WITH_VARIABLES)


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
    "{{ messages | pprint }}": "line 1 of the chat template uses the filter 'pprint'",
    "\n\n{% include 'x' %}": "line 3 of the chat template uses the tag 'include'",
    "{{ 'a'.zfill(3) }}": "the method 'zfill'",
    "{{ 1 is prime }}": "the test 'prime'",
    "{{ lipsum() }}": "the function 'lipsum'",
    "{{ '{:3}'.format(1) }}": "the format field ':3'",
    "{{ 1 | tojson(width=2) }}": "further arguments of 'tojson'",
    "{% set a = [] %}{{ a.append(a) }}{{ a }}": "levels of nesting",
    "{% set a = [1] %}{% for x in a %}{{ a.append(x) or '' }}{% endfor %}": "limit of",
    "{{ ('[' * 999) | from_json }}": "levels of nesting",
    "{{ 1 < 2 < 3 }}": "chained comparison",
    "{{ [1] | join(',', attribute='x') }}": "further arguments of 'join'",
    "{{ namespace() }}": "'printing' to a namespace",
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
    sound = STATEMENTS + DIALOGUES + ["{{ " + text + " }}" for text in re.split(" ; |\n", EXPRESSIONS.strip())]
    cases = []
    for _ in range(9000):
        a, b = rng.choice(sound), rng.choice(sound)
        cut, start = rng.randrange(len(a)), rng.randrange(len(b))
        cases.append((a[:cut] + b[start : start + rng.randrange(12)] + a[cut + rng.randrange(12) :], TURNS))
    results = ours(cases)
    assert len(results) == len(cases)
    assert all(rendered or "of the chat template" in text for rendered, text in results)
