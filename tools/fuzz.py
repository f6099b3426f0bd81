"""Fuzzes every parser under ASan and UBSan, from seeds of our own: python -m tools.fuzz [--seconds 600] [TARGET ...]"""

import argparse
import json
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from tests.cases import CASES
from tests.models import BLOCKS, PIECES, Model, tokenizer_bin, write_gguf
from tests.support import ROOT, write_npy

BUILD = "build-fuzz"
SMALL = {
    "hidden_size": 8,
    "intermediate_size": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 4,
    "max_position_embeddings": 4,
}
WIDE = SMALL | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}


def folder(files: dict[str, bytes]) -> bytes:
    return b"".join(f"\n@{name}\n".encode() + content for name, content in files.items())


def safetensors_seeds(scratch: Path) -> list[bytes]:
    seeds = []
    for i, (changes, _, _) in enumerate(CASES.values()):
        model = Model(
            **SMALL | {"hidden_size": 2, "head_dim": 20} | changes | {"num_key_value_heads": 1, "num_hidden_layers": 2}
        )
        weights = (model.folder(scratch / str(i), "bf16") / "model.safetensors").read_bytes()
        index = json.dumps({"weight_map": dict.fromkeys(list(model.shapes)[:2], "shard")}).encode()
        files = (
            {"model.safetensors": weights}
            if i % 4
            else {
                "model.safetensors.index.json": index,
                "shard": weights,
                "generation_config.json": b'{"eos_token_id":[1,2]}',
            }
        )
        seeds.append(folder({"config.json": json.dumps(model.config).encode()} | files))
    return seeds


def gguf_seeds(scratch: Path) -> list[bytes]:
    path = scratch / "seed"
    seeds = [Model(**WIDE).gguf(path, [kind]).read_bytes() for kind, block in BLOCKS.items() if block[1] == 32]
    for changes, keys, vectors in CASES.values():
        model = Model(
            **SMALL | {"head_dim": 20} | changes | {"hidden_size": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
        )
        seeds.append(model.gguf(path, ["f16"], keys or {}, vectors).read_bytes())
    vocabulary = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": ["a", "b", "ab", "<|im_end|>"],
        "token_type": [1, 1, 1, 3],
        "merges": ["a b"],
        "eot_token_id": 3,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | {
        "tokenizer.chat_template": "<|im_start|>system\\nHi<|im_end|>"
    }
    return [*seeds, write_gguf(path, keys, {}).read_bytes()]


def tokenizer_seeds() -> list[bytes]:
    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    pieces = [(piece.encode(), 1 + i % 5) for i, piece in enumerate(PIECES[250:])]
    model = b"".join(
        field(1, field(1, text) + b"\x15" + struct.pack("<f", -len(text)) + bytes([0x18, kind]))
        for text, kind in pieces
    )
    model += field(2, b"\x18\x02") + field(3, b"\x20\x00")
    config = {
        "added_tokens_decoder": {"90": {"content": "<|end|>", "rstrip": True}},
        "eos_token": "<|end|>",
        "chat_template": [{"name": "default", "template": "[INST]<<SYS>>"}],
    }
    template = b'<|im_start|>Reasoning Mode /system_override Today Date "You are\\n"'
    return [
        tokenizer_bin(PIECES[250:]),
        model,
        folder({"tokenizer.model": model, "tokenizer_config.json": json.dumps(config).encode()}),
        folder({"tokenizer.model": model, "chat_template.jinja": template}),
        *(path.read_bytes() for path in (ROOT / "tests/data").glob("*.json") if path.stem != "references"),
    ]


def make_seeds(target: str, scratch: Path) -> list[bytes]:
    path = scratch / "seed"
    if target == "bin":
        return [
            Model(**shape).bin(path, version, group).read_bytes()
            for shape, version, group in [(SMALL, 0, 4), (SMALL, 1, 4), (SMALL, 2, 4), (WIDE, 2, 32)]
        ]
    if target == "npy":
        return [write_npy(path, (2, 3), [1.0] * 6, kind, kind == "<f2").read_bytes() for kind in ("<f2", ">f4", "<f8")]
    if target == "json":
        return [
            '\ufeff{"a": [1, -2.5e-3, true, null, NaN], "\\ud83e\\udded\\n": '
            '{"a": "e\u0301 한 we\'ll  12\u3000"}}'.encode()
        ]
    if target == "prompts":
        return [
            b'{"prompt": "a b", "id": [1], "stop": ["a", "b"], "top_k": 3, "seed": 4}\r\n\n'
            b'{"prompt": "", "max_new": 2, "temperature": 0}\n'
        ]
    if target == "safetensors":
        return safetensors_seeds(scratch)
    return gguf_seeds(scratch) if target == "gguf" else tokenizer_seeds()


def fuzz(target: str, seconds: int, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "corpus").mkdir()
        for i, content in enumerate(make_seeds(target, scratch)):
            (scratch / "corpus" / str(i)).write_bytes(content)
        Model(**SMALL | {"vocab_size": 320}).gguf(scratch / "model")
        shutil.copytree(ROOT / "tests/data", scratch, dirs_exist_ok=True)
        options = [
            f"-max_total_time={seconds}",
            f"-seed={seed}",
            "-timeout=20",
            "-malloc_limit_mb=512",
            "-close_fd_mask=3",
            f"-artifact_prefix={ROOT / BUILD}/{target}-",
        ]
        result = subprocess.run(
            [ROOT / BUILD / "fuzz", "corpus", *options],
            cwd=scratch,
            env=os.environ | {"FUZZ_TARGET": target},
            capture_output=True,
        )
    lines = result.stderr.decode(errors="replace").splitlines()
    print(
        f"{target}:",
        "\n".join(lines[-60:] if result.returncode else [line for line in lines if "DONE" in line]),
        flush=True,
    )
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="*", default=["bin", "gguf", "safetensors", "json", "tokenizers", "npy", "prompts"]
    )
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    flags = "-O1 -g -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
    command = f"make -s CC=clang OPENMP=0 BUILD={BUILD} KERNEL_CFLAGS=-fno-sanitize=undefined,fuzzer-no-link"
    subprocess.run([*command.split(), f"CFLAGS={flags}", f"{BUILD}/fuzz"], cwd=ROOT, check=True)
    outcomes = [fuzz(target, args.seconds, args.seed) for target in args.targets]
    raise SystemExit(not all(outcomes))


if __name__ == "__main__":
    main()
