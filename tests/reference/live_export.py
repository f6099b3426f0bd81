"""export.py, and GGUF files against llama.cpp."""

import math
import resource
import shutil
import sys
import unittest

import numpy as np
import safetensors.torch
import sentencepiece
import torch

from tests.cases import CASES, IDS, model_for
from tests.models import EMBEDDING, Model, some_ids
from tests.reference.outside import SMOLLM2, train_sentencepiece, train_tokenizer
from tests.support import BUILD, ROOT, STORY, Case, call, relative_error
from tests.texts import hard_strings, real_text

EXPORT = [sys.executable, ROOT / "export.py"]
INEXPRESSIBLE = {
    "llama-gelu": "hidden_act",
    "qwen2-sliding": "sliding_window",
    "smollm3-sliding": "sliding_window",
    "dynamic": "dynamic",
    "yarn-untruncated": "truncate",
    "proportional": "partial_rotary_factor",
}


class Exporting(Case):
    def export(self, source, name, *arguments):
        self.succeed([*EXPORT, source, path := self.path(name), *arguments])
        return path

    def export_fails(self, source, name, words, *arguments, **options):
        path = self.file("old", name)
        message = self.succeed([*EXPORT, source, path, *arguments], status=1, **options).stderr.decode()
        self.assertIn(words, message)
        self.assertEqual(
            (message.count("\n"), list(path.parent.iterdir()), path.read_text()), (1, [path], "old"), message
        )


class Export(Exporting):
    def test_each_family_and_variant(self):
        for name in CASES:
            with self.subTest(name):
                folder = model_for(name).folder(self.path())
                if name in INEXPRESSIBLE:
                    self.export_fails(folder, "m.gguf", INEXPRESSIBLE[name])
                    continue
                path = self.export(folder, "m.gguf")
                for ids in IDS[:20], IDS:
                    self.assertLess(relative_error(self.logits(path, ids), self.logits(folder, ids)), 1e-5)

    def test_each_type_and_version(self):
        folder, ids = Model().folder(self.path(), "bf16", shards=2), some_ids(40)
        want = self.logits(folder, ids, "--precise")
        for name, option, bound in [
            ("m.gguf", "--type=f32", 1e-5),
            ("m.gguf", "--type=f16", 1e-5),
            ("m.gguf", "--type=bf16", 1e-5),
            ("m.gguf", "--type=q8_0", 0.05),
            ("m.bin", "--version=0", 1e-5),
            ("m.bin", "--version=1", 1e-5),
            ("m.bin", "--version=2", 0.05),
        ]:
            path = self.export(folder, name, option)
            self.assertLess(relative_error(self.logits(path, ids, "--precise"), want), bound, option)
            self.assertEqual(self.ids(path, "Once the ababa 🧭"), self.ids(folder, "Once the ababa 🧭"))

    def test_quantizing_at_load_makes_the_gguf_packages_blocks(self):
        model = Model()
        model.weights = {
            name: [x * (1 + math.sin(i) / 3) for i, x in enumerate(values)] for name, values in model.weights.items()
        }
        folder = model.folder(self.path())
        for type in "q8_0", "q4_0":
            exported = self.export(folder, "m.gguf", "--type", type)
            weights = [
                self.succeed([BUILD / "unit", "weights", *arguments]).stdout
                for arguments in ([exported], [f"{folder}:{type}"])
            ]
            self.assertTrue(weights[0] == weights[1], type)

    def test_tokenizers_survive(self):
        text = "".join(hard_strings(300)).replace("?!", "").replace("<|user|>", "")
        for name in "gpt2", "smollm", "llama3", "qwen":
            folder = Model(vocab_size=700).folder(self.path())
            train_tokenizer(name, 690).save(str(folder / "tokenizer.json"))
            (folder / "chat_template.jinja").write_text("<|im_start|><|im_end|>")
            path = self.export(folder, "m.gguf")
            self.assertEqual(self.ids(path, text, "--special"), self.ids(folder, text, "--special"), name)
            self.assertEqual(self.json("info", path)["chat_format"], "chatml")

    def test_pickles(self):
        model, ids = Model(vocab_size=400), some_ids(40)
        folder = model.folder(self.path(), "f16")
        want = self.logits(folder, ids, "--precise")
        torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink(), (folder / "tokenizer.json").unlink()
        train_sentencepiece(folder / "tokenizer.model", input=str(STORY), vocab_size=400)
        names = {
            "model.embed_tokens": "tok_embeddings",
            "lm_head": "output",
            "model.": "",
            "input_layernorm": "attention_norm",
            "post_attention_layernorm": "ffn_norm",
            "mlp.gate": "feed_forward.w1",
            "mlp.down": "feed_forward.w2",
            "mlp.up": "feed_forward.w3",
            "self_attn.": "attention.w",
            "_proj": "",
        }
        state = {}
        for name, shape in model.shapes.items():
            tensor = torch.tensor(model.adjacent(name)).reshape(shape)
            for old, new in names.items():
                name = name.replace(old, new)
            state["_orig_mod." + name] = tensor
        torch.save(
            {
                "model": state,
                "model_args": {
                    "dim": 64,
                    "n_layers": 2,
                    "n_heads": 8,
                    "n_kv_heads": 2,
                    "vocab_size": 400,
                    "max_seq_len": 64,
                },
            },
            folder / "ckpt.pt",
        )
        tokens = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
            STORY.read_text(), add_bos=True
        )
        for source in folder, folder / "ckpt.pt":
            for name in "m.gguf", "m.bin":
                path = self.export(source, name)
                self.assertLess(relative_error(self.logits(path, ids, "--precise"), want), 1e-5)
                self.assertEqual(self.ids(path, STORY.read_text()), tokens)

        class Trap:
            def __reduce__(trap):
                return open, (str(folder / "sprung"), "w")

        torch.save({"model": Trap()}, folder / "trap.pt")
        self.export_fails(folder / "trap.pt", "m.gguf", "trap.pt")
        self.assertFalse((folder / "sprung").exists())

    def test_refusals_harm_nothing(self):
        for changes in (
            {"rope_theta": 1e5},
            {"rms_norm_eps": 1e-6},
            {"head_dim": 16},
            {"attention_bias": True},
            {"model_type": "qwen2"},
        ):
            self.export_fails(Model(**changes).folder(self.path()), "m.bin", next(iter(changes)))
        model = Model()
        folder = model.folder(self.path())
        for name in "m.gguf", "m.bin":
            self.export_fails(
                folder, name, "export.py", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))
            )
        other = self.file("another model's", "tokenizer.bin")
        self.succeed([*EXPORT, folder, other.with_name("m.bin")], status=1)
        self.assertEqual((list(other.parent.iterdir()), other.read_text()), ([other], "another model's"))
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
        self.export_fails(folder, "m.gguf", "model.safetensors")
        self.export_fails(self.path("absent"), "m.gguf", "no such file")
        model.weights[EMBEDDING][0] = 1e6
        self.export_fails(model.folder(self.path()), "m.gguf", "F16", "--type=f16")

    def test_a_hub_name_in_little_memory(self):
        def peak(*arguments):
            script = "import os, sys; child = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
            script += "print(os.wait4(child, 0)[2].ru_maxrss * 1024)"
            return int(call([sys.executable, "-c", script, *EXPORT, *arguments]).stdout.split()[-1])

        path = self.path("m.gguf")
        self.assertLess(
            peak("HuggingFaceTB/SmolLM2-135M-Instruct", path, "--type=f32") - peak("--help"), 3 * 49152 * 576 * 4
        )
        ids = some_ids(20, 49152)
        self.assertLess(relative_error(self.logits(path, ids), self.logits(SMOLLM2, ids, "--precise")), 1e-4)


def divergence(p, q):
    """KL from log-probabilities, in a form whose terms are never negative, so that tiny ones may be left out."""
    return float(np.sum(np.exp(p) * (np.expm1(q - p) - (q - p)), dtype=np.float64))


def perplexity_ratio(p, q, targets):
    return math.exp(np.nanmean(q[range(len(q)), targets] - p[range(len(p)), targets]))


@unittest.skipUnless(shutil.which("llama-perplexity"), "llama.cpp's tools are not on PATH")
class LlamaCpp(Exporting):
    """llama.cpp scores only the second half of each chunk, and starts each with the BOS if there is one."""

    def theirs(self, model, text, context, chunks, *arguments):
        """Log-probabilities [tokens, vocab]; NaN for those too small for its file."""
        options, path = f"-c {context} --chunks {chunks} --no-warmup --no-escape".split(), self.folder / "saved"
        self.succeed(
            ["llama-perplexity", "-m", model, "-f", self.file(text), "--kl-divergence-base", path, *options, *arguments]
        )
        vocab = np.fromfile(path, "i4", 1, offset=12)[0]
        rows = np.fromfile(path, f"f4, f4, ({vocab},)u2", offset=20 + 4 * context * chunks)
        return np.where(rows["f2"], rows["f2"] * rows["f0"][:, None] + rows["f1"][:, None], np.nan)

    def ours(self, model, text, context, chunks, *arguments):
        """Log-probabilities, and the tokens that they predict."""
        tokens, bos, rows, targets = self.ids(model, text), self.ids(model, ""), [], []
        for start in range(0, chunks * context, context):
            ids = bos + tokens[start + len(bos) : start + context]
            logits = torch.tensor(np.frombuffer(self.logits(model, ids, *arguments), np.float32)).reshape(context, -1)
            rows.append(logits[context // 2 : -1].log_softmax(1).numpy())
            targets += ids[context // 2 + 1 :]
        return np.concatenate(rows), targets

    def test_smollm2_as_exported_and_as_llama_cpp_quantizes_it(self):
        source, text = self.export(SMOLLM2, "m.gguf", "--type=f16"), real_text()[:40000]
        for type in "F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M":
            path = source if type == "F16" else self.path()
            if type != "F16":
                self.succeed(["llama-quantize", source, path, type])
            (default, targets), (precise, _) = self.ours(path, text, 512, 8), self.ours(path, text, 512, 2, "--precise")
            scores = [self.json("score", path, "-f", self.file(text), "-c", 512, *more) for more in ([], ["--precise"])]
            ratios = [
                perplexity_ratio(default, self.theirs(path, text, 512, 8), targets),
                scores[0]["perplexity"] / scores[1]["perplexity"],
            ]

            # It widens the weights for a large batch. A small one takes the path that it generates text on.
            theirs = self.theirs(path, text, 512, 2, "-ub", 16)
            kept, truth = ~np.isnan(theirs), precise[: len(theirs)]
            kl = [divergence(truth[kept], rows[: len(truth)][kept]) / len(truth) for rows in (default, theirs)]
            print(f"\n{type}: perplexity {ratios[0]:.4f} of llama.cpp's and {ratios[1]:.4f} of --precise;", end=" ")
            print(f"KL from --precise {kl[0]:.1e}, llama.cpp's {kl[1]:.1e}")
            with self.subTest(type):
                self.assertLess(max(abs(ratio - 1) for ratio in ratios), 0.005)
                self.assertLess(kl[0], 1.25 * kl[1])

    def test_it_reads_each_family_and_variant_as_we_meant(self):
        text = STORY.read_text()
        for name in "llama qwen2 qwen3 smollm3 phi3-partial phi3-longrope gemma3 linear yarn llama3".split():
            with self.subTest(name):
                model = Model(
                    **{"hidden_size": 120, "num_attention_heads": 6, "head_dim": 20}
                    | CASES[name][0]
                    | {"max_position_embeddings": 256}
                )
                path = self.export(model.folder(self.path()), "m.gguf")
                (ours, targets), theirs = self.ours(path, text, 256, 2), self.theirs(path, text, 256, 2, "-fa", "off")
                self.assertAlmostEqual(perplexity_ratio(ours, theirs, targets), 1, delta=0.005)
