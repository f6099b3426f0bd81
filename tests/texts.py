"""Real prose, and seeded strings that are hard on tokenizers."""

import random
from pydoc_data.topics import topics

FRAGMENTS = [
    *"the Once upon a time THE We'll WE'LL it's don't I'M 'ſ 'd've abab x naïve café straße".split(),
    *"привет мир γειά שלום مرحبا नमस्ते สวัสดี 你好 世界 こんにちは 한국어 ﬁ ǅ".split(),
    *[
        "e\u0301",
        "a\u0323\u0307",
        "q\u0307\u0323",
        "\u0301",
        "\u212b",
        "\u1112\u1161\u11ab",
        "\u0958",
        "\u0f73",
        "\u0344",
        "한\u11a8",
    ],
    *["🧭", "👩‍👩‍👧", "🇫🇷", "❤️", "\U000e0041", "\ufffd", "▁", "▁▁a", "\x01", "\x04", "\x1b[0m", "\x7f", "\x1c", "\xad"],
    *["0", "12", "345", "1234567", "3.14", "٣٤", "²", "½", "Ⅷ", "１２"],
    *[" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\u2028", "\x85", "\x0b"],
    *[
        "def f(x):",
        "{}",
        "!=",
        "...",
        "?!",
        "//",
        "'",
        '"',
        "_",
        "<0x41>",
        "<s>",
        "</s>",
        "<|im_end|>",
        "<think>",
        "<|user|>",
        "<|",
        "[INST]",
    ],
]


def hard_strings(count, seed=0):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.9:
            return rng.choice(FRAGMENTS)
        point = rng.randrange(*rng.choice([(0x20, 0x400), (0x300, 0x3400), (0xE000, 0x11D00), (0x1D000, 0x1FB00)]))
        return chr(point).replace("\ufeff", "")

    return ["".join(fragment() for _ in range(rng.randrange(12))) for _ in range(count)]


def real_text():
    """English that nobody here wrote, and that every Python has: its own language reference."""
    return "\n".join(topics[name] for name in sorted(topics))
