"""Small random models, written in every format by code that shares nothing with the engine or export.py."""

import json
import math
import random
import struct
from array import array

# No two sizes coincide, and attention is far from uniform, so that no mix-up can hide.
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}
EMBEDDING, CLASSIFIER = "model.embed_tokens.weight", "lm_head.weight"
WORDS = ["▁t", "he", "▁the", "▁a", "in", "on", "▁▁", "ab", "abab", "ce", "nce", "▁O", "▁Once"]
PIECES = [
    "<unk>",
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *WORDS,
    *"▁Oabcdefghijklmnopqrstuvwxyz.,",
]

# GGUF's id, and a block's columns, bytes, f16 scales' offsets and a scale that gives weights near 0.1.
BLOCKS = {
    "q8_0": (8, 32, 34, [0], 2**-10),
    "q4_0": (2, 32, 18, [0], 2**-6),
    "q4_1": (3, 32, 20, [0, 2], 2**-7),
    "q5_0": (6, 32, 22, [0], 2**-7),
    "q5_1": (7, 32, 24, [0, 2], 2**-8),
    "iq4_nl": (20, 32, 18, [0], 2**-10),
    "q4_k": (12, 256, 144, [0, 2], 2**-12),
    "q5_k": (13, 256, 176, [0, 2], 2**-13),
    "q6_k": (14, 256, 210, [208], 2**-14),
}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "gate_up_proj": "up",
    "_proj": "",
    "mlp.": "ffn_",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm": "ffn_norm",
}


def some_ids(count, vocab=320):
    return [(7 + 61 * i + 13 * i * i) % vocab for i in range(count)]


def encode(values, type):
    if type == "f16":
        return struct.pack(f"<{len(values)}e", *values)
    data = array("f", values).tobytes()
    return data if type == "f32" else array("H", data)[1::2].tobytes()


def random_blocks(type, count, seed):
    """Any bytes are a valid block, once its scales are sensible."""
    _, columns, size, offsets, scale = BLOCKS[type]
    rng = random.Random(seed)
    data = bytearray(rng.randbytes(count // columns * size))
    for start in range(0, len(data), size):
        for offset in offsets:
            struct.pack_into("<e", data, start + offset, scale * (rng.random() * 3 - 1.5))
    return bytes(data)


def gguf_value(value):
    """Returns its type and its bytes."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    type, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[value.__class__]
    return type, struct.pack("<" + code, value)


def write_gguf(path, keys, tensors):
    """Tensors are name: (shape, type id, bytes)."""
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), b""
    for key, value in keys.items():
        type, content = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", type) + content
    for name, (shape, type, content) in tensors.items():
        data += bytes(-len(data) % 32)
        header += gguf_value(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type, len(data))
        data += content
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def tokenizer_json(pieces=PIECES):
    ids = {piece: i for i, piece in enumerate(pieces)}
    return {
        "added_tokens": [
            {
                "id": i,
                "content": pieces[i],
                "special": True,
                "normalized": False,
                "lstrip": False,
                "rstrip": False,
                "single_word": False,
            }
            for i in range(3)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": "<unk>",
            "vocab": ids,
            "merges": [
                [word[:i], word[i:]] for word in WORDS for i in range(len(word)) if word[:i] in ids and word[i:] in ids
            ],
        },
    }


def tokenizer_bin(pieces=PIECES):
    texts = [(f"\n{piece}\n" if i in (1, 2) else piece.replace("▁", " ")).encode() for i, piece in enumerate(pieces)]
    return struct.pack("<I", 8) + b"".join(struct.pack("<fI", -i, len(text)) + text for i, text in enumerate(texts))


class Model:
    """Weights are whole numbers over a power of two, so f32, f16 and bf16 hold the same model."""

    def __init__(self, **changes):
        c = self.config = TINY | changes
        family, dim, hidden = c["model_type"], c["hidden_size"], c["intermediate_size"]
        self.head = c.get("head_dim", dim // c["num_attention_heads"])
        q, kv = c["num_attention_heads"] * self.head, c["num_key_value_heads"] * self.head
        layer = {
            "self_attn.o_proj": (dim, q),
            "mlp.down_proj": (dim, hidden),
            "input_layernorm": (dim,),
            "post_attention_layernorm": (dim,),
        }
        if family == "phi3":
            layer |= {"self_attn.qkv_proj": (q + 2 * kv, dim), "mlp.gate_up_proj": (2 * hidden, dim)}
        else:
            layer |= {f"self_attn.{x}_proj": (q if x == "q" else kv, dim) for x in "qkv"} | {
                f"mlp.{x}_proj": (hidden, dim) for x in ("gate", "up")
            }
        if family in ("qwen3", "gemma3_text"):
            layer |= {f"self_attn.{x}_norm": (self.head,) for x in "qk"}
        if family == "gemma3_text":
            layer |= {f"{x}_feedforward_layernorm": (dim,) for x in ("pre", "post")}

        self.shapes = {"model.norm.weight": (dim,), EMBEDDING: (c["vocab_size"], dim)}
        for i in range(c["num_hidden_layers"]):
            for name, shape in layer.items():
                self.shapes[f"model.layers.{i}.{name}.weight"] = shape
                has_bias = (
                    c.get("mlp_bias")
                    if "mlp" in name
                    else c.get("attention_bias") or (family == "qwen2" and "o_" not in name)
                )
                if has_bias and len(shape) == 2:
                    self.shapes[f"model.layers.{i}.{name}.bias"] = shape[:1]
        if not c.get("tie_word_embeddings", family in ("smollm3", "gemma3_text")):
            self.shapes[CLASSIFIER] = (c["vocab_size"], dim)
        self.weights = {name: self.draw(name, shape) for name, shape in self.shapes.items()}

    def draw(self, name, shape):
        numbers = array("b", random.Random(name).randbytes(math.prod(shape)))
        if "norm" in name:
            return [(self.config["model_type"] != "gemma3_text") + n // 4 / 128 for n in numbers]
        scale = 2 ** -round(math.log2(48 * math.sqrt(shape[-1])))
        return [n * scale for n in numbers]

    def always_picks(self, token):
        """Makes one dimension large in every embedding, and lets only this token's logit see it."""
        dim = self.config["hidden_size"]
        self.weights[EMBEDDING][::dim] = [64] * self.config["vocab_size"]
        self.weights[CLASSIFIER][token * dim] = 8
        return self

    def follows(self, successors):
        """Makes each token in `successors` be followed by its value, whatever came before."""
        dim = self.config["hidden_size"]
        for axis, (token, successor) in enumerate(successors.items()):
            self.weights[EMBEDDING][token * dim + axis] = 64
            self.weights[CLASSIFIER][successor * dim + axis] = 8
        return self

    def adjacent(self, name):
        values, half = self.weights[name], self.head // 2
        if ".q_proj" not in name and ".k_proj" not in name:
            return values
        rows = self.shapes[name][0]
        width = len(values) // rows
        order = [row - row % self.head + row % self.head // 2 + row % 2 * half for row in range(rows)]
        return [x for row in order for x in values[row * width : (row + 1) * width]]

    def folder(self, path, type="f32", shards=1, padding=0, pieces=PIECES):
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(self.config, indent=2))
        (path / "tokenizer.json").write_text(json.dumps(tokenizer_json(pieces), indent=1))
        files = (
            [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
            if shards > 1
            else ["model.safetensors"]
        )
        places = {name: files[i % shards] for i, name in enumerate(self.weights)}
        for file in files:
            header, data = {"__metadata__": {"format": "pt"}}, b""
            for name in (name for name in self.weights if places[name] == file):
                content = encode(self.weights[name], type)
                header[name] = {
                    "dtype": type.upper(),
                    "shape": self.shapes[name],
                    "data_offsets": [len(data), len(data) + len(content)],
                }
                data += content
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8 + padding)
            (path / file).write_bytes(struct.pack("<Q", len(text)) + text + data)
        if shards > 1:
            (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        return path

    def gguf(self, path, types=("f32",), keys=(), vectors=()):
        """Matrices take the types in turn; quantised ones are random blocks, and not these weights."""
        c = self.config
        arch = {"mistral": "llama", "gemma3_text": "gemma3"}.get(c["model_type"], c["model_type"])
        settings = {
            "embedding_length": c["hidden_size"],
            "feed_forward_length": c["intermediate_size"],
            "block_count": c["num_hidden_layers"],
            "context_length": c["max_position_embeddings"],
            "attention.head_count": c["num_attention_heads"],
            "attention.key_length": self.head,
            "attention.head_count_kv": c["num_key_value_heads"],
            "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        } | dict(keys)
        tensors = {name: ((len(values),), 0, encode(values, "f32")) for name, values in dict(vectors).items()}
        for i, (name, shape) in enumerate(self.shapes.items()):
            values = self.adjacent(name) if arch in ("llama", "smollm3") else self.weights[name]
            values = [1 + x for x in values] if arch == "gemma3" and "norm" in name else values
            type = types[i % len(types)] if len(shape) == 2 else "f32"
            content = random_blocks(type, len(values), name) if type in BLOCKS else encode(values, type)
            name = name.replace("post_attention_layernorm", "post_attention_norm" if arch == "gemma3" else "ffn_norm")
            for old, new in GGUF_NAMES.items():
                name = name.replace(old, new)
            tensors[name] = (
                shape,
                BLOCKS[type][0] if type in BLOCKS else {"f32": 0, "f16": 1, "bf16": 30}[type],
                content,
            )
        vocabulary = {
            "model": "llama",
            "tokens": PIECES,
            "scores": [float(-i) for i in range(len(PIECES))],
            "token_type": [2, 3, 3] + [6] * 256 + [1] * (len(PIECES) - 259),
        }
        everything = {f"{arch}.{key}": value for key, value in settings.items()} | {
            f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()
        }
        return write_gguf(path, {"general.architecture": arch} | everything, tensors)

    def bin(self, path, version=0, group=64):
        """In version 2 each group is stored exactly, under a scale that differs from its neighbours' where it can."""
        c, tied = self.config, CLASSIFIER not in self.weights
        keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
        keys += " vocab_size max_position_embeddings"
        sizes = [-c[key] if key == "vocab_size" and not (tied or version) else c[key] for key in keys.split()]
        data = (
            struct.pack("<4si7iBi", b"24ka", version, *sizes, tied, group).ljust(256, b"\0")
            if version
            else struct.pack("<7i", *sizes)
        )
        matrices = "q_proj k_proj v_proj o_proj {} gate_proj down_proj up_proj"
        order = (
            f"input_ post_ model.norm embed {matrices.format('')} lm_head"
            if version
            else f"embed input_ {matrices.format('post_')} model.norm table lm_head"
        )
        for part in order.split():
            data += bytes(4 * c["max_position_embeddings"] * self.head) if part == "table" else b""
            for name in (name for name in self.weights if part in name):
                values = self.adjacent(name)
                if version != 2 or "norm" in name:
                    data += encode(values, "f32")
                    continue
                scales = [
                    2
                    ** math.ceil(math.log2(max(1e-9, *(x / 127 if x > 0 else x / -128 for x in values[i : i + group]))))
                    for i in range(0, len(values), group)
                ]
                data += array("b", [round(x / scales[i // group]) for i, x in enumerate(values)]).tobytes() + encode(
                    scales, "f32"
                )
        path.write_bytes(data)
        path.with_name("tokenizer.bin").write_bytes(tokenizer_bin())
        return path
