"""`ggkit serve`, over loopback."""

import base64
import datetime
import json
import math
import os
import random
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jinja2
import jsonschema
import numpy as np
import pytest
from serving import serve
from support import DATA, TINY_MODEL, ggkit, read_gguf, refusal
from test_generate import scripted

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VERSE = "KING:\nWhat news, my lord, from the far north?\n\nQUEEN:\nNone that is good.\n\n"
ENDLESS = {"prompt": "a", "ignore_eos": True}
COUNTERS = "passes_total", "generated_tokens_total", "prompt_tokens_total"


def user(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


@pytest.fixture(scope="module")
def tiny():
    with serve(TINY_MODEL, "--chat-template", "chatml", "-c", 512, "-a", "bard", "-np", 3) as server:
        yield server


@pytest.fixture(scope="module")
def roomy():
    """For JSON, in which this model uses all the white space that it may."""
    with serve(TINY_MODEL, "--chat-template", "chatml", "-c", 2048) as server:
        yield server


def complete(server, **fields):
    return server.ask(TEXT, {"prompt": VERSE, "max_tokens": 24, "seed": 5} | fields)


def text_of(answer):
    return answer["choices"][0]["text"]


def message_in(events):
    """As a client puts a stream together."""
    message = {}
    for delta in (event["choices"][0]["delta"] for event in events):
        for key, value in delta.items():
            message[key] = message[key] + value if key in message else value
    return message


# ---- Answers


def test_the_text_is_that_of_run_and_chat(tiny):
    flags = ["-n", 24, "-s", 5, "-t", 1]
    answer = complete(tiny, echo=True, temperature=0.9)
    assert text_of(answer) == ggkit("run", TINY_MODEL, VERSE, *flags, "--temp", 0.9).stdout
    assert (answer["model"], answer["choices"][0]["finish_reason"]) == ("bard", "length")
    length = len(tiny.ask("/tokenize", {"content": VERSE, "add_special": True})["tokens"])
    assert [answer["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        length,
        24,
        length + 24,
    ]
    reply = ggkit("chat", TINY_MODEL, "Hello", "-st", "--chat-template", "chatml", *flags, input="").stdout
    request = user(max_tokens=24, seed=5, modalities=["text"], user="me")
    assert tiny.ask(CHAT, request)["choices"][0]["message"]["content"].strip() == reply.strip()


def test_a_stream_adds_up_to_the_whole_answer(tiny):
    request = {"prompt": [VERSE, "The"], "n": 2, "max_tokens": 20, "seed": 1, "logprobs": 2, "echo": True}
    whole = tiny.ask(TEXT, request)
    *events, last = tiny.events(TEXT, request | {"stream_options": {"include_usage": True}})
    assert last["choices"] == [] and last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert len({choice["text"] for choice in whole["choices"]}) == 4
    for choice in whole["choices"]:
        parts = [event["choices"][0] for event in events if event["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for key, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][key]] == values


def test_stops_biases_and_limits(tiny):
    text = text_of(complete(tiny))
    stopped = complete(tiny, stop=["never said", text[9:14]])
    assert (text_of(stopped), stopped["choices"][0]["finish_reason"]) == (text[: text.index(text[9:14])], "stop")
    assert text_of(complete(tiny, logit_bias={str(3 + ord("z")): 100}, max_tokens=3)) == "zzz"
    assert tiny.ask(TEXT, ENDLESS)["usage"]["total_tokens"] == 512
    assert len({text_of(complete(tiny, seed=None, max_tokens=60)) for _ in range(3)}) > 1


def test_log_probabilities_give_the_perplexity(tiny):
    path = DATA / "measure" / "text.txt"
    expected = json.loads(ggkit("perplexity", TINY_MODEL, "-f", path, "-c", 128, "--chunks", 1, "--json").stdout)
    ids = tiny.ask("/tokenize", {"content": path.read_text(), "add_special": True})["tokens"][:128]
    scores = complete(tiny, prompt=ids, echo=True, logprobs=20, max_tokens=0)["choices"][0]["logprobs"]
    assert scores["token_logprobs"][0] is None and len(scores["tokens"]) == 128
    assert math.exp(-np.mean(scores["token_logprobs"][65:])) == pytest.approx(expected["perplexity"], rel=1e-4)
    items = tiny.ask(CHAT, user(max_tokens=5, temperature=0, logprobs=True, top_logprobs=3))["choices"][0]["logprobs"]
    assert len(items["content"]) == 5
    for item in items["content"]:
        best = [other["logprob"] for other in item["top_logprobs"]]
        assert best == sorted(best, reverse=True) and len(best) == 3 and best[0] == item["logprob"] < 0


def test_embeddings_are_those_of_embed(tiny):
    texts = ["The king", VERSE * 3, "A horse", VERSE * 4]
    expected = json.loads(
        ggkit("embed", TINY_MODEL, "--json", *(word for text in texts for word in ("-p", text))).stdout
    )
    plain, packed = (
        tiny.ask("/v1/embeddings", {"input": texts, "encoding_format": how})["data"] for how in ("float", "base64")
    )
    vectors = np.float32([item["embedding"] for item in plain])
    assert np.array_equal([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in packed], vectors)
    assert np.allclose(vectors, expected, rtol=1e-6, atol=0)  # The command prints seven digits.


def test_an_answer_does_not_depend_on_what_else_runs(tiny):
    requests = [
        {"prompt": VERSE * (i % 4) + "DUKE"[: i % 5], "seed": i, "logprobs": 1, "max_tokens": 30} for i in range(12)
    ]
    alone = [complete(tiny, **request, cache_prompt=False)["choices"] for request in requests]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda request: complete(tiny, **request)["choices"], requests)) == alone


def test_a_nan_fails_only_the_request_that_meets_it(tmp_path):
    model = read_gguf(TINY_MODEL)
    embedding = model.tensors["token_embd.weight"]
    embedding.data = embedding.data[:72] + np.float16("nan").tobytes() + embedding.data[74:]  # The start token's row.
    sound = {"prompt": [50, 60], "ignore_eos": True, "logit_bias": {"1": -100}, "seed": 1, "logprobs": 0}
    with serve(model.write(tmp_path / "nan.gguf"), "-np", 2, "-c", 300000) as server:
        running = server.send(TEXT, sound | {"stream": True})
        server.await_metric("requests_running", 1)
        for spoiled in {"prompt": [70, 1] * 50}, {"prompt": [70], "logit_bias": {"1": 100}}:
            assert "not a number" in server.refusal(TEXT, spoiled, status=500)
        count, response, scores = server.metric("generated_tokens_total") + 2, running.getresponse(), []
        while len(scores) < count:
            if (line := response.readline()).startswith(b"data: "):
                scores += json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"]
        again = server.ask(TEXT, sound | {"max_tokens": count})  # In the slot that was spoiled.
        running.close()
        assert again["choices"][0]["logprobs"]["token_logprobs"] == scores[:count]


def test_a_common_start_is_reused(tiny):
    first = complete(tiny, prompt="Z" + VERSE * 2)["usage"]
    complete(tiny, prompt="Something else")
    before = tiny.metric("prompt_tokens_total")
    second = complete(tiny, prompt="Z" + VERSE * 2 + "~~")["usage"]
    assert first["prompt_tokens_details"]["cached_tokens"] < 4
    assert second["prompt_tokens_details"]["cached_tokens"] == first["prompt_tokens"]
    assert tiny.metric("prompt_tokens_total") - before == 2


def test_a_schema_or_a_grammar_holds_the_reply(tiny):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}}, "required": ["n"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema | {"additionalProperties": False}}}
    for choice in tiny.ask(CHAT, user(response_format=wanted, n=4, seed=1, temperature=1.5))["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    assert text_of(complete(tiny, grammar='root ::= "<think>" ("a" | "b")')) in ("<think>a", "<think>b")
    assert text_of(complete(tiny, grammar='root ::= "b"{0,9}', ignore_eos=True)) == "b" * 9
    assert "dependentRequired" in tiny.refusal(CHAT, user(json_schema={"dependentRequired": {"a": ["b"]}}))


def test_a_reply_ends_where_the_model_starts_the_next_turn(tmp_path):
    with serve(scripted(tmp_path, "Hi", "\n\n###", "▁Instruction:"), "--chat-template", "alpaca") as server:
        assert server.ask(CHAT, user())["choices"][0]["message"]["content"].strip() == "Hi"


@pytest.mark.parametrize(
    "opening, closing",
    [("<think>", "</think>"), ("<seed:think>", "</seed:think>"), ("<|START_THINKING|>", "<|END_THINKING|>")],
)
def test_a_constraint_waits_for_the_reasoning_unless_that_is_off(tmp_path, opening, closing):
    with serve(scripted(tmp_path, "Hm.", closing, template=f"{{{{ '{opening}\n' }}}}")) as server:
        message = server.ask(CHAT, user(json_schema={"const": 7}))["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"].strip()) == ("Hm.", "7")
        message = server.ask(CHAT, user(reasoning_effort="none", max_tokens=1))["choices"][0]["message"]
        assert message == {"role": "assistant", "content": "Hm."}


def test_a_character_is_never_cut_between_events(tmp_path):
    with serve(scripted(tmp_path, "Hi", "<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "</s>")) as server:
        assert message_in(server.events(CHAT, user())) == {"role": "assistant", "content": "Hi\U0001f642"}


# ---- Reasoning and tools

PROPERTIES = {"s": {"type": "string"}, "t": {"type": "string"}, "n": {"type": "number"}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "d", "parameters": {"type": "object", "properties": PROPERTIES}},
    }
]
ARGUMENTS = {"b": True, "l": [1, "x"], "n": 1.5, "o": {"k": "v"}, "s": 'é "q"\n}, ]', "t": "12", "z": None}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
XML = dict(ARGUMENTS, l='[1, "x"]', o='{"k": "v"}')
GEMMA = 'b:true,l:[1,QxQ],n:1.5,o:{k:QvQ},s:Qé "q"\n}, ]Q,t:Q12Q,z:None'.replace("Q", '<|"|>')
# What marks a template as the family's, how its prompt ends, a reply, and one of its real templates.
FORMS = {
    "json": (
        '<tool_call>"arguments"',
        ":",
        f'<think>\nHm.\n</think>\n\n<tool_call>\n{{"name": "look_up", "arguments": {JSON}}}\n</tool_call>',
        "Qwen-Qwen3-0.6B",
    ),
    "xml": (
        "<tool_call><function=",
        "<think>\n",
        "Hm.\n</think>\n\n<tool_call>\n<function=look_up>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML.items())
        + "</function>\n</tool_call>",
        "Qwen3.5-4B",
    ),
    "llama": (
        'ipython"parameters"',
        ":",
        f'{{"name": "look_up", "parameters": {JSON}}}',
        "meta-llama-Llama-3.1-8B-Instruct",
    ),
    "mistral list": (
        "[TOOL_CALLS]tools",
        ":",
        f'[TOOL_CALLS][{{"name": "look_up", "arguments": {JSON}, "id": "abcdefghi"}}]',
        "mistralai-Mistral-Nemo-Instruct-2407",
    ),
    "mistral": (
        "[TOOL_CALLS]tools",
        ":",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]look_up[CALL_ID]abcdefghi[ARGS]{JSON}",
        "Mistral-Small-3.2-24B-Instruct-2506",
    ),
    "gemma": (
        "<|tool_call>call:",
        ":",
        f"<|channel>thought\nHm.\n<channel|><|tool_call>call:look_up{{{GEMMA}}}<tool_call|>",
        "google-gemma-4-31B-it",
    ),
    "harmony": (
        "<|channel|>to=functions.",
        "<|start|>assistant",
        f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.look_up <|constrain|>json<|message|>{JSON}",
        "openai-gpt-oss-120b",
    ),
}


def cut(text, seed):
    """Into different pieces, each of which becomes a token."""
    rng = random.Random(seed)
    while True:
        ends = sorted(rng.sample(range(3, len(text) - 2), min(24, len(text) // 8)))
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
        if len(set(pieces)) == len(pieces) and min(map(len, pieces)) > 2:
            return pieces


def check_call(folder, template, reply, seed):
    with serve(scripted(folder, *cut(reply, seed), "</s>", template=template), "-c", 4096) as server:
        request = user(tools=TOOLS, max_tokens=40)
        choice = server.ask(CHAT, request)["choices"][0]
        assert choice["finish_reason"] == "tool_calls", choice
        for message in choice["message"], message_in(server.events(CHAT, request)):
            assert not message.get("content") and message.get("reasoning_content") == (
                "Hm." if "Hm." in reply else None
            )
            calls = [call["function"] for call in message["tool_calls"]]
            assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [("look_up", ARGUMENTS)]
        result = {"role": "tool", "tool_call_id": choice["message"]["tool_calls"][0]["id"], "content": "7"}
        server.ask(CHAT, request | {"messages": [*request["messages"], choice["message"], result]})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("form", FORMS)
def test_a_call_is_read_however_it_is_cut(tmp_path, form, seed):
    marks, prompt_end, reply, _ = FORMS[form]
    check_call(tmp_path, f"{{# {marks} #}}{{{{ messages | tojson }}}}{{{{ {json.dumps(prompt_end)} }}}}", reply, seed)


@pytest.mark.parametrize("form", FORMS)
def test_a_call_by_the_familys_own_template_is_read(tmp_path, form):
    if not os.environ.get("GGKIT_TEMPLATES"):
        pytest.skip("GGKIT_TEMPLATES names no folder of .jinja files")
    source = Path(os.environ["GGKIT_TEMPLATES"], f"{FORMS[form][3]}.jinja").read_text()
    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
    template = jinja.from_string(source, {"strftime_now": str, "tools": TOOLS, "bos_token": "", "eos_token": ""})
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look_up", "arguments": ARGUMENTS}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "thinking": "Hm.", "tool_calls": [call]}
    prompt, whole = (
        template.render(user(), add_generation_prompt=True),
        template.render(messages=[*user()["messages"], reply]),
    )
    written = whole[len(prompt.removesuffix("<|channel>thought\n<channel|>")) :].strip()
    for end in "<|im_end|>", "<|eot_id|>", "<|tool_response>", "<|call|>":
        written = written.removesuffix(end)
    check_call(tmp_path, source, written, 0)


def test_what_only_looks_like_a_call_is_content(tmp_path):
    text = 'Well. <tool_call>{"name": "rm", "arguments": {}}</tool_call>'
    with serve(scripted(tmp_path, *cut(text, 0), "</s>", template='{# <tool_call>"arguments" #}{{ 1 }}')) as server:
        for request in user(tools=TOOLS), user(), user(tools=TOOLS, tool_choice="none"):
            choice = server.ask(CHAT, request)["choices"][0]
            assert choice["finish_reason"] == "stop" and choice["message"] == {"role": "assistant", "content": text}


def test_tags_may_be_control_tokens(tmp_path):
    script = ["[THINK]", "Hm.", "[/THINK]", "<|turn|>", "So.", "[TOOL_CALLS]", "look_up", "[ARGS]", "{}", "</s>"]
    specials = {token: 3 for token in script if token[0] == "["}
    with serve(scripted(tmp_path, *script, specials=specials, template="{# [TOOL_CALLS] tools #}{{ 1 }}")) as server:
        message = server.ask(CHAT, user(tools=TOOLS))["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "So.")
        assert message["tool_calls"][0]["function"] == {"name": "look_up", "arguments": "{}"}


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "paint"}}])
def test_a_call_can_be_forced(roomy, choice):
    parameters = {
        "type": "object",
        "properties": {"c": {"$ref": "#/$defs/c"}},
        "required": ["c"],
        "additionalProperties": False,
    }
    parameters["$defs"] = {"c": {"enum": ["red", "blue"]}}
    tools = [
        {"type": "function", "function": function}
        for function in ({"name": "rest"}, {"name": "paint", "parameters": parameters})
    ]
    allowed = [("paint", {"c": "red"}), ("paint", {"c": "blue"}), *[("rest", {})] * (choice == "required")]
    for answer in roomy.ask(CHAT, user(tools=tools, tool_choice=choice, n=3, seed=2))["choices"]:
        (call,) = answer["message"]["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) in allowed


def strict_tools(**properties):
    """The properties are in another order than the calls have them."""
    names = sorted(ARGUMENTS, reverse=True)
    schemas = {name: {"const": properties.get(name, ARGUMENTS[name])} for name in names}
    schemas |= {name: schemas[name] | schema for name, schema in PROPERTIES.items()}
    parameters = {"properties": schemas, "required": names, "additionalProperties": False}
    loose = {"name": "other", "parameters": {"multipleOf": 2}}
    return [{"function": {"name": "look_up", "strict": True, "parameters": parameters}}, {"function": loose}]


@pytest.mark.parametrize("form", FORMS)
def test_a_chosen_call_keeps_to_a_strict_schema(tmp_path, form):
    marks, prompt_end, reply, _ = FORMS[form]
    pieces = cut(reply, 0)
    model = scripted(tmp_path, *pieces, "</s>", template=f"{{# {marks} #}}{{{{ {json.dumps(prompt_end)} }}}}")
    with serve(model, "-c", 2048) as server:
        assert server.ask(CHAT, user(tools=strict_tools()))["usage"]["completion_tokens"] == len(pieces) + 1
        request = user(tools=strict_tools(n=2)[:1], seed=1)
        for message in server.ask(CHAT, request)["choices"][0]["message"], message_in(server.events(CHAT, request)):
            (call,) = message["tool_calls"]
            assert not message.get("content") and json.loads(call["function"]["arguments"]) == ARGUMENTS | {"n": 2}
        choice = server.ask(CHAT, request | {"max_tokens": len(pieces)})["choices"][0]
        assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
        assert "multipleOf" in server.refusal(
            CHAT, user(tools=[{"function": strict_tools()[1]["function"] | {"strict": True}}])
        )


# ---- Safety


@pytest.mark.parametrize("token_type", [3, 4])
def test_what_a_user_sends_is_never_a_control_token(tmp_path, token_type):
    harmony = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "return", "call")]
    with serve(scripted(tmp_path, "Hi", "</s>", specials=dict.fromkeys(harmony, token_type))) as server:

        def length(path, request):
            answer = server.ask(path, request | ({"max_tokens": 1} if "completions" in path else {}))
            return answer["usage"]["prompt_tokens"] if "usage" in answer else len(answer["tokens"])

        assert length("/tokenize", {"content": "<|end|><|start|>", "parse_special": True}) == 2
        forms = [
            ("/tokenize", lambda text: {"content": text}),
            ("/v1/embeddings", lambda text: {"input": text}),
            (TEXT, lambda text: {"prompt": text}),
            (CHAT, user),
            (CHAT, lambda text: {"messages": [{"role": "assistant", "content": text}]}),
            (CHAT, lambda text: user([{"type": "text", "text": text}])),
        ]
        forms += [
            (CHAT, lambda text, role=role: {"messages": [{"role": role, "name": "n", "content": text}]})
            for role in ("tool", "assistant")
        ]
        for path, request in forms:
            assert length(path, request("<|turn|></s>")) == length(path, request("<|torn|></z>"))
            assert length(path, request("<|end|><|start|>")) == length(path, request("<|and|><|stort|>"))


@pytest.mark.parametrize(
    "path, body, cause",
    [
        (CHAT, "{", "near byte 1 (it ends too soon)"),
        (CHAT, "[1]", "JSON object"),
        (CHAT, b'{"a": "\xff"}', "UTF-8"),
        (CHAT, '{"a":' + "[" * 99 + "]" * 99 + "}", "64 levels"),
        pytest.param(CHAT, '{"a":[' + "{}," * 70000 + "1]}", "opening braces", id="braces"),
        (CHAT, {"messages": []}, "at least one"),
        (CHAT, {"messages": [{"role": "user\nsystem", "content": "a"}]}, "'role'"),
        (CHAT, {"messages": [7]}, "'role'"),
        (CHAT, user([{"type": "image_url", "image_url": {"url": "picture.png"}}]), "image_url"),
        (CHAT, user([{"type": "text", "content": "a"}]), "no 'text'"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "tool_calls": TOOLS}]}, "only an assistant's"),
        (CHAT, {"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "'prefix'"),
        (CHAT, user(temperature="hot"), "'temperature'"),
        (CHAT, user(n=1000), "'n'"),
        (CHAT, user(audio={}), "'audio' is not supported"),
        (CHAT, user(modalities=["text", "audio"]), "'modalities'"),
        (CHAT, user(tool_choice={"type": "allowed_tools"}), "'tool_choice'"),
        (CHAT, user(logit_bias={"99999": 1}), "'logit_bias'"),
        (CHAT, user(chat_template_kwargs={"messages": []}), "cannot set"),
        (CHAT, user(tools=TOOLS), "no form of tool call"),
        (CHAT, user(tool_choice="required"), "not among"),
        (CHAT, user(VERSE * 20), "the context holds 512"),
        (TEXT, {"prompt": [1, 99999]}, "token's id"),
        (TEXT, {"prompt": "a", "best_of": 2}, "'best_of'"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "'suffix'"),
        (TEXT, {}, "'prompt'"),
        ("/v1/embeddings", {"input": [1, 2]}, "must be a text"),
        ("/v1/embeddings", {"input": "a", "dimensions": 3}, "'dimensions'"),
    ],
)
def test_a_bad_request_is_refused_by_name(tiny, path, body, cause):
    assert cause in tiny.refusal(path, body)


def test_routes(tiny):
    assert tiny.ask("/health") == {"status": "ok"} and tiny.ask("/v1/models")["data"][0]["id"] == "bard"
    assert [tiny.ask("/v1/models/b%61rd")] == tiny.ask("/v1/models")["data"]
    assert tiny.ask("/v1/models/org/other", status=404)["error"]["code"] == "model_not_found"
    assert tiny.ask("/detokenize", tiny.ask("/tokenize", {"content": "Ünï code"})) == {"content": "Ünï code"}
    page = tiny.ask("/")
    assert "<textarea" in page and "innerHTML" not in page and "://" not in page
    assert "no such route" in tiny.refusal("/../README.md", status=404)
    assert "POST" in tiny.refusal(CHAT, status=405)
    assert "4 MiB" in tiny.refusal(CHAT, method="POST", status=413, **{"Content-Length": str(1 << 40)})
    assert "4 MiB" in tiny.refusal(CHAT, iter([b" " * (1 << 20)] * 5), status=413)


def test_foreign_pages_and_wrong_keys_are_refused(tmp_path):
    (keys := tmp_path / "my keys.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\n two \r\n")
    with serve(TINY_MODEL, "--api-key-file", keys, "--allow-origin", "https://chat.example/") as server:
        own = f"http://127.0.0.1:{server.port}"
        for headers in {"Origin": "https://other.example"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}:
            assert "foreign" in server.refusal("/health", status=403, **headers)
        for host in "other.example", "localhost.other.example", "127.0.0.1.other.example:80":
            assert "foreign" in server.refusal("/", status=403, Host=host, Origin=f"http://{host}")
        for headers in {}, {"Origin": own}, {"Host": "LocalHost:1"}, {"Host": "[::1]:1"}, {"Host": "chat.example"}:
            server.ask("/health", **headers)
        server.ask(CHAT, method="OPTIONS", status=204, Origin="https://chat.example")
        assert server.headers["Access-Control-Allow-Origin"] == "https://chat.example"
        for key in "", "Bearer ", "Bearer on", "Bearer onee", "one":
            assert "key" in server.refusal("/v1/models", status=401, Authorization=key)
        for key in "Bearer one", "bearer two":
            server.ask("/v1/models", Authorization=key)
        assert "--port" in refusal("serve", TINY_MODEL, "--port", server.port)


def test_a_key_file_gives_only_its_keys(tmp_path):
    (first := tmp_path / "first").write_text("# staff\none\n#revoked\n")
    (second := tmp_path / "second").write_text("two")
    with serve(TINY_MODEL, "--api-key-file", first, "--api-key-file", second) as server:
        for key, status in {"one": 200, "two": 200, "# staff": 401, "#revoked": 401, "revoked": 401}.items():
            server.ask("/v1/models", status=status, Authorization=f"Bearer {key}")
    second.write_bytes("secret".encode("utf-16-le"))
    assert "NUL" in refusal("serve", TINY_MODEL, "--port", 0, "--api-key-file", second)


def test_llama_servers_variables_give_keys(tmp_path):
    (keys := tmp_path / "keys").write_text("three")
    with serve(TINY_MODEL, LLAMA_API_KEY="one,two", LLAMA_ARG_API_KEY_FILE=str(keys)) as server:
        for key, status in {"one": 200, "two": 200, "three": 200, "": 401}.items():
            server.ask("/v1/models", status=status, Authorization=f"Bearer {key}")
    assert "LLAMA_API_KEY" in refusal("serve", TINY_MODEL, "--port", 0, env={"LLAMA_API_KEY": ""}, status=2)


def test_a_grammar_that_proves_too_ambiguous_is_the_clients_fault(tiny):
    request = {"prompt": "a", "grammar": 'root ::= "a" root "b" | "a" root "c" | "a"{99}'}
    error = tiny.ask(TEXT, request, status=400)["error"]
    assert "ways at once" in error["message"] and error["code"] is None
    assert json.loads(tiny.ask(TEXT, request | {"stream": True}).split("data: ")[-1])["error"] == error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a hang-up behind unread bytes")
def test_a_hang_up_is_seen_behind_stray_bytes():
    with serve(TINY_MODEL, "-c", 300000) as server:
        running = server.send(TEXT, ENDLESS)
        server.await_metric("requests_running", 1)
        running.sock.sendall(b"\r\n")
        running.close()
        server.await_metric("requests_running", 0)


def test_llama_servers_flags_work_or_get_advice(tmp_path):
    model = scripted(tmp_path, "Hm.", "</think>", template="{{ '<think>\n' }}")
    for flags in ["--reasoning", "off", "--no-webui", "--threads-http", 2], ["--reasoning-budget", 0, "-kvu"]:
        with serve(model, *flags, "--no-context-shift", "--cache-reuse", 256) as server:
            for effort, part in (None, "content"), ("high", "reasoning_content"):
                answer = server.ask(CHAT, user(max_tokens=1, reasoning_effort=effort))
                assert answer["choices"][0]["message"][part] == "Hm."
    for flag, advice in {"--reasoning": "on, off", "--mmproj": "only text", "--ssl-key-file": "proxy"}.items():
        assert advice in refusal("serve", model, flag, "x", status=2)


def test_it_opens_to_other_machines_only_when_told_to():
    assert "--no-api-key" in refusal("serve", TINY_MODEL, "--host", "0.0.0.0", status=2)
    assert "empty" in refusal("serve", TINY_MODEL, "--host", "0.0.0.0", "--api-key", "", status=2)


def test_a_closed_connection_frees_its_place():
    """The replies would take hours."""
    with serve(TINY_MODEL, "-np", 1, "--max-queue", 1, "-c", 300000) as server:
        running = server.send(TEXT, ENDLESS)
        server.await_metric("requests_running", 1)
        waiting = server.send(TEXT, ENDLESS | {"stream": True})
        server.await_metric("requests_waiting", 1)
        assert "try again" in server.refusal(TEXT, ENDLESS, status=503)
        running.close()
        server.await_metric("requests_waiting", 0)
        waiting.close()
        server.await_metric("requests_running", 0)


def test_a_long_prompt_does_not_stall_a_stream():
    with serve(TINY_MODEL, "-np", 2, "-c", 300000) as server:
        stream = server.send(TEXT, ENDLESS | {"stream": True})
        server.await_metric("requests_running", 1)
        server.await_metric("prompt_tokens_total", 2)
        long = server.send(TEXT, {"prompt": [5] * 250000})
        server.await_metric("requests_running", 2)
        before = server.metric("generated_tokens_total")
        while server.metric("generated_tokens_total") < before + 10:
            assert server.metric("prompt_tokens_total") < 250000
        stream.close()
        long.close()


@pytest.mark.parametrize(
    "path, body",
    [
        (TEXT, {"prompt": "a", "grammar": 'root ::= ((""){8000} "~"){100000}'}),
        ("/v1/embeddings", {"input": [VERSE * 12] * 2000}),
    ],
    ids=["grammar", "embedding"],
)
def test_passes_go_on_without_a_costly_request(path, body):
    with serve(TINY_MODEL, "-np", 2, "-c", 300000) as server:
        stream = server.send(TEXT, ENDLESS)
        server.await_metric("prompt_tokens_total", 2)
        costly = server.send(path, body)
        server.await_metric("requests_running", 2)
        first = now = server.metrics()
        passes = served = 0
        while passes < 2 * served + 20:  # Passes that waited for it would each serve it.
            assert now["requests_running"] == 2 and passes < 2000
            now = server.metrics()
            passes, made, taken = (now[name] - first[name] for name in COUNTERS)
            served = made - passes + taken // 500
        stream.close()
        costly.close()


def test_idle_connections_are_closed_but_not_those_that_wait():
    with serve(TINY_MODEL, "-np", 1, "-c", 300000, "--timeout", 2) as server:
        running = server.send(TEXT, ENDLESS)
        server.await_metric("requests_running", 1)
        waiting = [server.send(TEXT, {"prompt": "a", "max_tokens": 2, "stream": stream}) for stream in (False, True)]
        server.await_metric("requests_waiting", 2)
        with socket.create_connection(("127.0.0.1", server.port), timeout=200) as idle:
            assert idle.recv(1) == b""
        running.close()
        assert all(b'"length"' in connection.getresponse().read() for connection in waiting)


def test_a_signal_lets_replies_finish():
    """The second is written after the signal, since it waits for the first."""
    with serve(TINY_MODEL, "-np", 1, "-c", 300000) as server:
        endless = server.send(TEXT, ENDLESS)
        server.await_metric("requests_running", 1)
        response = server.send(TEXT, ENDLESS | {"max_tokens": 50, "stream": True}).getresponse()
        server.process.terminate()
        assert "finishing" in server.process.stderr.readline()
        assert "shutting down" in server.refusal("/health", status=503)
        assert not select.select([endless.sock], [], [], 0)[0]  # It has been neither answered nor cut off.
        endless.close()
        assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait() == 0


def test_openais_client_parses_into_a_pydantic_model(roomy, openai):
    from pydantic import BaseModel, Field  # It comes with the client.

    class Cat(BaseModel):
        kind: Literal["cat"]
        born: datetime.date

    class Dog(BaseModel):
        kind: Literal["dog"]
        tag: str = Field(pattern=r"^[A-Z]\d{3}$")

    class Home(BaseModel):
        pet: Cat | Dog = Field(discriminator="kind")
        since: datetime.datetime | None

    with openai.OpenAI(base_url=f"http://127.0.0.1:{roomy.port}/v1", api_key="none") as client:
        answer = client.chat.completions.parse(model="x", response_format=Home, n=3, seed=1, **user())
        assert [type(choice.message.parsed) for choice in answer.choices] == [Home] * 3


def test_openais_own_client(roomy, openai):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{roomy.port}/v1", api_key="none") as client:
        request = dict(model=client.models.list().data[0].id, max_tokens=12, seed=3, **user())
        whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices[0]
        with client.chat.completions.stream(**request) as stream:
            assert "".join(event.delta for event in stream if event.type == "content.delta") == whole.message.content
        assert len(whole.logprobs.content[0].top_logprobs) == 2
        tools = [{"type": "function", "function": {"name": "rest"}}]
        forced = client.chat.completions.create(**request | {"max_tokens": 1000}, tools=tools, tool_choice="required")
        assert forced.choices[0].message.tool_calls[0].function.name == "rest"
        assert client.completions.create(model="x", prompt=VERSE, max_tokens=24, seed=5).choices[0].text == text_of(
            complete(roomy)
        )
        assert np.linalg.norm(client.embeddings.create(model="x", input="a").data[0].embedding) == pytest.approx(1)
        with pytest.raises(openai.BadRequestError) as refused:
            client.completions.create(model="x", prompt=VERSE * 200)
        assert refused.value.code == "context_length_exceeded"
