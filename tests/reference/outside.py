"""What transformers and tokenizers say."""

import json

import sentencepiece
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support import ROOT
from tests.texts import hard_strings

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)

SMOLLM2 = ROOT / "downloads" / "SmolLM2-135M-Instruct"
TOKENIZERS = ["gpt2", "smollm", "llama3", "qwen", "prepend", "metaspace", "gemma"]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
LLAMA3 += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def transformers_logits(folder, ids):
    return load_model(folder)(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def train_sentencepiece(path, **options):
    """A tokenizer.model of Llama's kind."""
    with open(path, "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            model_writer=file,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **options,
        )


def train_tokenizer(name, size, specials=("<|im_start|>", "<|im_end|>")):
    """A vocabulary of our own, in one family's pipeline."""
    byte_level = name in TOKENIZERS[:4]
    tokenizer = Tokenizer(
        models.BPE(
            ignore_merges=name == "llama3",
            **({} if byte_level else {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}),
        )
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name in ("gpt2", "smollm"))
    spaces = normalizers.Replace(" ", "▁")
    tokenizer.normalizer = {
        "qwen": normalizers.NFC(),
        "prepend": normalizers.Sequence([normalizers.Prepend("▁"), spaces]),
        "gemma": spaces,
    }.get(name)
    tokenizer.pre_tokenizer = {
        "gpt2": to_bytes,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), to_bytes]),
        "llama3": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA3), "isolated"), to_bytes]),
        "qwen": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(LLAMA3.replace("{1,3}", "")), "isolated"), to_bytes]
        ),
        "metaspace": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "gemma": pre_tokenizers.Split(" ", "merged_with_previous"),
    }.get(name)
    tokenizer.decoder = (
        decoders.ByteLevel()
        if byte_level
        else decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    )

    first = ["<unk>", "<s>", "</s>"] + ([] if byte_level else [f"<0x{byte:02X}>" for byte in range(256)])
    alphabet = (
        {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        if byte_level
        else {"limit_alphabet": (size - 259) // 3}
    )
    texts = [text for text in hard_strings(3000, seed=1) if "<" not in text]
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, special_tokens=first, show_progress=False, **alphabet)
    )

    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = file["added_tokens"][:3]  # the bytes are ordinary tokens
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens([*specials, AddedToken("<|user|>", rstrip=True, lstrip=name == "gpt2")])
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("</think>", normalized=False),
            AddedToken("?!", normalized=True),
        ]
    )
    if name in ("llama3", "prepend", "metaspace", "gemma"):
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer
