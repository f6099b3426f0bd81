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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=3600)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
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
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 1, 2 * (1 - step / args.steps))
    )
    for step in range(args.steps):
        chosen = torch.arange(step * (BATCH - 2), (step + 1) * (BATCH - 2)) % len(rows)
        batch = torch.cat([rows[chosen], torch.stack([repeats(), repeats()])])
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    with torch.no_grad():
        print(f"held-out loss {model(held_out, labels=held_out).loss.item():.3f} on {held_out.numel()} tokens")
    model.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
