"""Every family and RoPE variant as a config.json, and where GGUF can say the same, as its keys and tensors."""

import math

from tests.models import Model, some_ids

AWKWARD = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "head_dim": 20,
    "vocab_size": 331,
    "pad_token_id": 0,
}
ORIGINAL = "original_max_position_embeddings"
SHORT, LONG = [1 + i / 8 for i in range(5)], [1.0 + i * i for i in range(5)]
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
GGUF_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32}
PHI3 = {"model_type": "phi3", "hidden_size": 120, "partial_rotary_factor": 0.5}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 9, "query_pre_attn_scalar": 20}
IDS = some_ids(48, 331)


def llama3_divisor(pair):
    turns = 32 * 500 ** (-pair / 10) / math.tau
    kept = min(1, max(0, (turns - 1) / 3))
    return 1 / (kept + (1 - kept) / 8)


# name: (config, GGUF keys or None, GGUF tensors)
CASES = {
    "llama": ({"rope_theta": 500}, {"rope.freq_base": 500.0}, {}),
    "llama-biases-tied": ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}, {}),
    "llama-gelu": ({"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 1, "head_dim": 4}, None, {}),
    "mistral": ({"model_type": "mistral", "sliding_window": 11}, {"attention.sliding_window": 11}, {}),
    "mistral-full": ({"model_type": "mistral", "sliding_window": None, "num_key_value_heads": 6}, {}, {}),
    "qwen2": ({"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0}, {}, {}),
    "qwen2-sliding": (
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
        None,
        {},
    ),
    "qwen3": (
        {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope.freq_base": 1e6},
        {},
    ),
    "smollm3": ({"model_type": "smollm3", "num_hidden_layers": 5}, {"rope.freq_base": 2e6}, {}),
    "smollm3-sliding": (
        {"model_type": "smollm3", "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 6},
        None,
        {},
    ),
    "phi3": ({"model_type": "phi3", "sliding_window": 13}, {"attention.sliding_window": 13}, {}),
    "phi3-partial": (PHI3, {"rope.dimension_count": 10}, {}),
    "phi3-longrope": (
        PHI3 | {ORIGINAL: 32, "rope_scaling": {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}},
        {
            "rope.dimension_count": 10,
            "rope.scaling.original_context_length": 32,
            "rope.scaling.attn_factor": math.sqrt(1.2),
        },
        {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG},
    ),
    "gemma3": (
        GEMMA
        | {
            "num_hidden_layers": 7,
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {
            "attention.sliding_window": 9,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 300.0,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
        {},
    ),
    "gemma3-nested": (
        GEMMA
        | {
            "query_pre_attn_scalar": 33,
            "final_logit_softcapping": 3.0,
            "layer_types": ["full_attention", "sliding_attention"],
        }
        | {
            "rope_parameters": {
                "full_attention": YARN | {"rope_theta": 2e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
            }
        },
        None,
        {},
    ),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 2.5}}, {"rope.scale_linear": 2.5}, {}),
    "dynamic": ({"max_position_embeddings": 32, "rope_scaling": {"rope_type": "dynamic", "factor": 3.0}}, None, {}),
    "yarn": ({"rope_scaling": YARN}, GGUF_YARN, {}),
    "yarn-betas": (
        {"rope_parameters": YARN | {"rope_theta": 100.0, "beta_fast": 3.0, "beta_slow": 0.25, "attention_factor": 1.5}},
        GGUF_YARN
        | {
            "rope.freq_base": 100.0,
            "rope.scaling.yarn_beta_fast": 3.0,
            "rope.scaling.yarn_beta_slow": 0.25,
            "rope.scaling.attn_factor": 1.5 / (1 + 0.1 * math.log(4)),
        },
        {},
    ),
    "yarn-untruncated": ({"rope_scaling": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}}, None, {}),
    "yarn-implied-factor": ({"rope_scaling": YARN | {"factor": None}}, GGUF_YARN | {"rope.scaling.factor": 2.0}, {}),
    "llama3": (
        {
            "rope_theta": 500.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                ORIGINAL: 32,
            },
        },
        {"rope.freq_base": 500.0},
        {"rope_freqs.weight": [llama3_divisor(i) for i in range(10)]},
    ),
    "longrope": (
        {
            "rope_scaling": {
                "rope_type": "longrope",
                "factor": 4.0,
                ORIGINAL: 32,
                "short_factor": SHORT * 2,
                "long_factor": LONG * 2,
            }
        },
        None,
        {},
    ),
    "proportional": (
        {
            "rope_parameters": {
                "rope_type": "proportional",
                "rope_theta": 1e3,
                "partial_rotary_factor": 0.3,
                "factor": 2.0,
            }
        },
        None,
        {},
    ),
}


def model_for(name):
    return Model(**AWKWARD | CASES[name][0])


def sampled(logits):
    """One logit from each position: all that the stored reference values keep."""
    return [logits[row * 331 + row * 37 % 331] for row in range(len(logits) // 331)]
