"""Times generation with and without drafts, on a real chat model."""

import argparse
import re
from functools import partial
from pathlib import Path

from common import GGKIT, alternate, processor, ratio, run, summary

CODE = '''def summarize(orders, tax_rate, discount):
    """Add up the orders and apply tax and discount."""
    total = 0
    for order in orders:
        if order.quantity <= 0:
            raise ValueError("quantity must be positive")
        price = order.unit_price * order.quantity
        if order.category == "books":
            price = price * 0.9
        total += price
    if discount > 0:
        total = total - discount
    shipping = 0 if len(orders) > 5 else 4.99
    print("Number of orders:", len(orders))
    return round(total * (1 + tax_rate) + shipping, 2)'''
PASSAGE = (
    "The ferry leaves the north pier at seven, wether or not the fog has lifted. Most of its passengers work at the "
    "cannery on the island, and they sit in the same seats every day. The captain, who has made the crossing for "
    "thirty years, steers by the sound of the bell on the reef. In winter the trip takes twice as long, and the cook "
    "hands out coffee for free. Nobody has ever asked for a bridge, altough the council offers one every year."
)
TASKS = {
    "Editing code": (f"Change 0.9 to 0.8 in this code, and print all of it.\n\n```python\n{CODE}\n```", 0),
    "Changing a word in a passage": (f'Copy this text word for word, but change "coffee" to "tea":\n\n{PASSAGE}', 0),
    "Rewriting a passage": (f"Repeat this text with its spelling corrected:\n\n{PASSAGE}", 0),
    "Free writing": ("Write a long story about a lighthouse keeper.", 0.8),
}


def generate(command: list[object], texts: set[str]) -> float:
    result = run(command)
    texts.add(result.stdout)
    return float(re.findall(r"generation.* ([\d.]+) tokens/s", result.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--model-draft", type=Path, help="guess with this smaller model, not from earlier text")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--show", action="store_true", help="print the replies")
    args = parser.parse_args()
    print(f"{processor()}\n| Task | With drafts, tokens/s | Without | Ratio |\n|---|--:|--:|--:|")
    for name, (prompt, temperature) in TASKS.items():
        command = [GGKIT, "chat", args.model, prompt, "--single-turn", "-n", 200, "-s", 1, "--temp", temperature]
        texts: set[str] = set()
        ways = {
            "with": partial(generate, [*command, "-md", args.model_draft] if args.model_draft else command, texts),
            "without": partial(generate, [*command, "--no-draft"], texts),
        }
        drafted, plain = alternate(ways, args.rounds).values()
        if len(texts) > 1:
            raise SystemExit(f"{name}: drafts changed the text")
        print(f"| {name} | {summary(drafted)} | {summary(plain)} | {ratio(drafted, plain):.2f} |", flush=True)
        if args.show:
            print(*texts)


if __name__ == "__main__":
    main()
