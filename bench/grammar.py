"""Times constrained sampling on random logits, in processor time. Needs `make test-programs`."""

import argparse
import json
import subprocess

from common import GGKIT, processor

PERSON = {
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "tags": {"items": {"type": "string"}, "minItems": 1, "maxItems": 4},
    },
    "required": ["name", "age", "role", "tags"],
}
SOURCES = {
    "a record": json.dumps(PERSON),
    "any JSON object": '{"type": "object"}',
    "a string of 200 to 400": '{"minLength": 200, "maxLength": 400}',
    "words, in GBNF": 'root ::= (" " [a-z]+){50}',
}


def microseconds(model: str, source: str, top_k: int) -> list[float]:
    """For a token with the constraint, and without it."""
    command = [str(GGKIT.parent / "tests" / "support" / "constrain"), model, "10", str(top_k), "time"]
    output = subprocess.run(command, input=source, capture_output=True, check=True, text=True).stdout
    return [float(word) for word in output.split()[-2:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file with a large vocabulary; it needs no tensors")
    parser.add_argument("--top-k", type=int, default=40)
    args = parser.parse_args()
    print(f"{processor()}; microseconds a token\n{'':24} constrained   free   cost")
    for name, source in SOURCES.items():
        held, free = microseconds(args.model, source, args.top_k)
        print(f"{name:24} {held:11.0f} {free:6.0f} {held - free:6.0f}")


if __name__ == "__main__":
    main()
