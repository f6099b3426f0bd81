"""Rewrites tests/data from transformers, tokenizers and gguf, so that `make test` needs none of them.

Run it from the top folder, in `make test-reference`'s environment: python -m tools.take_references
"""

import hashlib
import json
import tempfile
from pathlib import Path

import gguf
import numpy as np

from tests.cases import CASES, IDS, model_for, sampled
from tests.models import BLOCKS, random_blocks
from tests.reference.outside import TOKENIZERS, train_tokenizer, transformers_logits
from tests.texts import hard_strings

DATA = Path("tests/data")


def logits(name: str) -> list[float]:
    """Before the original length, and then past it."""
    with tempfile.TemporaryDirectory() as folder:
        model_for(name).folder(Path(folder))
        return [
            round(float(x), 6) for ids in (IDS[:20], IDS) for x in sampled(transformers_logits(folder, ids).ravel())
        ]


def unpacked(name: str) -> str:
    blocks = np.frombuffer(random_blocks(name, 256 * 256, "model.layers.0.mlp.up_proj.weight"), np.uint8)
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()]) + np.float32(0)  # -0 becomes 0
    return hashlib.sha256(values.tobytes()).hexdigest()


def ids(name: str) -> list[int]:
    tokenizer = train_tokenizer(name, 340)
    (DATA / f"{name}.json").write_text(tokenizer.to_str() + "\n")
    return list(tokenizer.encode("".join(hard_strings(150))).ids)


def main() -> None:
    references = {
        "logits": {name: logits(name) for name in CASES},
        "unpacked": {name: unpacked(name) for name in BLOCKS},
        "ids": {f"{name}.json": ids(name) for name in TOKENIZERS},
    }
    text = json.dumps(references, separators=(",", ":"))
    (DATA / "references.json").write_text(text.replace(',"', ',\n"') + "\n")


if __name__ == "__main__":
    main()
