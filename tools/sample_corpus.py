"""Samples the bundled model's training stories with Phasor, as JSON lines of {"text": ...}."""

import argparse
import itertools
import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

RUN = Path(__file__).parent.parent / "run"
HEROES = ["girl", "boy", "rabbit", "robot", "fox", "baker", "sailor", "mouse", "queen", "dragon", "owl", "farmer"]
TOPICS = ["a lost key", "the sea", "a storm", "sharing", "the moon", "a garden", "winter", "a new friend"]


def sample(prompts: Iterable[str], *options: str) -> Iterator[str]:
    """Yields the continuations that came to an end by themselves."""
    with tempfile.TemporaryFile("w+") as lines:
        lines.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        lines.seek(0)
        command = [str(RUN), *options, "--prompts", "-", "--max-new", "500"]
        with subprocess.Popen(command, stdin=lines, stdout=subprocess.PIPE) as process:
            for result in map(json.loads, process.stdout or []):
                if result["stop_reason"] == "eos":
                    yield result["text"].strip()
        if process.returncode:
            raise SystemExit(f"{RUN} failed")


def request(hero: str, topic: str) -> str:
    ask = f"Write a very short story for a small child about a {hero} and {topic}. Use simple words."
    return f"<|im_start|>user\n{ask}<|im_end|>\n<|im_start|>assistant\nOnce upon a time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories260k", help="stories260K.bin")
    parser.add_argument("tokenizer", help="its tok512.bin")
    parser.add_argument("smollm2", help="the folder of SmolLM2-135M-Instruct")
    parser.add_argument("--simple", type=int, default=30000, help="stories to draw from stories260K")
    parser.add_argument("--varied", type=int, default=288, help="stories to draw from SmolLM2")
    args = parser.parse_args()

    for text in sample([""] * args.simple, args.stories260k, "-z", args.tokenizer, "-t", "0.8", "-s", "1"):
        print(json.dumps({"text": text}))
    requests = itertools.islice(
        itertools.cycle(itertools.starmap(request, itertools.product(HEROES, TOPICS))), args.varied
    )
    for text in sample(requests, args.smollm2, "--quantize", "q8_0", "--special", "-t", "0.7", "-s", "1"):
        print(json.dumps({"text": "Once upon a time" + ("" if text.startswith(",") else " ") + text}))


if __name__ == "__main__":
    main()
