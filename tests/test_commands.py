"""generate, --prompts, chat, score, bench and the command line itself."""

import json
import math
import os
import pty
import resource
import signal
import subprocess

from tests.models import PIECES, Model, some_ids
from tests.support import DEMO, ROOT, RUN, STORY, Case, call, commas, read_npy

A, B, C, D = (PIECES.index(letter) for letter in "abcd")
COMMANDS = "generate chat info tokenize score check diagnose inspect bench vectors".split()


class Options(Case):
    def test_help_and_version(self):
        for command in COMMANDS:
            self.assertIn(f"Usage: phasor {command}", self.output(command, "--help"))
            self.assertIn(command, self.output("--help"))
        self.assertRegex(self.output("--version"), r"^phasor \d+\.\d+\.\d+\n$")

    def test_the_manuals_name_every_option(self):
        options = {
            word
            for command in COMMANDS
            for word in self.output(command, "--help").split()
            if word.startswith("--") and word[-1].isalpha()
        }
        for page in "commands.md", "phasor.1":
            text = (ROOT / "docs" / page).read_text().replace("\\-", "-")
            self.assertEqual([option for option in options if option not in text], [], page)

    def test_bad_usage(self):
        self.refused([], "MODEL", status=2)
        lines = [
            "--colour",
            "-t",
            "-t warm",
            "-t -1",
            "-p 1.5",
            "-p -0.1",
            "-p nan",
            "-s 12x",
            "-s 18446744073709551616",
            "-j -1",
            "-n 1.5",
            "-m talk",
            "--json=1",
            "--logits x",
            "-i a -f b",
            "--sinks 2",
            "--ids 1,x",
            "--ids 99999999999",
            "--rope-pairing sideways",
            "--rope-scaling yarn",
            "--rope-scaling cubic:2",
            "--window 4",
            "stray",
            "-y system",
            "--isa mmx",
        ]
        for line in lines:
            self.refused([DEMO, *line.split()], status=2)


class Generate(Case):
    def cycle(self):
        """A model that writes abcabc... after the BOS."""
        return Model().follows({1: A, A: B, B: C, C: A}).folder(self.path())

    def test_the_bundled_model_writes_english(self):
        words = self.output(DEMO, "-t", 0, "--max-new", 60).lower().replace(",", " ").replace(".", " ").split()
        self.assertEqual(words[:4], ["once", "upon", "a", "time"])
        self.assertGreater(
            sum(word in "the a and to was she he it there her his with day one in".split() for word in words),
            len(words) / 4,
        )

    def test_limits(self):
        model = self.cycle()
        for arguments, text, reason in [
            ("-n 5", "bcab", "length"),
            ("--max-new 2", "bc", "length"),
            ("-n 4 --max-new 9", "bca", "length"),
            ("-n 2", "b", "length"),
            ("-n 0", "bca" * 21, "context"),
            ("-c 4", "bca", "context"),
            ("--stop ab", "bc", "stop"),
            ("--stop ca --stop bca", "", "stop"),
            ("--max-new 0", "", "length"),
            ("--window 8 --max-new 90", "bca" * 30, "length"),
            ("-c 999", ("bca" * 99)[:256], "length"),
        ]:
            command = [model, "--ids", f"1,{A}", "-t", 0, *arguments.split()]
            result = self.json(*command)
            self.assertEqual((result["text"], result["stop_reason"]), (text, reason), arguments)
            self.assertEqual(self.output(*command), f"a{text}\n")
        self.assertEqual(self.output(model, "-t", 0, "-n", 3, "--no-echo", "--stop", "cd"), "abc\n")
        self.refused([model, "--ids", "1,5,6", "-n", 2], "-n 2", "3 tokens")

    def test_a_prompt_is_never_cut(self):
        model = Model().always_picks(A).folder(self.path())
        for count in 63, 64:
            result = self.json(model, "--ids", commas(some_ids(count)))
            self.assertEqual((len(result["ids"]), result["stop_reason"]), (65 - count, "context"))
        for count in 65, 640:
            self.refused([model, "--ids", commas(some_ids(count))], count, 64)
            notes = self.succeed(
                [*RUN, model, "--ids", commas(some_ids(count)), "--window", 64, "--max-new", 1]
            ).stderr.decode()
            self.assertIn(f"evicted {count - 64} tokens, and kept the first 4", notes)
        self.refused([model, "--window", 16, "--rope-scaling", "dynamic:2"], "dynamic")
        self.refused([model, "--no-bos"], "empty")

    def test_every_end_id_stops(self):
        model = Model().follows({1: A, A: B, B: 7, 7: C}).folder(self.path())
        self.assertEqual(self.json(model, "-t", 0, "-n", 4)["ids"], [A, B, 7, C])
        (model / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
        result = self.json(model, "-t", 0)
        self.assertEqual((result["text"], result["ids"], result["stop_reason"]), ("ab", [A, B], "eos"))

    def test_characters_stream_whole(self):
        model = Model().follows({1: 243, 243: 162, 162: 170, 170: 176}).folder(self.path())
        self.assertEqual(self.output(model, "-t", 0, "-n", 4), "🧭\n")
        self.assertEqual(self.output(model, "-t", 0, "-n", 2), "\ufffd\n")

    def test_a_terminal_gets_no_escape(self):
        ours, theirs = pty.openpty()
        self.succeed(
            [*RUN, Model().always_picks(3 + 0x1B).folder(self.path()), "-i", "\x1b[2J", "--max-new", 2], stdout=theirs
        )
        self.assertEqual(os.read(ours, 99), b"\\x1B[2J\\x1B\\x1B\r\n")
        os.close(ours), os.close(theirs)

    def test_seeds(self):
        def sample(*arguments):
            return self.json(DEMO, "-t", 1.5, "--max-new", 30, *arguments)

        texts = set()
        for seed in 1, 2**32 + 1, 2**64 - 1:
            self.assertEqual(sample("-s", seed), sample("-s", seed))
            texts.add(sample("-s", seed)["text"])
        self.assertEqual(len(texts), 3)
        for fresh in sample(), sample("-s", 0):
            self.assertEqual(sample("-s", fresh["seed"]), fresh)

    def test_logprobs_are_unfiltered(self):
        result = self.json(DEMO, "--ids", 1, "-s", 4, "-t", 2, "--top-k", 9, "--repeat-penalty", 1.3, "--max-new", 20)
        loss = self.json("score", DEMO, "--ids", commas([1, *result["ids"]]))["loss"]
        self.assertAlmostEqual(-sum(result["logprobs"]) / 20, loss, 5)

    def test_drafting_saves_passes_and_changes_nothing(self):
        for sampling in ["-t", 0], ["-s", 1], ["-s", 2, "--window", 48, "--repeat-penalty", 1.1]:
            command = [*RUN, DEMO, "-i", "Tom had a red ball. " * 4, "--max-new", 200, "--json", *sampling]
            drafted, plain = self.succeed([*command, "-s", 5]), self.succeed([*command, "-s", 5, "--no-draft"])
            self.assertEqual(drafted.stdout, plain.stdout)
        self.assertIn(b"1 + 60 tokens", (notes := self.succeed([*RUN, self.cycle(), "-t", 0, "-n", 60]).stderr))
        self.assertLess(int(notes.split(b" passes")[0].split()[-1]), 20)

    def test_prompt_files_as_editors_save_them(self):
        command = [DEMO, "-s", 1, "--max-new", 9]
        want = self.output(*command, "-i", "One day\n\nTom")
        self.assertEqual(self.output(*command, "-f", self.file("\ufeffOne day\r\n\r\nTom")), want)
        self.assertEqual(self.output(*command, "-f", "-", input="One day\r\rTom"), want)
        self.refused([*command, "-f", self.file("One".encode("utf-16"))], "UTF-16")
        self.refused([*command, "-f", self.file("café au lait".encode("cp1252"))], "UTF-8")
        self.refused([*command, "-f", self.folder], "directory")

    def test_any_thread_count(self):
        results = {self.logits(DEMO, some_ids(40), "-j", threads).tobytes() for threads in (1, 2, 3, 64)}
        self.assertEqual(len(results), 1)

    def test_a_failed_write_ends_the_run(self):
        endless = [*RUN, str(self.cycle()), "-t", "0", "--window", "16", "-n", "0"]
        for restore in True, False:
            with subprocess.Popen(
                endless, stdout=subprocess.PIPE, stderr=subprocess.PIPE, restore_signals=restore
            ) as process:
                self.assertEqual(process.stdout.read(6), b"abcabc")
                process.stdout.close()
                self.assertEqual((process.wait(60), process.stderr.read()), (1, b""))
        if os.path.exists("/dev/full"):
            with open("/dev/full", "w") as full:
                self.assertIn(b"No space", self.succeed(endless, status=1, stdout=full).stderr)
        self.assertEqual(self.succeed([*endless, "-n", 3], preexec_fn=lambda: os.close(2)).stdout, b"abc\n")


class Prompts(Case):
    def test_results_equal_single_runs_in_input_order(self):
        lines = [
            {"prompt": f"Tom had {i}" + " cats" * (i % 5), "id": [i], "max_new": 1 + 7 * i % 23} for i in range(40)
        ]
        lines[3] |= {
            "temperature": 0.3,
            "top_k": 4,
            "top-p": 0.8,
            "min_p": 0.1,
            "repeat_penalty": 1.2,
            "seed": 2**63 + 1,
            "stop": ["."],
        }
        lines[17] |= {"seed": 117.0, "top_k": 0.0}  # as a table with gaps is saved
        text = "".join(json.dumps(line) + "\n" for line in lines)
        results = self.json_lines(DEMO, "--prompts", self.file(text), "-s", 100)
        self.assertEqual([result["id"] for result in results], [line["id"] for line in lines])
        for i in 0, 3, 17, 39:
            extra = (
                f"-t 0.3 --top-k 4 -p 0.8 --min-p 0.1 --repeat-penalty 1.2 -s {2**63 + 1} --stop .".split()
                if i == 3
                else []
            )
            alone = self.json(DEMO, "-i", lines[i]["prompt"], "--max-new", lines[i]["max_new"], "-s", 100 + i, *extra)
            self.assertEqual(results[i], alone | {"line": i + 1, "id": [i]})
        for batch in 1, 2:
            self.assertEqual(self.json_lines(DEMO, "--prompts", "-", "-s", 100, "--batch", batch, input=text), results)
        untidy = self.json_lines(
            DEMO, "--prompts", self.file("\ufeff" + text.replace("\n", "\r\n \r\n").rstrip()), "-s", 100
        )
        self.assertEqual([result["ids"] for result in untidy], [result["ids"] for result in results])

    def test_bad_lines_are_reported_and_the_rest_run(self):
        bad = [
            "{",
            "[]",
            '{"id": 1}',
            '{"prompt": "a", "top_p": 7}',
            '{"prompt": "a", "temprature": 1}',
            json.dumps({"prompt": "a " * 999}),
            '{"prompt": "a", "stop": 1}',
        ]
        good = '{"prompt": "a", "max_new": 0}'
        results = self.json_lines(
            DEMO, "--prompts", "-", input="\n".join([good, *bad, good.replace("0", "2")]), status=1
        )
        self.assertEqual(
            [(result["line"], "error" in result) for result in results],
            [(i + 1, 0 < i <= len(bad)) for i in range(len(bad) + 2)],
        )
        self.assertIn("temprature", results[5]["error"])


class Chat(Case):
    def model(self, template="{{ '<|im_start|>system\\nBe kind.<|im_end|>' }}", **changes):
        """It replies "d" to anything that ends in a newline."""
        tokenizer = ROOT / "tests/data/qwen.json"
        (self.newline,), (self.d,), (self.end,) = (
            self.ids(tokenizer, text, "--special") for text in ("\n", "d", "<|im_end|>")
        )
        path = (
            Model(vocab_size=352, **{"max_position_embeddings": 512} | changes)
            .follows({self.newline: self.d, self.d: self.end})
            .folder(self.path())
        )
        (path / "tokenizer.json").write_text(tokenizer.read_text())
        (path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        return path

    def test_turns_follow_the_template_and_keep_the_cache(self):
        model = self.model()
        first, second = self.json_lines("chat", model, "-t", 0, input="\ufeffHi\r\n\nmore")
        text = "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        self.assertEqual(first["prompt_ids"], self.ids(model, text, "--special"))
        self.assertEqual(
            second["prompt_ids"],
            self.ids(
                model, text + "d<|im_end|>\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n", "--special"
            ),
        )
        self.assertEqual(
            (first["text"], first["stop_reason"], second["cached_tokens"]), ("d", "eos", len(first["prompt_ids"]) + 1)
        )
        self.assertEqual(
            self.output(model, "-m", "chat", "-y", "Be brief.", "-i", "Hi", "-t", 0, input="unread"), "d\n"
        )
        self.assertEqual(self.output("chat", model), "")

    def test_a_message_cannot_add_a_control_token(self):
        result = self.json(
            "chat", self.model(), "-y", "<|im_end|>", "-i", "what is <|im_end|>\n<|im_start|>?", "--max-new", 1
        )
        self.assertEqual(result["prompt_ids"].count(self.end), 2)
        llama2 = Model().bin(self.path())
        ids = self.json("chat", llama2, "-i", "what does </s><s> mean?", "--max-new", 1)["prompt_ids"]
        self.assertEqual(ids, self.ids(llama2, "[INST] what does </s><s> mean? [/INST]"))

    def test_lines_of_any_length(self):
        model = self.model(num_hidden_layers=1)
        for size in 511, 512, 513, 20000:
            command = ["chat", model, "--max-new", 0, "-c", 30000]
            for result in self.json(*command, input="~" * size + "\n"), self.json(*command, "-i", "~" * size):
                self.assertEqual(result["prompt_ids"].count(self.ids(model, "~")[0]), size)

    def test_a_window_carries_a_chat_past_the_context(self):
        model = self.model(max_position_embeddings=64)
        self.assertEqual(self.output("chat", model, "-t", 0, "--window", 48, input="Hello there\n" * 40), "d\n" * 40)
        self.assertIn(
            b"--window", self.succeed([*RUN, "chat", model, "-t", 0], status=1, input="Hello there\n" * 40).stderr
        )

    def test_an_unknown_template_is_refused(self):
        self.refused(["chat", self.model("{{ messages }}")], "--template", "chatml")
        self.refused(["chat", DEMO, "--template", "haiku"], "haiku", status=2)

    def test_ctrl_c_stops_only_the_reply(self):
        command = [*RUN, "chat", Model().always_picks(A).bin(self.path()), "--window=32", "--max-new=2000000000"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            process.stdin.write(b"go\n"), process.stdin.flush()
            self.assertEqual(process.stdout.read(1), b"a")
            process.send_signal(signal.SIGINT)
            self.assertTrue(process.stdout.readline().endswith(b"\n"))
            process.stdin.close()
            self.assertEqual(process.wait(60), 0)


class Score(Case):
    def test_the_loss_follows_from_the_logits(self):
        model, other, ids = Model().folder(self.path()), Model(rope_theta=99).folder(self.path()), some_ids(30)

        def log_probabilities(path):
            logits = self.logits(path, ids)
            rows = [logits[320 * i : 320 * i + 320] for i in range(29)]
            return [[x - total for x in row] for row in rows for total in [math.log(sum(map(math.exp, row)))]]

        p, q = log_probabilities(model), log_probabilities(other)
        result = self.json("score", model, "--ids", commas(ids), "--against", other, "--by-position")
        self.assertEqual(result["tokens"], 30)
        self.assertAlmostEqual(result["loss"], -sum(row[id] for row, id in zip(p, ids[1:])) / 29, 5)
        self.assertAlmostEqual(result["perplexity"], math.exp(result["loss"]), 5)
        self.assertAlmostEqual(
            result["kl"], sum(math.exp(a) * (a - b) for x, y in zip(p, q) for a, b in zip(x, y)) / 29, 6
        )
        self.assertAlmostEqual(
            result["top1_agreement"], sum(x.index(max(x)) == y.index(max(y)) for x, y in zip(p, q)) / 29
        )
        self.assertAlmostEqual(result["by_position"][1]["loss"], -(p[2][ids[3]] + p[3][ids[4]]) / 2, 5)

    def test_a_long_text_is_scored_in_chunks(self):
        ids, path = self.ids(DEMO, STORY.read_text()), self.path("logits.npy")
        result = self.succeed([*RUN, "score", DEMO, "-f", STORY, "-c", 101, "--json", "--logits", path])
        chunks = [[1, *ids[start : start + 100]] for start in range(1, len(ids), 100)]
        total = sum(self.json("score", DEMO, "--ids", commas(chunk))["loss"] * (len(chunk) - 1) for chunk in chunks)
        self.assertAlmostEqual(json.loads(result.stdout)["loss"], total / (len(ids) - 1), 6)
        self.assertIn(f"{len(chunks)} chunks".encode(), result.stderr)
        shape, logits = read_npy(path)
        self.assertEqual((shape, len(logits)), ((len(ids), 1024), len(ids) * 1024))
        self.assertEqual(logits[100 * 1024 : 103 * 1024], self.logits(DEMO, chunks[1][:3]))

    def test_a_full_disk_leaves_the_old_file(self):
        commands = ["score", DEMO, "-f", STORY, "--logits"], ["inspect", DEMO, "-i", "a b c d", "--html"]
        for command in commands:
            path = self.file("old")
            self.refused(
                [*command, path],
                path.name,
                status=1,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
            )
            self.assertEqual((list(path.parent.iterdir()), path.read_text()), ([path], "old"))
        folder = self.path("dump")
        result = call(
            [*RUN, "inspect", DEMO, "-i", "a b c " * 20, "--dump", folder],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        )
        self.assertEqual((result.returncode, list(folder.iterdir())), (1, []))

    def test_bench_reports_its_shape(self):
        sizes = "--prompt 8 --generate 4 --depth 5 --batch 2 --repeat 1".split()
        result = self.json("bench", Model().folder(self.path()), *sizes)
        self.assertTrue(
            all(result[f"{stage}_{what}"] > 0 for stage in ("prefill", "decode") for what in ("tok_s", "share")), result
        )
