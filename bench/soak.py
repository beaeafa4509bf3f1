"""Clients that hang up, stall and send bad bodies. Good replies must stay their own, and memory flat. For Linux."""

import argparse
import contextlib
import http.client
import json
import random
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import GGKIT, ROOT

KINDS = 40


def body_of(kind: int, stream: bool) -> bytes:
    request = {"messages": [{"role": "user", "content": f"Who is {kind}? " * (1 + kind % 5)}], "seed": kind}
    extra = {"json_schema": {"type": "array", "maxItems": 2}} if kind % 4 == 0 else {}
    return json.dumps(request | extra | {"max_tokens": 12, "stream": stream}).encode()


def connect(port: int, body: bytes, length: int | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Length": str(length or len(body))})
    return connection


def reply(port: int, kind: int, stream: bool) -> str:
    with contextlib.closing(connect(port, body_of(kind, stream))) as connection:
        text = connection.getresponse().read().decode()
    if not stream:
        return str(json.loads(text)["choices"][0]["message"]["content"])
    events = re.findall(r"^data: (\{.*)$", text, re.M)
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def client(port: int, expected: list[str], seed: int, end: float) -> Counter[str]:
    rng, done = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        kind, stream = rng.randrange(KINDS), rng.random() < 0.5
        action, body = rng.choice(["good"] * 4 + ["hang up", "stall", "bad"]), bytearray(body_of(kind, stream))
        if action == "good" and reply(port, kind, stream) != expected[kind]:
            action = "CROSSED"
        elif action != "good":
            body[rng.randrange(len(body))] ^= rng.randrange(128) * (action == "bad")
            with contextlib.closing(connect(port, bytes(body), len(body) + (action == "stall"))) as connection:
                time.sleep({"hang up": 0.004, "stall": 8, "bad": 0}[action] * rng.random())
                if action == "bad":
                    connection.getresponse().read()
        done[action] += 1
        time.sleep(rng.random() * 2)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=600)
    args = parser.parse_args()
    model = ROOT / "tests" / "data" / "models" / "gqa-q4_0.gguf"
    command = [GGKIT, "serve", model, "--port", 0, "--chat-template", "chatml", "--timeout", 5, "-c", 256, "-t", 1]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            port = int(next(line for line in server.stderr if "listening" in line).rsplit(":", 1)[1])
            expected, end = [reply(port, kind, False) for kind in range(KINDS)], time.monotonic() + args.seconds
            with ThreadPoolExecutor(args.clients) as pool:
                clients = [pool.submit(client, port, expected, seed, end) for seed in range(args.clients)]
                for _ in range(10):
                    time.sleep(args.seconds / 10)
                    print(*re.findall(r"RssAnon:\s*(.*)", Path(f"/proc/{server.pid}/status").read_text()), flush=True)
                done = sum((future.result() for future in clients), Counter[str]())
        finally:
            server.terminate()
        print(dict(done), server.stderr.read())
    raise SystemExit(server.returncode or done["CROSSED"] > 0)


if __name__ == "__main__":
    main()
