"""Constrained output. The jsonschema package judges replies to schemas, and Python's re those to grammars."""

import datetime
import ipaddress
import json
import random
import re
import subprocess
import uuid

import pytest
from jsonschema import Draft202012Validator
from support import BUILD, TINY_MODEL, ggkit, refusal


def draw(sources, count=1, top_k=40):
    """For each source its replies, or its refusal."""
    texts = [source if isinstance(source, str) else json.dumps(source) for source in sources]
    command = [BUILD / "tests" / "support" / "constrain", TINY_MODEL, str(count), str(top_k), "check"]
    result = subprocess.run(command, input="\0".join(texts), capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return [
        line.partition("!")[2] or [bytes.fromhex(reply).decode() for reply in line.split("=")[1:]]
        for line in result.stdout.split("\n")[: len(texts)]
    ]


def random_schema(r, depth=0):
    def bounds(low, high, values):
        chosen = dict(zip((low, high), sorted(r.sample(values, 2)), strict=True))
        return {key: value for key, value in chosen.items() if r.random() < 0.75}

    def child():
        return random_schema(r, depth + 1)

    ends = r.choice(["minimum", "exclusiveMinimum"]), r.choice(["maximum", "exclusiveMaximum"])
    names = r.sample(["a", "ab", "b", "é", "", 'q"', "名前", "a/b"], r.randint(0, 4))
    kinds = [
        lambda: {"type": "integer", **bounds(*ends, [-(10**12), -101, -9, -2.5, 0, 7, 19, 100, 12345, 2**62])},
        lambda: {"type": "number", **bounds(*ends, [-1e20, -12.5, -0.001, 0, 0.1, 0.3, 1, 9.99, 1000, 1e300])},
        lambda: {"type": "string", "title": "t", **bounds("minLength", "maxLength", range(12))},
        lambda: {"enum": r.sample([None, True, 1, 12, 1.5, "", "a\nb", "😀", [1, "x"], {"k": None}], 3)},
        lambda: {"type": "string", "enum": ["long", "ok", 3], "maxLength": 2},
        lambda: {"const": r.choice([None, "\\", -0.25])},
        lambda: {"type": r.sample(["null", "boolean", "integer", "number", "string"], 2)},
        lambda: {"$ref": r.choice(["#/$defs/tree", "#/$defs/a~1b%20c"])},
        lambda: {"allOf": [{"$ref": "#/$defs/a~1b%20c"}], "maximum": 5},
        lambda: {},
        lambda: {"anyOf": [child(), child()]},
        lambda: {"type": "array", "items": child(), **bounds("minItems", "maxItems", range(5))},
        lambda: {"prefixItems": [child(), child()], "items": r.choice([False, child()]), "minItems": r.randint(0, 2)},
        lambda: {
            "type": "object",
            "properties": {name: child() for name in names},
            "required": r.sample(names, r.randint(0, len(names))),
            **r.choice([{}, {"additionalProperties": False}, {"additionalProperties": child()}]),
        },
        lambda: {"type": "object", "required": names, "additionalProperties": child()},
    ]
    return r.choice(kinds[: 10 if depth > 1 else None] + kinds[-2:-1] * 4 * (depth == 0))()


DEFINITIONS = {
    "tree": {"properties": {"kids": {"items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}, "additionalProperties": False},
    "a/b c": {"type": "integer", "minimum": 3},
}


@pytest.mark.parametrize("top_k", [40, 0])
def test_replies_to_varied_schemas_are_valid(top_k):
    r = random.Random(top_k)
    schemas = [random_schema(r) | {"$defs": DEFINITIONS} for _ in range(125)]
    for schema, replies in zip(schemas, draw(schemas, 4, top_k), strict=True):
        assert isinstance(replies, list) and len(replies) == 4, (schema, replies)
        for reply in replies:
            Draft202012Validator(schema).validate(json.loads(reply))


def test_every_valid_value_can_come():
    optional = {"properties": {"a": {"const": 1}, "b": {"const": 2}, "c": {"const": 3}}, "required": ["b"]}
    cases = [
        ({"type": "integer", "exclusiveMinimum": -3, "maximum": 11.5}, list(range(-2, 12))),
        ({"type": "integer", "minimum": 98, "exclusiveMaximum": 102}, [98, 99, 100, 101]),
        ({"type": "number", "minimum": 0.25, "maximum": 0.25}, [0.25]),
        ({"minimum": 2**63 - 2, "type": "integer"}, [2**63 - 2, 2**63 - 1]),
        ({"items": {"const": 0}, "minItems": 1, "maxItems": 3}, [[0], [0, 0], [0, 0, 0]]),
        (optional, [{"b": 2}, {"a": 1, "b": 2}, {"b": 2, "c": 3}, {"a": 1, "b": 2, "c": 3}]),
    ]
    for (_, values), replies in zip(cases, draw([schema for schema, _ in cases], 400), strict=True):
        assert {json.dumps(json.loads(reply)) for reply in replies} == set(map(json.dumps, values))


def test_another_property_never_takes_a_declared_name():
    schema = {"properties": dict.fromkeys(["", *"abcdefghijklmnopqrstuvwxyz"], False), "additionalProperties": {}}
    values = [json.loads(reply) for reply in draw([schema], 300)[0]]
    assert any(len(name) == 1 for value in values for name in value)
    assert all(map(Draft202012Validator(schema).is_valid, values))


def test_strings_match_their_pattern_or_format():
    patterns = [r"^\d{3}-[A-Z]{2,4}$", r'^(?:["\\\n]|é+?)\.\S\W\D$', r"^[^\w\s-]{9}$|^a?$"]
    patterns += [r"[\d}]$", "^ab", "^.{5,}[}+-]$"]  # The draws favor a brace, so these end soon.
    checks = [({"pattern": pattern}, re.compile(pattern).search) for pattern in patterns]
    readers = {
        "date": datetime.date.fromisoformat,
        "time": datetime.time.fromisoformat,
        "date-time": datetime.datetime.fromisoformat,
        "uuid": uuid.UUID,
        "ipv4": ipaddress.IPv4Address,
        "duration": re.compile(r"P(?=.)(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)").fullmatch,
        "email": re.compile(r"[^@.]+(\.[^@.]+)*@[\w-]+(\.[\w-]+)+").fullmatch,
        "hostname": re.compile(r"(\w([\w-]{0,61}\w)?\.)+[a-z]+").fullmatch,
    }
    checks += [({"format": name}, read) for name, read in readers.items()]
    for (schema, check), replies in zip(checks, draw([schema for schema, _ in checks], 30), strict=True):
        assert isinstance(replies, list) and len(set(replies)) > 3, (schema, replies)
        assert all(check(json.loads(reply)) for reply in replies), (schema, replies)


def test_one_of_takes_choices_that_exclude_one_another():
    pets = {name: {"type": "object", "properties": {"is": {"const": name}}, "required": ["is"]} for name in "ab"}
    schema = {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}, {"type": "null"}], "$defs": pets}
    values = {json.dumps(json.loads(reply)) for reply in draw([schema], 100)[0]}
    assert values == {'{"is": "a"}', '{"is": "b"}', "null"}


GRAMMARS = {
    'root ::= "yes" | "nö" | ': "yes|nö|",
    '\ufeff# note\r\nroot ::= a-1 # why\r\n\r\na-1 ::=\r\n "x"{2} ( "y"\n | "z" ){1, 3}\n | "w"{2,}': "xx[yz]{1,3}|ww+",
    r'root ::= [^\x00-\u07ff]{3} [\U0001F600-\U0001F64F] [a\]-] "\t\"" .': '[^\0-\u07ff]{3}[😀-🙏][a\\]-]\t".',
    r"root ::= [\u0070-\u0901\ud000-\ue010]{9}": "[\u0070-\u0901\ud000-\ue010]{9}",
    'root ::= ("a"? "b"*)* ("c"?){2,3} "d"{0}': "[ab]*c{0,3}",
    'root ::= "a" root | "]" | "x" never\nnever ::= "y" never': "a*]",
    'root ::= <s> "a" <[1]> | "b" </s>': "<s>a<s>|b",
    "root ::= !<s>{4}": "(?!.*<s>|.*<unk>).{4,}",
}


@pytest.mark.parametrize("top_k", [3, 0])
def test_replies_follow_grammars(top_k):
    for pattern, replies in zip(GRAMMARS.values(), draw(GRAMMARS, 12, top_k), strict=True):
        assert isinstance(replies, list) and len(set(replies)) > 1, replies
        assert all(re.fullmatch(pattern, reply, re.DOTALL) for reply in replies), replies
    ((long,),) = draw(["root ::= [a-c]{6000}"], 1, top_k)  # The automaton is forgotten on the way.
    assert re.fullmatch("[a-c]{6000}", long)


REFUSALS = [
    ('a ::= "x"', "no rule named root"),
    ('root ::= "x"\n\nb ::= c', "line 3 of the grammar, at 'c': no rule has this name"),
    ('root ::= "x"\nroot ::= "y"', "already defined"),
    ('root ::= "x', "still open"),
    (r'root ::= "\q"', "names no character"),
    ("root ::= [z-a]", "backwards"),
    ('root ::= sum\nsum ::= "-"? sum "+" | "1"', "left recursion: 'sum'"),
    ('root ::= "a" root', "no reply can satisfy"),
    ("root ::= <nothing>", "no token of this name"),
    ("root ::= <[99999]>", "no such token"),
    ("root ::= <0xC3>", "part of a character"),
    ('root ::= "a"{99999999999999999999}', "at most 1048576"),
    ("root ::= " + "(" * 9999, "128 deep"),
    ("#" * 2**20 + "\n", "1 MiB"),
    ("root ::= " + "." * 99999, "steps"),
    ("root ::= r0\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(2000)) + "r2000 ::= .", "1024 rules"),
    ('root ::= "a" root "b" | "a" root "c" | "a"{99}', "16384 ways"),
    ('root ::= (("a"?){999999}){999999}', "too many steps"),
    ('root ::= ((""){30000} "~"){99}', "too many steps"),  # Each token alone is within the limit.
    ('{"type": "string",', "not JSON"),
    ({"properties": {"a": {"multipleOf": 2}}}, "'multipleOf' cannot be enforced"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
    ({"oneOf": [{"const": 1}, {"enum": [2, 1.0]}]}, "use anyOf"),
    ({"oneOf": [{"type": "object", "properties": {"a": {"const": n}}} for n in (1, 2)]}, "use anyOf"),
    ({"oneOf": [{"required": ["a"], "properties": {"a": {"const": n}}} for n in (1, 2)]}, "use anyOf"),
    *(
        ({"pattern": pattern}, "pattern cannot be enforced")
        for pattern in ["(?=a)", r"(a)\1", r"\bx", "a$b", "(^a)", "[a", "[a-", "(a", "a)", "a{2", "\\", "[z-a]"]
    ),
    ({"pattern": "(" * 999}, "pattern cannot be enforced"),
    ({"type": "integer", "format": "int32"}, "format 'int32'"),
    ({"format": "iri"}, "format 'iri'"),
    ({"pattern": "a", "maxLength": 3}, "together with maxLength"),
    ({"pattern": "a", "enum": ["b"]}, "together with pattern"),
    ({"uniqueItems": True}, "'uniqueItems'"),
    ({"type": "text"}, "'text'"),
    ({"minLength": "1"}, "minLength"),
    ({"maxItems": -1}, "maxItems"),
    ({"const": [float("nan")]}, "NaN|not JSON"),
    ({"enum": [10**30]}, "64 bits"),
    ({"type": "integer", "minimum": 10**30}, "no reply can satisfy"),
    ({"properties": {"a\0b": {}}}, "U.0000"),
    ({"$ref": "other.json"}, "names no part"),
    ({"$ref": "#"}, "left recursion: '#'"),
    ({"$ref": "#", "type": "null"}, "128 deep"),
    ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no reply can satisfy"),
    ({"additionalProperties": False, "anyOf": [{"properties": {"a": {}}}]}, "together with properties"),
    ({"enum": [[1]], "maxItems": 0}, "together with maxItems"),
    ('{"items":' * 200, "128 deep"),
]


def test_a_few_costly_tokens_are_allowed():
    assert draw(['root ::= ((""){30000} "~"){3}']) == [["~~~"]]


def test_refusals_name_their_cause():
    for (source, cause), message in zip(REFUSALS, draw([source for source, _ in REFUSALS]), strict=True):
        assert isinstance(message, str) and re.search(cause, message), (str(source)[:80], message)


SCHEMA = {"items": {"properties": {"the king": {"enum": ["of the land", 1]}}, "required": ["the king"]}}
SCHEMA |= {"minItems": 5, "maxItems": 6}


def test_run_follows_a_schema_with_drafts_or_without(tmp_path):
    path = tmp_path / "a schema.json"
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(SCHEMA, indent=1).replace("\n", "\r\n").encode())
    words = ["run", TINY_MODEL, "The", "-t", 1, "--seed", 1, "--temp", 1.5]
    drafted = ggkit(*words, "-jf", path)
    assert re.search(r"[1-9]\d* accepted", drafted.stderr)
    assert drafted.stdout == ggkit(*words, "-j", json.dumps(SCHEMA), "--no-draft").stdout
    Draft202012Validator(SCHEMA).validate(json.loads(drafted.stdout.removeprefix("The")))


def test_each_reply_of_a_chat_starts_the_grammar_again():
    words = ["chat", TINY_MODEL, "-t", 1, "--chat-template", "chatml", "--grammar", 'root ::= "Aye" [0-9]']
    assert re.fullmatch(r"(Aye\d\s+){2}", ggkit(*words, input="one\ntwo\n").stdout)


def test_the_program_names_what_is_wrong(tmp_path):
    (tmp_path / "g").write_text("root ::= (")
    assert f"{tmp_path / 'g'}: line 1" in refusal("run", TINY_MODEL, "a", "--grammar-file", tmp_path / "g")
    assert "one grammar" in refusal("run", TINY_MODEL, "a", "-j", "{}", "--grammar", "root ::= .", status=2)
    stuck = ggkit("run", TINY_MODEL, "a", "--grammar", "root ::= <[5]>", "-l", "5-inf", status=2)
    assert "allows no token" in stuck.stderr


def test_a_reply_that_may_not_end_goes_as_far_as_its_grammar():
    result = ggkit("run", TINY_MODEL, "a", "--grammar", 'root ::= "b"{0,9}', "--ignore-eos")
    assert result.stdout.strip() == "a" + "b" * 9
