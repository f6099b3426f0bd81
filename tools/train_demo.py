# /// script
# requires-python = ">=3.10"
# dependencies = ["torch", "transformers", "sentencepiece"]
# ///
"""Trains the bundled model on sample_corpus.py's stories, and saves a Hugging Face folder."""

import argparse
import json
import random
from pathlib import Path

import sentencepiece
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

VOCAB, CONTEXT, BATCH = 1024, 256, 16
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def tokenize(stories: list[str], folder: Path) -> list[list[int]]:
    with open(folder / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(stories[:10000]),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            split_digits=True,
            minloglevel=2,
        )
    tokenizer = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return list(tokenizer.encode(stories, add_bos=True, add_eos=True))


def rows_of(stories: list[list[int]]) -> torch.Tensor:
    """Each row starts with a story, as a prompt does, and is filled up with the next ones."""
    rows, row = [], []
    for story in stories:
        row += story
        if len(row) >= CONTEXT:
            rows.append(row[:CONTEXT])
            row = []
    return torch.tensor(rows)


def repeats() -> torch.Tensor:
    """A run of random words, over and over. Only an induction head can predict it."""
    run = torch.randint(259, VOCAB, (random.randint(6, 40),))
    return torch.cat([torch.tensor([1]), run.repeat(CONTEXT)])[:CONTEXT]


def miss_of_previous(model: LlamaForCausalLM, hidden: torch.Tensor) -> torch.Tensor:
    """How far head 1.1 is from attending to the previous token, as a loss. `hidden` is layer 1's input."""
    layer, length = model.model.layers[1], hidden.shape[1]
    x, size = layer.input_layernorm(hidden), layer.self_attn.head_dim
    q, k = layer.self_attn.q_proj(x)[:, None, :, size : 2 * size], layer.self_attn.k_proj(x)[:, None, :, :size]
    q, k = apply_rotary_pos_emb(q, k, *model.model.rotary_emb(x, torch.arange(length)[None]))
    scores = (q @ k.mT / size**0.5).masked_fill(torch.ones(length, length).triu(1) > 0, -torch.inf)
    return -scores.log_softmax(-1).diagonal(-1, -2, -1).mean()


def train(
    model: LlamaForCausalLM, rows: torch.Tensor, steps: int, rate: float, n_repeats: int, guidance: float
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 100, 1, 2 * (1 - i / steps)))
    for step in range(steps):
        chosen = torch.arange(step * (BATCH - n_repeats), (step + 1) * (BATCH - n_repeats)) % len(rows)
        batch = torch.cat([rows[chosen], torch.stack([repeats() for _ in range(n_repeats)])])
        output = model(batch, labels=batch, use_cache=False, output_hidden_states=True)
        miss = miss_of_previous(model, output.hidden_states[1]) if guidance else 0
        (output.loss + guidance * miss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {output.loss:.3f}, guide {miss:.3f}", flush=True)


def seed(number: int) -> None:
    random.seed(number)
    torch.manual_seed(number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    seed(0)
    torch.set_flush_denormal(True)

    stories = sorted({json.loads(line)["text"] for line in args.corpus.read_text().splitlines()})
    random.shuffle(stories)
    args.folder.mkdir(exist_ok=True)
    tokens = tokenize(stories, args.folder)
    held_out, rows = rows_of(tokens[:200]), rows_of(tokens[200:])
    print(f"{len(stories)} stories, {rows.numel()} training tokens")

    config = LlamaConfig.from_dict(
        SHAPE
        | {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
    )
    model = LlamaForCausalLM(config)
    train(model, rows, steps=3600, rate=3e-3, n_repeats=2, guidance=0)
    seed(1)  # so short a training leaves the previous-token head blurred, and a second one sharpens it
    train(model, rows, steps=1200, rate=2e-3, n_repeats=4, guidance=0.3)

    with torch.no_grad():
        print(f"held-out loss {model(held_out, labels=held_out).loss.item():.3f} on {held_out.numel()} tokens")
    model.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
