"""Logits and attention against transformers."""

import numpy as np
import torch
from tokenizers import Tokenizer

from tests.cases import CASES, IDS, model_for
from tests.reference.outside import SMOLLM2, load_model
from tests.support import Case, commas
from tests.texts import real_text


class RandomModels(Case):
    def test_logits_and_attention_of_each_family_and_variant(self):
        for name in CASES:
            folder, dump = model_for(name).folder(self.path()), self.path()
            for ids in IDS[:20], IDS:
                with self.subTest(name, tokens=len(ids)):
                    want = load_model(folder)(torch.tensor([ids]), use_cache=False, output_attentions=True)
                    logits = want.logits.numpy().ravel()
                    self.assertLess(np.abs(self.logits(folder, ids) - logits).max() / np.abs(logits).max(), 2e-4)
                    self.output("inspect", folder, "--ids", commas(ids), "--dump", dump)
                    for layer, attention in enumerate(want.attentions):
                        self.assertLess(
                            np.abs(np.load(dump / f"layer{layer}.attention.npy") - attention[0].numpy()).max(), 1e-4
                        )

    def test_distant_positions(self):
        """transformers' float32 angles drift, so this is as far as it can judge to 2e-4."""
        for name in "llama", "yarn", "llama3", "dynamic", "longrope", "gemma3":
            folder = model_for(name).folder(self.path())
            want = (
                load_model(folder)(torch.tensor([IDS]), position_ids=torch.arange(48)[None] + 1000, use_cache=False)
                .logits.numpy()
                .ravel()
            )
            self.assertLess(
                np.abs(self.logits(folder, IDS, "--rope-offset", 1000) - want).max() / np.abs(want).max(), 2e-4, name
            )

    def test_dynamic_ntk_decodes_as_generate_does(self):
        folder = model_for("dynamic").folder(self.path())
        want = load_model(folder).generate(
            torch.tensor([IDS[:28]]),
            max_new_tokens=30,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        ids = want.sequences[0, 28:].tolist()
        (folder / "tokenizer.json").unlink()
        got = self.json(folder, "--ids", commas(IDS[:28]), "-t", 0, "--max-new", 30)
        self.assertEqual(got["ids"], ids)
        np.testing.assert_allclose(
            got["logprobs"], [row[0].log_softmax(0)[id] for row, id in zip(want.logits, ids)], atol=1e-3
        )


class SmolLM2(Case):
    @classmethod
    def setUpClass(cls):
        cls.tokens = Tokenizer.from_file(str(SMOLLM2 / "tokenizer.json")).encode(real_text()).ids

    def test_logits_at_2000_positions(self):
        ids = self.tokens[:2000]
        want = load_model(SMOLLM2)(torch.tensor([ids]), use_cache=False).logits.numpy().ravel()
        error = np.abs(np.frombuffer(self.logits(SMOLLM2, ids, "--precise"), np.float32) - want).max()
        print(f"[largest error {error:.1e}] ", end="")
        self.assertLess(error, 5e-3)

    def test_attention(self):
        ids, dump = self.tokens[:150], self.path()
        self.output("inspect", SMOLLM2, "--ids", commas(ids), "--precise", "--dump", dump)
        for layer, attention in enumerate(load_model(SMOLLM2)(torch.tensor([ids]), output_attentions=True).attentions):
            self.assertLess(np.abs(np.load(dump / f"layer{layer}.attention.npy") - attention[0].numpy()).max(), 1e-4)

    def test_its_induction_heads_matter(self):
        ids = commas(np.random.default_rng(0).integers(1000, 20000, 50).tolist() * 2)
        heads = sorted(self.json("inspect", SMOLLM2, "--ids", ids)["heads"], key=lambda head: -head["induction"])
        self.assertGreater(heads[0]["induction"], 0.5)
        self.assertGreater(max(head["previous"] for head in heads), 0.6)

        def rise(chosen):
            silenced = ",".join(f"{head['layer']}.{head['head']}" for head in chosen)
            result = self.json("score", SMOLLM2, "--ids", ids, "--silence", silenced)
            return result["loss"] - result["other_loss"]

        others = []  # as many, in the same layers, that do the least induction
        for chosen in heads[:10]:
            others.append(next(head for head in heads[::-1] if head["layer"] == chosen["layer"] and head not in others))
        top, middle = rise(heads[:10]), rise(others)
        print(f"[silencing ten induction heads {top:+.2f} nats, ten others {middle:+.2f}] ", end="")
        self.assertGreater(top, max(0.3, 2 * middle))

    def test_check_passes_and_catches_every_fault(self):
        result = self.json("check", SMOLLM2, "--self-test", "-i", real_text()[:3000])
        self.assertEqual((result["passed"], result["verdict"]), (True, "confirmed"))

    def test_chat(self):
        self.assertIn("Paris", self.output("chat", SMOLLM2, "-t", 0, input="What is the capital of France?\n"))
