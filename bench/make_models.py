"""Writes the models that compare.py times: python -m bench.make_models FOLDER SMOLLM2_FOLDER...

The SmolLM2 models are real. The others are random weights in the published shapes, which time the
same. It needs `make test-reference`'s environment on PATH, for llama-quantize among other things.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import export
from tests.models import PIECES, tokenizer_json

KEYS = """model_type hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
vocab_size max_position_embeddings""".split()
SHAPES = {
    "stories260K": (["llama", 64, 172, 5, 8, 4, 8, 512, 512], ["F32"]),
    "stories15M": (["llama", 288, 768, 6, 6, 6, 48, 32000, 1024], ["F32", "Q8_0"]),
    "stories110M": (["llama", 768, 2048, 12, 12, 12, 64, 32000, 1024], ["F32"]),
    "Qwen2.5-0.5B": (["qwen2", 896, 4864, 24, 14, 2, 64, 151936, 32768], ["Q4_K_M"]),
    "Qwen3-0.6B": (["qwen3", 1024, 3072, 28, 16, 8, 128, 151936, 40960], ["Q8_0", "Q4_K_M"]),
    "Llama-3.2-1B": (["llama", 2048, 8192, 16, 32, 8, 64, 128256, 131072], ["Q4_0"]),
}


def write_random(folder: Path, config: dict[str, Any]) -> None:
    rng = np.random.default_rng(0)
    shapes = export.expected_shapes(export.complete_config(config))
    del shapes[export.CLASSIFIER]
    weights = {name: ("norm" in name) + rng.standard_normal(shape, np.float32) * 0.02 for name, shape in shapes.items()}
    save_file({name: values.astype(np.float16) for name, values in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(
        json.dumps(tokenizer_json(PIECES + [f"▁w{i}" for i in range(config["vocab_size"] - len(PIECES))]))
    )


def convert(source: Path, stem: Path, types: list[str]) -> None:
    def run_export(path: str, kind: str) -> None:
        subprocess.run([sys.executable, export.__file__, source, path, "--type", kind], check=True)

    with tempfile.TemporaryDirectory() as scratch:
        run_export(f"{scratch}/f16.gguf", "f16")
        for kind in types:
            if kind.startswith("Q"):
                subprocess.run(
                    ["llama-quantize", f"{scratch}/f16.gguf", f"{stem}-{kind}.gguf", kind],
                    check=True,
                    capture_output=True,
                )
            else:
                run_export(f"{stem}-{kind}.gguf", kind.lower())
    if "F32" in types:  # for llama2.c, which wants a folder of its own for the tokenizer
        stem.mkdir(exist_ok=True)
        run_export(f"{stem}/model.bin", "f32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("real", type=Path, nargs="*")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    for source in args.real:
        convert(source, args.folder / source.name.removesuffix("-Instruct"), ["BF16", "Q8_0", "Q4_0", "Q4_K_M"])
    for name, (values, types) in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_random(Path(scratch), dict(zip(KEYS, values)) | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5})
            convert(Path(scratch), args.folder / name, types)


if __name__ == "__main__":
    main()
