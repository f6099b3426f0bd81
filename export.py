# /// script
# requires-python = ">=3.10"
# dependencies = ["gguf", "huggingface_hub", "ml_dtypes", "numpy", "safetensors", "sentencepiece", "tqdm"]
# ///
"""Converts a model into one file that Phasor can map: GGUF, or llama2.c's .bin.

SOURCE is a Hugging Face folder or hub name, or a llama2.c training checkpoint (.pt).
Pickles (pytorch_model.bin and .pt) also need PyTorch: `uv run --with torch export.py ...`.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import re
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tqdm import tqdm

Array = NDArray[Any]
Settings = dict[str, Any]
Kind = gguf.TokenType
EMBEDDING, CLASSIFIER = "model.embed_tokens.weight", "lm_head.weight"


class Refusal(Exception):
    """Why this model cannot be exported, in one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Each library has its own exceptions for a bad file, and few of them say which file."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{path}: {type(error).__name__}: {' '.join(str(error).split())[:400]}") from error


def read_json(path: Path) -> Settings:
    with reading(path):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


# ---- Sources: tensors under their Hugging Face names, read only when asked for


@dataclass
class Tensor:
    shape: tuple[int, ...]
    type: str
    read: Callable[[], Array]


@dataclass
class Model:
    config: Settings
    tensors: dict[str, Tensor]
    folder: Path
    adjacent: bool = False  # RoPE pairs rows (2i, 2i + 1) of q and k, and not (i, i + half)


def safetensors_in(path: Path) -> dict[str, Tensor]:
    def read(name: str) -> Array:
        with reading(path), safe_open(path, "numpy") as file:  # closing it releases the pages
            return np.asarray(file.get_tensor(name))

    with reading(path), safe_open(path, "numpy") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {
            name: Tensor(tuple(part.get_shape()), part.get_dtype().lower(), functools.partial(read, name))
            for name, part in parts.items()
        }


def load_pickle(path: Path) -> Settings:
    try:
        import torch
    except ImportError:
        raise Refusal(f"{path} is a pickle, which needs PyTorch: uv run --with torch export.py ...") from None
    with reading(path):
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def pickled_tensors(path: Path) -> dict[str, Tensor]:
    @functools.lru_cache(maxsize=1)
    def state(_generation: int) -> Settings:
        content = load_pickle(path)
        return dict(content["model"]) if "model_args" in content else content

    largest, done = max(tensor.numel() for tensor in state(0).values()), 0

    def read(name: str) -> Array:
        nonlocal done  # mapping the file afresh now and then releases the pages that were read
        tensor = state(2 * done // largest if zipfile.is_zipfile(path) else 0)[name]
        done += tensor.numel()
        return np.asarray(tensor.detach().float().numpy())

    types = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}
    return {
        name: Tensor(tuple(t.shape), types.get(str(t.dtype), str(t.dtype)), functools.partial(read, name))
        for name, t in state(0).items()
    }


def open_folder(folder: Path) -> Model:
    config = read_json(folder / "config.json")
    require(config, f"{folder / 'config.json'} is missing")
    for name, reader in ("model.safetensors", safetensors_in), ("pytorch_model.bin", pickled_tensors):
        shards = read_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        files = [name] if (folder / name).exists() else sorted(set(shards))
        require(all(Path(file).name == file for file in files), f"{name}.index.json names a file outside {folder}")
        if files:
            return Model(
                config, {name: tensor for file in files for name, tensor in reader(folder / file).items()}, folder
            )
    raise Refusal(f"{folder} has no model.safetensors or pytorch_model.bin")


def open_training_checkpoint(path: Path) -> Model:
    sizes = load_pickle(path).get("model_args", {})
    require(sizes, f"{path} has no model_args, so it is no llama2.c checkpoint; name the model's folder")
    renames = {
        r"^_orig_mod\.": "",
        r"^tok_embeddings": "model.embed_tokens",
        r"^output": "lm_head",
        r"^(norm|layers)": r"model.\1",
        r"attention\.w(.)": r"self_attn.\1_proj",
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w2": "mlp.down_proj",
        "feed_forward.w3": "mlp.up_proj",
    }
    tensors = {
        functools.reduce(lambda text, rule: re.sub(rule[0], rule[1], text), renames.items(), name): t
        for name, t in pickled_tensors(path).items()
    }
    config = {
        "model_type": "llama",
        "hidden_size": sizes["dim"],
        "num_hidden_layers": sizes["n_layers"],
        "num_attention_heads": sizes["n_heads"],
        "num_key_value_heads": sizes.get("n_kv_heads"),
        "max_position_embeddings": sizes["max_seq_len"],
        "vocab_size": tensors[EMBEDDING].shape[0],
        "intermediate_size": tensors["model.layers.0.mlp.up_proj.weight"].shape[0],
        "rms_norm_eps": sizes.get("norm_eps", 1e-5),
        "tie_word_embeddings": True,
        "eos_token_id": [2, 1],  # llama2.c's stories end where the next one starts
    }
    return Model(config, tensors, path.parent, adjacent=True)


def open_source(source: str) -> Model:
    path = Path(source)
    if path.is_file() and path.suffix != ".safetensors" and not path.name.startswith("pytorch_model"):
        return open_training_checkpoint(path)
    if path.exists():
        return open_folder(path if path.is_dir() else path.parent)
    require(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.exists(),
        f"{source}: no such file, folder or hub name",
    )
    from huggingface_hub import snapshot_download

    with reading(source):
        wanted = ["*.json", "*.jinja", "tokenizer.model", "model*.safetensors"]
        folder = Path(snapshot_download(source, allow_patterns=wanted, ignore_patterns="*/*"))
        if not any(folder.glob("model*.safetensors")):
            snapshot_download(source, allow_patterns="pytorch_model*.bin")
    return open_folder(folder)


# ---- The config, with what transformers assumes where it is silent

FAMILIES: dict[str, Settings] = {
    "llama": {"arch": "llama", "max_position_embeddings": 2048},
    "mistral": {"arch": "llama", "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"arch": "qwen2", "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"arch": "qwen3", "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "smollm3": {"arch": "smollm3", "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    "phi3": {
        "arch": "phi3",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096,
    },
    "gemma3_text": {
        "arch": "gemma3",
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "head_dim": 256,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
}


def sliding_layers(c: Settings) -> list[bool]:
    family, layers = c["model_type"], range(c["num_hidden_layers"])
    if (
        family == "llama"
        or not c.get("sliding_window")
        or (family.startswith("qwen") and not c.get("use_sliding_window"))
    ):
        return [False for _ in layers]
    if c.get("layer_types") and family != "phi3":
        return [kind == "sliding_attention" for kind in c["layer_types"]]
    if family == "gemma3_text":
        return [(i + 1) % c.get("sliding_window_pattern", 6) != 0 for i in layers]
    if family == "smollm3":
        return [bool(c.get("use_sliding_window")) and not c["no_rope_layers"][i] for i in layers]
    return [not family.startswith("qwen") or i >= c.get("max_window_layers", 28) for i in layers]


def rope_settings(c: Settings, inner: Settings | None, theta: float) -> Settings:
    rope = {"rope_theta": theta, "partial_rotary_factor": c.get("partial_rotary_factor") or 1} | {
        k: v for k, v in (inner or {}).items() if v is not None
    }
    rope["type"] = rope.get("rope_type") or rope.get("type", "default")
    if c["model_type"] == "phi3" and rope["type"] in ("su", "yarn"):
        rope["type"] = "longrope"
    key = "original_max_position_embeddings"
    rope["original"] = c.get(key) or rope.get(key) or c["max_position_embeddings"]
    require(
        rope["partial_rotary_factor"] == 1 or c["model_type"] == "phi3",
        "partial_rotary_factor is supported for phi3 only",
    )
    return rope


def complete_config(given: Settings) -> Settings:
    family = given.get("model_type", "")
    require(family in FAMILIES, f"model_type {family!r} is not supported; {', '.join(FAMILIES)} are")
    c: Settings = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4} | FAMILIES[family] | given
    for key in "quantization_config", "use_bidirectional_attention", "rope_interleaved", "per_layer_config":
        require(not c.get(key), f"{key} is not supported")
    require(c.get("is_causal") is not False, "is_causal must be true")
    key, activation = ("hidden_activation", "gelu_pytorch_tanh") if family == "gemma3_text" else ("hidden_act", "silu")
    require(c.get(key, activation) == activation, f"neither format can express {key} {c.get(key)!r} for {family}")

    layers = range(c["num_hidden_layers"])
    c["num_key_value_heads"] = c.get("num_key_value_heads") or c["num_attention_heads"]
    c["head_dim"] = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    c["no_rope_layers"] = c.get("no_rope_layers") or [(i + 1) % c.get("no_rope_layer_interval", 4) != 0 for i in layers]
    c["slides"] = sliding_layers(c)
    nested = c.get("rope_parameters") or {}
    c["rope"] = rope_settings(c, c.get("rope_scaling") or nested.get("full_attention", nested), c["rope_theta"])
    c["sliding_rope"] = rope_settings(c, nested.get("sliding_attention"), c.get("rope_local_base_freq", 1e4))
    return c


def expected_shapes(c: Settings) -> dict[str, tuple[int, ...]]:
    family, dim, hidden, head = c["model_type"], c["hidden_size"], c["intermediate_size"], c["head_dim"]
    q, kv = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    attention = {"qkv": q + 2 * kv} if family == "phi3" else {"q": q, "k": kv, "v": kv}
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{name}_proj": (rows, dim) for name, rows in attention.items()}
    layer |= (
        {"mlp.gate_up_proj": (2 * hidden, dim)}
        if family == "phi3"
        else {"mlp.gate_proj": (hidden, dim), "mlp.up_proj": (hidden, dim)}
    )
    layer |= {
        "self_attn.o_proj": (dim, q),
        "mlp.down_proj": (dim, hidden),
        "input_layernorm": (dim,),
        "post_attention_layernorm": (dim,),
    }
    if family in ("qwen3", "gemma3_text"):
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    if family == "gemma3_text":
        layer |= {"pre_feedforward_layernorm": (dim,), "post_feedforward_layernorm": (dim,)}

    shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (c["vocab_size"], dim),
        "model.norm.weight": (dim,),
        CLASSIFIER: (c["vocab_size"], dim),
    }
    for i in range(c["num_hidden_layers"]):
        for name, shape in layer.items():
            shapes[f"model.layers.{i}.{name}.weight"] = shape
            attention_bias = "o_proj" not in name if family == "qwen2" else c.get("attention_bias")
            if name.endswith("_proj") and (c.get("mlp_bias") if name.startswith("mlp") else attention_bias):
                shapes[f"model.layers.{i}.{name}.bias"] = shape[:1]
    return shapes


def check_tensors(model: Model) -> None:
    """Leaves exactly the tensors that the config implies, in the order of the forward pass."""
    tensors, shapes = model.tensors, expected_shapes(model.config)
    for name, tensor in tensors.items():
        if not name.endswith("rotary_emb.inv_freq"):
            require(name in shapes, f"tensor {name!r} has no use in the model that the config describes")
            require(
                tensor.shape == shapes[name], f"tensor {name} is {tensor.shape}, but the config implies {shapes[name]}"
            )
            require(
                tensor.type in ("f32", "f16", "bf16"), f"tensor {name} has type {tensor.type}, which is not supported"
            )
    may_tie = model.config.get("tie_word_embeddings") and EMBEDDING in tensors
    if may_tie and (CLASSIFIER not in tensors or np.array_equal(tensors[CLASSIFIER].read(), tensors[EMBEDDING].read())):
        del shapes[CLASSIFIER]
    for name in shapes:
        require(name in tensors, f"tensor {name} is missing")
    model.tensors = {name: tensors[name] for name in shapes}


def read_rows(model: Model, name: str, adjacent: bool) -> Iterator[Array]:
    """A tensor as float32, a few rows at a time, with q and k in the order that the pairing needs."""
    data, head = model.tensors[name].read(), model.config["head_dim"]
    if adjacent != model.adjacent and re.search(r"\.[qk]_proj\.", name):
        data = data.reshape(-1, 2, head // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    step = len(data) if data.ndim == 1 else max(1, 2**16 // data.shape[1])
    for start in range(0, len(data), step):
        yield data[start : start + step].astype(np.float32)


# ---- Tokenizers


@dataclass
class Vocabulary:
    tokens: list[str] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)  # only where the BPE is byte-level
    pre: str = "default"
    nfc: bool = False
    adds_space: bool = False
    adds_bos: bool = False
    bos: int = -1
    ends: list[int] = field(default_factory=list)
    template: str | None = None

    def pad(self, size: int) -> None:
        for i in range(len(self.tokens), size):
            self.tokens.append(f"[PAD{i}]")
            self.kinds.append(Kind.UNUSED)
            self.scores.append(-1e9)

    def put(self, index: int, text: str, kind: int) -> None:
        require(0 <= index < 2**22, f"token id {index} is out of range")
        self.pad(index + 1)
        self.tokens[index], self.kinds[index] = text, kind


def read_sentencepiece(path: Path) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    with reading(path):
        sp = SentencePieceProcessor(str(path))
    adds_space = sp.normalize("a") != "a"
    require(
        sp.normalize("\uff21  \u00a0").lstrip("▁") == "\uff21▁▁\u00a0",
        f"{path}: only the identity normalization, with spaces kept, is supported",
    )
    tests = {Kind.UNKNOWN: sp.is_unknown, Kind.CONTROL: sp.is_control, Kind.BYTE: sp.is_byte, Kind.UNUSED: sp.is_unused}
    ids = range(sp.vocab_size())
    kinds = [int(next((kind for kind, test in tests.items() if test(i)), Kind.NORMAL)) for i in ids]
    tokens, scores = [sp.id_to_piece(i) for i in ids], [sp.get_score(i) for i in ids]
    require(
        all(score == round(score) for score in scores),
        f"{path}: only SentencePiece's BPE is supported, not its unigram model",
    )
    for i in ids:  # a user-defined symbol scores 0, like the first merge, but is not made of two tokens
        if kinds[i] == Kind.NORMAL and scores[i] == 0 and len(tokens[i]) > 2:
            kinds[i] = Kind.USER_DEFINED
    return Vocabulary(
        tokens, kinds, scores, adds_space=adds_space, adds_bos=sp.bos_id() >= 0, bos=sp.bos_id(), ends=[sp.eos_id()]
    )


def stages(stage: Settings | None) -> list[Settings]:
    if not stage or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [leaf for inner in stage.values() if isinstance(inner, list) for part in inner for leaf in stages(part)]


def name_split(pipeline: list[Settings], ignores_merges: bool) -> str:
    """GGUF does not describe a pre-tokenizer; it names one."""
    llama3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    llama3 += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    *first, last = pipeline
    before = [stage.get("individual_digits") or stage.get("pattern", {}).get("Regex") for stage in first]
    known = {
        "gpt-2": ([], True, False),
        "smollm": ([True], True, False),
        "llama-bpe": ([llama3], False, True),
        "qwen2": ([llama3.replace("{1,3}", "")], False, False),
    }
    for name, signs in known.items():
        if signs == (before, last.get("use_regex", True), ignores_merges) and not last.get("add_prefix_space"):
            return name
    raise Refusal(f"GGUF has no name for the pre_tokenizer {pipeline} with ignore_merges={ignores_merges}")


def read_tokenizer_json(path: Path) -> Vocabulary:
    file, v = read_json(path), Vocabulary()
    model, pipeline = file["model"], stages(file.get("pre_tokenizer"))
    require(model.get("type", "BPE") == "BPE", f"{path}: the tokenizer model {model.get('type')} is not supported")
    byte_level = bool(pipeline) and pipeline[-1]["type"] == "ByteLevel"
    for text, index in model["vocab"].items():
        is_byte = not byte_level and re.fullmatch("<0x[0-9A-F]{2}>", text)
        v.put(index, text, Kind.BYTE if is_byte else Kind.NORMAL)
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if byte_level:
        v.pre, v.merges = name_split(pipeline, bool(model.get("ignore_merges"))), [" ".join(pair) for pair in pairs]
    for rank, pair in reversed(list(enumerate(pairs))):  # a token scores as its earliest merge
        v.scores[model["vocab"]["".join(pair)]] = -rank

    for stage in stages(file.get("normalizer")) + ([] if byte_level else pipeline):
        on_spaces = stage.get("pattern") == {"String": " "}
        is_known = not byte_level and (
            stage["type"] == "Prepend" or on_spaces or (stage["type"] == "Metaspace" and stage.get("split") is not True)
        )
        require(is_known or stage["type"] == "NFC", f"{path}: the stage {stage} is not supported")
        v.nfc |= stage["type"] == "NFC"
        v.adds_space |= stage["type"] == "Prepend" or (
            stage["type"] == "Metaspace" and stage.get("prepend_scheme") != "never"
        )
    for token in file.get("added_tokens", []):
        v.put(token["id"], token["content"], Kind.CONTROL if token.get("special") else Kind.USER_DEFINED)
    if not byte_level and model.get("unk_token") in model["vocab"]:
        v.kinds[model["vocab"][model["unk_token"]]] = Kind.UNKNOWN
    for stage in stages(file.get("post_processor")):
        single = stage.get("single", [{"Sequence": {}}])
        require("Sequence" in single[-1] and len(single) <= 2, f"{path}: the post_processor {single} is not supported")
        if len(single) == 2:
            v.adds_bos, v.bos = True, v.tokens.index(single[0]["SpecialToken"]["id"])
    return v


def read_vocabulary(model: Model, given: Path | None) -> Vocabulary | None:
    path = given or next(
        (p for name in ("tokenizer.json", "tokenizer.model") if (p := model.folder / name).exists()), None
    )
    if not path:
        print(f"note: {model.folder} has no tokenizer.json or tokenizer.model; --tokenizer names one", file=sys.stderr)
        return None
    config = read_json(model.folder / "tokenizer_config.json")
    with reading(path):
        v = read_tokenizer_json(path) if path.suffix == ".json" else read_sentencepiece(path)
    v.adds_bos &= path.suffix == ".json" or config.get("add_bos_token") is not False
    for index, token in config.get("added_tokens_decoder", {}).items():
        if v.kinds[int(index) : int(index) + 1] != [Kind.UNKNOWN]:
            v.put(int(index), token["content"], Kind.CONTROL if token.get("special") else Kind.USER_DEFINED)

    def named(key: str) -> list[int]:
        text = config[key]["content"] if isinstance(config.get(key), dict) else config.get(key)
        return [v.tokens.index(text)] if text in v.tokens else []

    v.bos = v.bos if v.adds_bos else [*named("bos_token"), v.bos][0]
    listed = [
        np.ravel(c.get("eos_token_id", [])).tolist()
        for c in (read_json(model.folder / "generation_config.json"), model.config)
    ]
    v.ends = [
        i
        for i in dict.fromkeys(named("eos_token") + v.ends + listed[0] + listed[1])
        if i is not None and 0 <= i < len(v.tokens)
    ]
    jinja, template = model.folder / "chat_template.jinja", config.get("chat_template")
    template = (
        {entry["name"]: entry["template"] for entry in template}.get("default")
        if isinstance(template, list)
        else template
    )
    v.template = jinja.read_text("utf-8-sig") if jinja.exists() else template

    rows = model.config["vocab_size"]  # other readers want exactly one token for each row
    require(
        abs(len(v.tokens) - rows) <= max(64, rows // 16), f"{path} has {len(v.tokens)} tokens, but the model has {rows}"
    )
    v.pad(rows)
    del v.tokens[rows:], v.kinds[rows:], v.scores[rows:]
    return v


# ---- GGUF


def add_rope(writer: gguf.GGUFWriter, c: Settings) -> dict[str, Array]:
    """Adds the RoPE keys, and returns the settings that travel as tensors."""
    rope, dims = c["rope"], int(c["head_dim"] * c["rope"]["partial_rotary_factor"])
    kind, original = rope["type"], rope["original"]
    factor = rope.get("factor", c["max_position_embeddings"] / original)
    require(
        kind in ("default", "linear", "yarn", "llama3", "longrope"),
        f"GGUF cannot express rope_type {kind!r}; Phasor can run the folder itself",
    )
    writer.add_rope_dimension_count(dims)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(factor)
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "yarn":
        require(rope.get("truncate", True), "GGUF cannot express YaRN with truncate=false")
        growth, top, bottom = 0.1 * math.log(max(factor, 1)), rope.get("mscale"), rope.get("mscale_all_dim")
        amplitude = rope.get(
            "attention_factor", (1 + top * growth) / (1 + bottom * growth) if top and bottom else 1 + growth
        )
        writer.add_rope_scaling_attn_factors(amplitude / (1 + growth))
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast", 32))
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow", 1))
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(
            rope.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
        )
        return {f"rope_factors_{key}.weight": np.array(rope[f"{key}_factor"]) for key in ("long", "short")}
    if kind == "llama3":
        turns = original * rope["rope_theta"] ** (-np.arange(0, dims, 2) / dims) / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return {"rope_freqs.weight": 1 / (kept + (1 - kept) / factor)}
    return {}


def add_architecture(writer: gguf.GGUFWriter, c: Settings) -> None:
    layers, slides = c["num_hidden_layers"], c["slides"]
    writer.add_block_count(layers)
    writer.add_context_length(c["max_position_embeddings"])
    writer.add_embedding_length(c["hidden_size"])
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_key_length(c["head_dim"])
    writer.add_value_length(c["head_dim"])
    writer.add_vocab_size(c["vocab_size"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    if any(slides) or c["arch"] == "phi3":
        writer.add_sliding_window(c.get("sliding_window") or 0)
    if c.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(c["final_logit_softcapping"])
    if c["arch"] == "gemma3":
        require(c["sliding_rope"]["type"] == "default", "GGUF cannot express RoPE scaling for sliding_attention layers")
        period = [*slides, False].index(False) + 1
        writer.add_sliding_window_pattern(
            period if slides == [(i + 1) % period != 0 for i in range(layers)] else slides
        )
        writer.add_rope_freq_base_swa(c["sliding_rope"]["rope_theta"])
    else:
        require(
            all(slides) or not any(slides),
            f"GGUF cannot express a sliding_window on only some layers of {c['model_type']}",
        )
    is_usual = all(bool(c["no_rope_layers"][i]) == ((i + 1) % 4 != 0) for i in range(layers))
    require(is_usual or c["arch"] != "smollm3", "GGUF cannot express no_rope_layers other than every fourth")


def add_vocabulary(writer: gguf.GGUFWriter, v: Vocabulary) -> None:
    writer.add_tokenizer_model("gpt2" if v.merges else "llama")
    writer.add_tokenizer_pre(v.pre)
    writer.add_token_list(v.tokens)
    writer.add_token_types([int(kind) for kind in v.kinds])
    if v.merges:
        writer.add_token_merges(v.merges)
    else:
        writer.add_token_scores([float(score) for score in v.scores])
    writer.add_add_space_prefix(v.adds_space)
    writer.add_add_bos_token(v.adds_bos)
    if v.bos >= 0:
        writer.add_bos_token_id(v.bos)
    if v.ends:
        writer.add_eos_token_id(v.ends[0])
    if v.template:
        writer.add_chat_template(v.template)
    # GGUF has no agreed key for these two. Other readers skip them.
    writer.add_array("tokenizer.ggml.eos_token_ids", v.ends)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", v.nfc)


def write_gguf(path: Path, model: Model, vocabulary: Vocabulary | None, wanted: str | None) -> None:
    c, types = model.config, gguf.GGMLQuantizationType
    wanted = (wanted or model.tensors[EMBEDDING].type).upper()

    def type_of(name: str, shape: tuple[int, ...]) -> gguf.GGMLQuantizationType:
        if len(shape) == 1:
            return types.F32
        if wanted.startswith("Q") and shape[1] % 32:
            return types.F16
        return (
            types.Q8_0 if wanted == "Q4_0" and name in (EMBEDDING, CLASSIFIER) else types[wanted]
        )  # four bits cost the most there

    def converted(name: str, kind: gguf.GGMLQuantizationType) -> Iterator[Array]:
        for rows in read_rows(model, name, adjacent=c["arch"] in ("llama", "smollm3")):
            if c["arch"] == "gemma3" and "norm" in name:
                assumed = c["hidden_size"] / c["num_attention_heads"] if c["num_hidden_layers"] == 62 else c["head_dim"]
                # GGUF stores 1 + w, and has no attention scale: q's norm can carry the difference.
                rows = (rows + 1) * np.float32(
                    math.sqrt(assumed / c.get("query_pre_attn_scalar", 256)) if "q_norm" in name else 1
                )
            require(
                np.abs(rows).max() < (65520 if kind == types.F16 else np.inf),
                f"tensor {name} has values that {kind.name} cannot hold",
            )
            yield gguf.quantize(rows, kind)

    with contextlib.closing(gguf.GGUFWriter(path, c["arch"])) as writer:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if wanted == "F32" else f"MOSTLY_{wanted}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_architecture(writer, c)
        extras = {name: values.astype(np.float32) for name, values in add_rope(writer, c).items()}
        add_vocabulary(writer, vocabulary) if vocabulary else writer.add_tokenizer_model("no_vocab")

        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[c["arch"].upper()], c["num_hidden_layers"])
        for name, values in extras.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for name, tensor in model.tensors.items():
            kind = type_of(name, tensor.shape)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(
                str(names.get_name(name, (".weight", ".bias"))), shape, np.dtype(np.uint8), math.prod(shape), kind
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in extras.values():
            writer.write_tensor_data(values)
        for name, tensor in progress(list(model.tensors), model):
            writer.write_tensor_data(np.concatenate(list(converted(name, type_of(name, tensor.shape)))))


def progress(names: list[str], model: Model) -> Iterator[tuple[str, Tensor]]:
    total = sum(math.prod(model.tensors[name].shape) for name in names)
    with tqdm(total=total, unit=" weights", unit_scale=True, disable=None) as bar:
        for name in names:
            yield name, model.tensors[name]
            bar.update(math.prod(model.tensors[name].shape))


# ---- llama2.c's .bin


def check_expressible(model: Model) -> None:
    c = model.config
    fixed = {
        "model_type": ("llama" if c["arch"] == "llama" else c["model_type"], "llama"),
        "rope_theta": (c["rope"]["rope_theta"], 10000),
        "rope_type": (c["rope"]["type"], "default"),
        "rms_norm_eps": (float(f"{c['rms_norm_eps']:.6g}"), 1e-5),
        "head_dim": (c["head_dim"], c["hidden_size"] / c["num_attention_heads"]),
        "sliding_window": (
            c["sliding_window"] if any(c["slides"]) and c["sliding_window"] < c["max_position_embeddings"] else None,
            None,
        ),
        "attention_bias": (bool(c.get("attention_bias")), False),
        "mlp_bias": (bool(c.get("mlp_bias")), False),
    }
    for key, (found, assumed) in fixed.items():
        require(found == assumed, f"a .bin cannot express {key} {found}: its readers assume {assumed}; export to .gguf")


def tokenizer_bin(v: Vocabulary) -> bytes:
    is_usual = (
        v.tokens[3:259] == [f"<0x{byte:02X}>" for byte in range(256)]
        and v.adds_space
        and v.adds_bos
        and v.bos == 1
        and not v.nfc
    )
    require(
        is_usual,
        "a tokenizer.bin needs a SentencePiece vocabulary with BOS at 1 and bytes at 3 to 258; export to .gguf",
    )
    pieces = [(f"\n{text}\n" if i in (1, 2) else text.replace("▁", " ")).encode() for i, text in enumerate(v.tokens)]
    entries = [struct.pack("<fI", score, len(piece)) + piece for score, piece in zip(v.scores, pieces, strict=True)]
    return struct.pack("<I", max(map(len, pieces))) + b"".join(entries)


def write_bin(path: Path, model: Model, version: int) -> None:
    c, tied = model.config, CLASSIFIER not in model.tensors
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    sizes = struct.pack(
        "<7i", *(c[key] for key in keys), c["vocab_size"] * (1 if tied or version else -1), c["max_position_embeddings"]
    )
    group = math.gcd(64, c["hidden_size"], c["intermediate_size"])  # llama2.c is wrong where a group straddles rows
    header = b"24ka" + struct.pack("<i", version) + sizes + struct.pack("<Bi", tied, group if version == 2 else 0)

    def each(*parts: str) -> list[str]:
        return [f"model.layers.{i}.{part}.weight" for part in parts for i in range(c["num_hidden_layers"])]

    attention, ffn = (
        each(*(f"self_attn.{x}_proj" for x in "qkvo")),
        each("mlp.gate_proj", "mlp.down_proj", "mlp.up_proj"),
    )
    first_norms, second_norms, final = each("input_layernorm"), each("post_attention_layernorm"), "model.norm.weight"
    order = (
        [*first_norms, *second_norms, final, EMBEDDING, *attention, *ffn]
        if version
        else [EMBEDDING, *first_norms, *attention, *second_norms, *ffn, final]
    )
    with open(path, "wb") as file:
        file.write(header.ljust(256, b"\0") if version else sizes)
        for name, tensor in progress(order + ([] if tied else [CLASSIFIER]), model):
            scales = []
            for rows in read_rows(model, name, adjacent=True):
                if version == 2 and len(tensor.shape) == 2:
                    groups = rows.reshape(-1, group)
                    scales.append(np.abs(groups).max(axis=1, keepdims=True) / 127)
                    rows = np.rint(groups / np.maximum(scales[-1], np.float32(1e-37))).astype(np.int8)
                file.write(rows.tobytes())
            file.writelines(scale.tobytes() for scale in scales)
            if version == 0 and name == final:
                angles = np.outer(
                    np.arange(c["max_position_embeddings"]), 1e4 ** (-np.arange(0, c["head_dim"], 2) / c["head_dim"])
                )
                file.write(np.array([np.cos(angles), np.sin(angles)], np.float32).tobytes())


# ---- The command


@contextlib.contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    path = path.resolve()
    require(path.is_file() or not path.exists(), f"{path} is not a regular file")
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def export(args: argparse.Namespace) -> None:
    model = open_source(args.source)
    inputs = [Path(args.source), *model.folder.glob("pytorch_model*.bin")]
    require(not any(args.out.resolve() == path.resolve() for path in inputs), f"{args.out} is the source itself")
    with reading("the config"):
        model.config = complete_config(model.config)
        check_tensors(model)
    vocabulary = read_vocabulary(model, args.tokenizer)
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(whole_or_nothing(args.out))
        if args.out.suffix == ".gguf":
            with reading(args.out):
                return write_gguf(out, model, vocabulary, args.type)
        check_expressible(model)
        if vocabulary:
            path, content = args.out.with_name("tokenizer.bin"), tokenizer_bin(vocabulary)
            require(
                path != args.out and (not path.exists() or path.read_bytes() == content),
                f"{path} is another model's; remove it, or use another folder",
            )
            stack.enter_context(whole_or_nothing(path)).write_bytes(content)
        write_bin(out, model, 2 if args.type == "q8_0" else args.version or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("out", metavar="OUT", type=Path, help="NAME.gguf, or NAME.bin (with tokenizer.bin beside it)")
    parser.add_argument(
        "--type",
        choices=["f32", "f16", "bf16", "q8_0", "q4_0"],
        help="default: the source's own for GGUF, f32 for a .bin",
    )
    parser.add_argument(
        "--version", type=int, choices=[0, 1, 2], help="of a .bin: 0 (default) and 1 hold f32, 2 holds int8"
    )
    parser.add_argument(
        "--tokenizer", "-z", type=Path, help="a tokenizer.model or tokenizer.json (default: the one beside the source)"
    )
    args = parser.parse_args()
    if args.out.suffix not in (".gguf", ".bin"):
        parser.error("OUT must end in .gguf or .bin")
    if args.out.suffix == ".gguf" and args.version is not None:
        parser.error("--version is for a .bin")
    if (
        args.out.suffix == ".bin"
        and args.type
        and args.version not in {"f32": (None, 0, 1), "q8_0": (None, 2)}.get(args.type, ())
    ):
        parser.error(f"--type {args.type} does not fit: a .bin holds f32 (versions 0 and 1) or q8_0 (version 2)")
    try:
        export(args)
    except (Refusal, OSError) as error:
        sys.exit(f"export.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
