"""Text to ids and back."""

import json
import resource
from itertools import pairwise

from tests.models import PIECES, Model, tokenizer_bin, tokenizer_json
from tests.support import OUTSIDE, ROOT, RUN, Case, commas, needs_outside_data, needs_plain_build
from tests.texts import hard_strings

DATA = ROOT / "tests" / "data"


def naive_ids(text):
    """Rescans every pair for each merge. In the test vocabulary a lower id scores higher."""
    symbols = list("▁" + text.replace(" ", "▁"))
    while pairs := [(PIECES.index(a + b), i) for i, (a, b) in enumerate(pairwise(symbols)) if a + b in PIECES]:
        token, i = min(pairs)
        symbols[i : i + 2] = [PIECES[token]]
    return [id for s in symbols for id in ([PIECES.index(s)] if s in PIECES else [3 + byte for byte in s.encode()])]


class Tokenizers(Case):
    def decode(self, tokenizer, ids, *arguments):
        return self.succeed([*RUN, "tokenize", tokenizer, "--decode", "-f", "-", *arguments], input=commas(ids)).stdout

    def changed(self, name, change):
        file = json.loads((DATA / name).read_text())
        change(file)
        return self.file(json.dumps(file))

    def test_ids_equal_the_tokenizers_library(self):
        for name, want in json.loads((DATA / "references.json").read_text())["ids"].items():
            with self.subTest(name):
                self.assertEqual(self.ids(DATA / name, "".join(hard_strings(150)), "--special"), want)

    def test_every_format_equals_a_naive_encoder(self):
        model = Model()
        for path in (
            self.file(tokenizer_bin()),
            self.file(json.dumps(tokenizer_json())),
            model.gguf(self.path()),
            model.bin(self.path()),
        ):
            for text in "Once the   ababab in theatre", " a🧭b <0x41> </s>", "abab" * 9 + "a":
                self.assertEqual(self.ids(path, text), [1, *naive_ids(text)])
                self.assertEqual(self.decode(path, [1, *naive_ids(text)]), text.encode())
            self.assertEqual(self.ids(path, "", "--no-bos"), [])

    def test_bos_comes_once_or_not_at_all(self):
        path = self.file(tokenizer_bin())
        self.assertEqual(self.ids(path, "<s>a", "--special"), [1, *naive_ids("a")])
        self.assertEqual(self.ids(path, "<s>a").count(1), 1)
        self.assertEqual(self.ids(DATA / "qwen.json", ""), [])

    def test_a_character_that_spans_tokens(self):
        path = self.file(tokenizer_bin())
        self.assertEqual(self.decode(path, [243, 162, 170, 176]), "🧭".encode())
        self.assertEqual(self.decode(path, [243, 162]), "\ufffd".encode())
        self.assertEqual(self.decode(path, [243, 162, 3 + ord("A"), 170]), "\ufffdA\ufffd".encode())
        self.refused(["tokenize", path, "--decode", "--ids", "9999"], 9999)

    def test_the_llama3_split_and_ignore_merges(self):
        words = ["ĊĊ", "123", "456", "WE", "'LL", "1234567", "WE'LL"]

        def only_words(file):
            bytes_only = [token for token in file["model"]["vocab"] if len(token) == 1]
            file["model"] |= {"merges": [], "vocab": {token: i for i, token in enumerate(bytes_only + words)}}
            file |= {"added_tokens": [], "post_processor": None}

        path = self.changed("llama3.json", only_words)
        for text, pieces in ("x\n\ny", ["x", "\n\n", "y"]), ("1234567", ["123", "456", "7"]), ("WE'LL", ["WE", "'LL"]):
            self.assertEqual(self.json("tokenize", path, "-i", text, "--pieces")["pieces"], pieces)

    def test_stages_that_are_not_implemented_are_refused(self):
        changes = {
            "NFKC": lambda file: file.update(normalizer={"type": "NFKC"}),
            "Whitespace": lambda file: file.update(pre_tokenizer={"type": "Whitespace"}),
            "[a-z]+": lambda file: file["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "[a-z]+"}),
            "Unigram": lambda file: file["model"].update(type="Unigram"),
            "dropout": lambda file: file["model"].update(dropout=0.1),
            "WordPiece": lambda file: file.update(decoder={"type": "WordPiece"}),
            "Roberta": lambda file: file.update(post_processor={"type": "RobertaProcessing"}),
            "single_word": lambda file: file["added_tokens"][0].update(single_word=True),
            "merge": lambda file: file["model"]["merges"].append("zq qz"),
        }
        for words, change in changes.items():
            self.refused(["tokenize", self.changed("qwen.json", change), "-i", "a"], words)

    @needs_plain_build
    def test_long_runs_need_neither_stack_nor_a_rescan(self):
        def limit():  # a quadratic encoder would need hours, and a recursive one megabytes
            resource.setrlimit(resource.RLIMIT_STACK, (256 << 10, 256 << 10))
            resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

        texts = (
            "\n" * 200000 + " " * 200000 + "Z",
            "ab" * 2**19,
            "世界" * 2**17,
            "q" + "\u0323" * 2**17 + "\u0307" * 2**17,
        )
        for path in DATA / "qwen.json", DATA / "smollm.json", self.file(tokenizer_bin()):
            for text in texts:
                ids = self.output("tokenize", path, "-f", "-", input=text, preexec_fn=limit).split()
                self.assertTrue(self.decode(path, ids) == text.encode())

    @needs_outside_data
    def test_the_llama2_vocabulary(self):
        for name in "llama2-tokenizer.bin", "llama2-tokenizer.model", "ggml-vocab-llama-spm.gguf":
            path = OUTSIDE / "vocab" / name
            for text, ids in (
                ("Once", [9038]),
                (" Once", [29871, 9038]),
                ("", []),
                ("a🧭b", [263, 243, 162, 170, 176, 29890]),
            ):
                self.assertEqual(self.ids(path, text, "--no-bos"), ids)
                self.assertEqual(self.decode(path, ids), text.encode())
            self.assertEqual(self.decode(path, self.ids(path, "<0x41>")), b"<0x41>")

    @needs_outside_data
    def test_llama_cpp_cases(self):
        for path in (OUTSIDE / "vocab").glob("*.gguf"):
            texts = path.with_suffix(".gguf.inp").read_bytes().split(b"\n__ggml_vocab_test__\n")[:-1]
            for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
                self.assertEqual(
                    self.ids(path, text, "--no-bos"), [int(word) for word in line.split()], (path.name, text)
                )
