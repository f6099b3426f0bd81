"""Checkpoints: each family, variant and format gives the right logits, and anything else is refused."""

import json
import math
import struct

from tests.cases import CASES, IDS, ORIGINAL, model_for, sampled
from tests.models import CLASSIFIER, EMBEDDING, PIECES, TINY, Model, some_ids, tokenizer_bin
from tests.support import OUTSIDE, ROOT, Case, needs_outside_data, relative_error

TOKENS = some_ids(48)


class Logits(Case):
    def test_families_and_variants_match_transformers(self):
        stored = json.loads((ROOT / "tests/data/references.json").read_text())["logits"]
        for name, (_, keys, vectors) in CASES.items():
            model = model_for(name)
            paths = [model.folder(self.path())] + (
                [] if keys is None else [model.gguf(self.path(), keys=keys, vectors=vectors)]
            )
            for path in paths:
                with self.subTest(name, format="folder" if path.is_dir() else "gguf"):
                    got = sampled(self.logits(path, IDS[:20])) + sampled(self.logits(path, IDS))
                    self.assertLess(relative_error(got, stored[name]), 2e-4)

    def test_the_comparison_notices_wrong_rope(self):
        want = json.loads((ROOT / "tests/data/references.json").read_text())["logits"]["llama"][20:]
        model = model_for("llama").folder(self.path())
        for wrong in ["--rope-pairing", "adjacent"], ["--rope-theta", "600"], ["--rope-scaling", "yarn:2"]:
            self.assertGreater(relative_error(sampled(self.logits(model, IDS, *wrong)), want), 2e-2, wrong)

    def test_one_model_agrees_in_every_format(self):
        for kv_heads in 2, 1, 8:
            model = Model(num_key_value_heads=kv_heads, tie_word_embeddings=kv_heads == 1)
            want = self.logits(model.folder(self.path()), TOKENS)
            paths = [model.bin(self.path(), version) for version in range(3)] + [
                model.gguf(self.path(), ["f32", "f16", "bf16"])
            ]
            shards = model.folder(self.path(), "f16", shards=3)
            for path in [
                *paths,
                shards,
                next(shards.glob("*2-of-*")),
                model.folder(self.path(), "bf16") / "model.safetensors",
            ]:
                self.assertLess(relative_error(self.logits(path, TOKENS, "--precise"), want), 1e-5, path)

    def test_head_size_need_not_follow_from_the_width(self):
        for head_dim in 16, 4:
            self.assertTrue(self.json("check", Model(head_dim=head_dim).folder(self.path()))["passed"])

    def test_any_header_length(self):
        model = Model()
        for type in "f32", "bf16":
            results = {
                self.logits(model.folder(self.path(), type, padding=padding), TOKENS[:9]).tobytes()
                for padding in range(8)
            }
            self.assertEqual(len(results), 1)

    def test_int8_groups_that_straddle_rows(self):
        model = Model()
        for name in (name for name in model.weights if "down" in name):
            model.weights[name] = [
                x / 2 ** (i // 64 % 3) if i % 96 >= 64 else 0 for i, x in enumerate(model.weights[name])
            ]
        want, path = self.logits(model.folder(self.path()), TOKENS), model.bin(self.path(), 2)
        self.assertLess(relative_error(self.logits(path, TOKENS, "--precise"), want), 1e-5)
        self.assertLess(relative_error(self.logits(path, TOKENS), want), 5e-2)

    def test_tying(self):
        own, tied, flagged = Model(), Model(tie_word_embeddings=True), Model()
        flagged.config["tie_word_embeddings"] = True
        want = self.logits(own.folder(self.path()), TOKENS)
        self.assertEqual(self.logits(flagged.folder(self.path()), TOKENS), want)  # transformers uses a stored head too
        own.weights[CLASSIFIER] = own.weights[EMBEDDING]
        self.assertEqual(self.logits(tied.folder(self.path()), TOKENS), self.logits(own.folder(self.path()), TOKENS))
        tied.config["tie_word_embeddings"] = False
        self.refused(["info", tied.folder(self.path())], "lm_head.weight", "missing")

    def test_quantizing_at_load(self):
        path = Model(intermediate_size=100).folder(self.path(), "bf16")
        want = self.logits(path, TOKENS, "--precise")
        errors = [
            relative_error(self.logits(path, TOKENS, "--quantize", type, "--precise"), want)
            for type in ("q8_0", "q4_0")
        ]
        self.assertTrue(0 < errors[0] < 0.05 and errors[0] < errors[1] < 0.6, errors)
        self.assertEqual(set(self.json("info", path, "--quantize", "q4_0")["types"]), {"q4_0", "q8_0", "bf16"})
        self.refused(["info", path, "--quantize", "q3"], "q3", status=2)
        self.refused(["info", Model().gguf(self.path(), ["q8_0"]), "--quantize", "q4_0"], "quantised already")

    @needs_outside_data
    def test_stories260k_prints_what_llama2c_prints(self):
        folder = OUTSIDE / "stories260K"
        for case in json.loads((folder / "llama2c-outputs.json").read_text()):
            for file in "stories260K.bin", "stories260K-v1.bin":
                self.assertEqual(self.output(folder / file, "-z", folder / "tok512.bin", *case["args"]), case["stdout"])


class RopeSettings(Case):
    def expect(self, model, frequencies, *arguments, amplitude=1):
        path = model.folder(self.path()) if isinstance(model, Model) else model
        rope = self.json("info", path, *arguments)["rope"][0]
        for got, want in zip([*rope["frequencies"], rope["amplitude"]], [*frequencies, amplitude], strict=True):
            self.assertAlmostEqual(got / want, 1, delta=1e-5)
        return rope

    def test_theta(self):
        million = [1, 0.0316228, 0.001, 3.16228e-5]
        for theta in 1000000, 1e6:
            self.assertEqual(self.expect(Model(rope_theta=theta), million)["origin"]["theta"], "file")
        path = Model().bin(self.path())
        self.assertEqual(self.expect(path, million, "--rope-theta", "1e6")["origin"]["theta"], "flag")
        self.assertIn("10000 (default)", self.output("info", path))

    def test_the_inner_theta_wins(self):
        for outer in {}, {"rope_theta": 123.0}:
            model = Model(rope_parameters={"rope_type": "default", "rope_theta": 500000}, **outer)
            self.expect(model, [1, 0.0376060, 0.00141421, 5.3183e-5])
        self.assertRegex(self.output("info", model.folder(self.path())), "500000 .* 123")

    def test_llama3(self):
        want = [1, 0.0427512, 0.00125, 0.000125]
        self.expect(
            Model(
                rope_scaling={
                    "rope_type": "llama3",
                    "factor": 8,
                    "low_freq_factor": 1,
                    "high_freq_factor": 4,
                    ORIGINAL: 128,
                }
            ),
            want,
        )
        self.expect(Model().gguf(self.path(), vectors={"rope_freqs.weight": [1, 2.339115, 8, 8]}), want)
        self.expect(Model(), want, "--rope-scaling", "llama3:8:128")

    def test_yarn(self):
        yarn, want = {"type": "yarn", "factor": 4, ORIGINAL: 256}, [1, 0.0625, 0.0025, 0.00025]
        self.expect(Model(rope_scaling=yarn), want, amplitude=1.138629)
        self.expect(Model(rope_scaling=yarn | {"attention_factor": 1.0}), want)
        self.expect(Model(rope_scaling=yarn | {"truncate": False}), [1, 0.0553986, *want[2:]], amplitude=1.138629)
        self.expect(Model(max_position_embeddings=256), want, "--rope-scaling", "yarn:4", amplitude=1.138629)
        self.expect(Model(rope_scaling=yarn), [1, 0.1, 0.01, 0.001], "--rope-scaling", "none")

    def test_longrope_lists_cover_the_rotated_pairs(self):
        def phi3(entries):
            return Model(
                model_type="phi3",
                partial_rotary_factor=0.5,
                rope_scaling={"type": "su", "short_factor": [2] * entries, "long_factor": [3] * entries},
            )

        self.expect(phi3(2), [0.5, 0.005])
        self.refused(["info", phi3(4).folder(self.path())], "short_factor", 4, 2)


class Refusals(Case):
    def files(self):
        model = Model()
        folder = model.folder(self.path(), shards=2)
        paths = [model.bin(self.path(), version) for version in range(3)] + [model.gguf(self.path())]
        return [(path, path) for path in paths] + [(folder, next(folder.glob("*2-of-*")))]

    def test_missing_files(self):
        self.refused([self.path("absent.gguf")], "absent.gguf", "No such file", status=1)
        for name in "config.json", "model.safetensors", "tokenizer.json":
            folder = Model().folder(self.path())
            (folder / name).unlink()
            self.refused([folder], name)
        path = Model().bin(self.path())
        path.with_name("tokenizer.bin").unlink()
        self.refused([path], "tokenizer.bin", "-z")

    def test_truncated_files(self):
        for model, file in self.files():
            data = file.read_bytes()
            for size in 0, 13, len(data) // 2, len(data) - 1:
                file.write_bytes(data[:size])
                self.refused([model], file.name, size, *([len(data)] if size > 13 else []), status=1)

    def test_failed_downloads(self):
        pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
        folder = Model().folder(self.path())
        for model, file in [*self.files(), (folder, folder / "tokenizer.json"), (folder, folder / "config.json")]:
            for text, words in (
                (pointer, "git lfs pull"),
                ("<!doctype html><p>sign in</p>", "web page"),
                ("\n<!DOCTYPE html>", "web page"),
            ):
                file.write_text(text)
                self.refused([model], file.name, words)

    def test_files_of_another_kind(self):
        folder = Model().folder(self.path())
        for content, words in (
            (tokenizer_bin(), "not a"),
            ("Once upon a time there was a text.", "not a"),
            (b"PK\3\4" + bytes(99), "export.py"),
        ):
            self.refused([self.file(content)], words)
        self.refused([folder / "config.json"], "folder")
        self.refused([self.file(Model().bin(self.path()).read_bytes() + b"more")], "bytes")
        self.refused([Model().bin(self.path(), version=9)], "version 9")

    def test_settings_that_cannot_be_honoured(self):
        cases = {
            "gpt2": {"model_type": "gpt2"},
            "quantization_config": {"quantization_config": {"bits": 4}},
            "relu": {"hidden_act": "relu"},
            "spiral": {"rope_scaling": {"type": "spiral"}},
            "mrope_section": {"rope_scaling": {"type": "default", "mrope_section": [1]}},
            "factor": {"rope_scaling": {"type": "linear"}},
            "odd": {"head_dim": 7},
            "theta": {"rope_theta": -1},
            "rope_theta": {"rope_theta": "big"},
            "partial_rotary_factor": {"partial_rotary_factor": 0.5},
            "KV heads": {"num_key_value_heads": 3},
            "hidden_size": {"hidden_size": 1e12},
            "64 x 96": {"intermediate_size": 97},
            "layers.2": {"num_hidden_layers": 3},
            "layers.1": {"num_hidden_layers": 1},
            "q_proj.bias": {"attention_bias": True},
            "rope_interleaved": {"rope_interleaved": True},
        }
        folder = Model().folder(self.path())
        for words, changes in cases.items():
            (folder / "config.json").write_text(json.dumps(TINY | changes))
            self.refused(["info", folder], words)

    def test_what_gguf_may_hold_and_phasor_does_not_run(self):
        model = Model()
        self.refused(["info", model.gguf(self.path(), keys={"expert_count": 8})], "expert_count")
        self.refused(["info", model.gguf(self.path(), keys={"rope.scaling.type": "spiral"})], "spiral")
        self.refused(["info", model.gguf(self.path(), vectors={"blk.0.extra.weight": [1]})], "blk.0.extra.weight")
        data = model.gguf(self.path(), ["q4_0"]).read_bytes()
        self.refused(
            ["info", self.file(data.replace(struct.pack("<QQI", 64, 320, 2), struct.pack("<QQI", 64, 320, 11)))], "Q3_K"
        )
        self.refused(["info", self.file(data.replace(b"llama", b"mamba"))], "mamba")

    def test_an_unused_tensor(self):
        model = Model(attention_bias=True)
        model.config["attention_bias"] = False
        self.refused(["info", model.folder(self.path())], "_proj.bias", "no use")

    def test_a_nan_stops_the_run(self):
        model = Model()
        model.weights["model.norm.weight"][5] = math.nan
        for arguments in [], ["--quantize", "q8_0"], ["--quantize", "q4_0", "--isa", "portable"]:
            self.refused([model.folder(self.path()), "--ids", "1,5,9", *arguments], "NaN", "position 2", status=1)

    def test_rows_without_tokens_and_tokens_without_rows(self):
        model = Model().always_picks(310)
        fewer = model.folder(self.path(), pieces=PIECES[:300])
        self.assertLess(max(self.json(fewer, "-i", "a", "-s", 1, "--max-new", 40)["ids"]), 300)
        self.assertGreater(self.json("score", fewer, "-i", "the cat")["loss"], 20)  # row 310 still takes its share
        more = model.folder(self.path(), pieces=PIECES + [chr(0x4E00 + i) for i in range(330 - len(PIECES))])
        self.refused([more, "-i", chr(0x4E00 + 325 - len(PIECES))], 325, 320)
        other = self.file(tokenizer_bin(PIECES + [f"w{i}" for i in range(32000 - len(PIECES))]))
        self.refused([model.bin(self.path()), "-z", other], 32000, 320)


class OrdinaryFiles(Case):
    def test_json_as_editors_save_it(self):
        folder = Model(rope_theta=500).folder(self.path(), shards=2)
        command = [folder, "-i", "Once the ab", "-s", 3, "--max-new", 12]
        want = self.json(*command)
        for path in folder.glob("*.json"):
            text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
            path.write_bytes(("\ufeff\n" + text + "\n\n").replace("\n", "\r\n").encode())
        self.assertEqual(self.json(*command), want)
        (folder / "config.json").write_text('{\n"model_type": "llama",\n}')
        self.refused(command, "config.json", "line 3")
        (folder / "config.json").write_text("{}", "utf-16")
        self.refused(command, "UTF-16")
        (folder / "config.json").write_text("[" * 100000)
        self.refused(command, "nesting")

    def test_the_hub_cache_with_its_links(self):
        blobs, snapshot = Model().folder(self.path()), self.path("snapshot")
        want = self.output(blobs, "-t", 0, "-n", 9)
        snapshot.mkdir()
        for i, file in enumerate(list(blobs.iterdir())):
            (snapshot / file.name).symlink_to(file.rename(blobs / f"blob{i}"))
        self.assertEqual(self.output(snapshot, "-t", 0, "-n", 9), want)
        self.assertEqual(self.output("model.safetensors", "-t", 0, "-n", 9, cwd=snapshot), want)
