"""Times `ggkit serve` against llama-server, with clients that each stream replies to prompts of their own."""

import argparse
import http.client
import json
import random
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from statistics import mean

import models
from common import GGKIT, processor, ratio, summary

CLIENTS, PROMPT, REPLY, CONTEXT = 8, 128, 64, 256


def first_token_seconds(port: int, seed: int) -> float:
    """It returns when the whole reply has come."""
    request = {"prompt": random.Random(seed).sample(range(400, 2000), PROMPT), "max_tokens": REPLY, "stream": True}
    request |= {"ignore_eos": True, "logit_bias": {"300": 100}, "temperature": 0}  # Random weights write no UTF-8.
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data: {")]
    if b'"length"' not in events[-1][1]:
        raise SystemExit(f"a reply ended early: {events[-1][1]!r}")
    return events[0][0] - start


def is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def measure(command: list[object]) -> tuple[float, float]:
    """Generated tokens a second, and the mean seconds to the first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    raise SystemExit(f"{command[0]} did not start")
                time.sleep(0.1)
            start = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                waits = list(pool.map(first_token_seconds, [port] * CLIENTS, range(CLIENTS)))
            return CLIENTS * REPLY / (time.perf_counter() - start), mean(waits)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of a native llama-server")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models.write_model(model := Path(folder, "model.gguf"), models.SHAPES["1.1b"].cut(args.layers), "Q4_K_M")
        flags = ["-m", model, "-t", args.threads, "-np", CLIENTS, "-c"]
        commands = [GGKIT, "serve", *flags, CONTEXT], [args.llama / "llama-server", *flags, CLIENTS * CONTEXT]
        rounds = [[measure(command) for command in commands] for _ in range(args.rounds)]
    print(processor())
    for i, name in enumerate(("Generated tokens a second", "Seconds to the first token")):
        ours, theirs = ([results[who][i] for results in rounds] for who in range(2))
        print(f"| {name} | {summary(ours)} | {summary(theirs)} | {ratio(ours, theirs):.2f} |")


if __name__ == "__main__":
    main()
