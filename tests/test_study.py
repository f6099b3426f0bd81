"""check, diagnose, vectors and inspect."""

import json
import math
import random
import re
import shlex
from functools import partial
from itertools import chain

from tests.cases import CASES, model_for
from tests.models import Model, some_ids
from tests.support import (
    DEMO,
    OUTSIDE,
    ROOT,
    RUN,
    STORY,
    Case,
    commas,
    needs_outside_data,
    read_npy,
    relative_error,
    write_npy,
)


class Check(Case):
    def test_every_family_and_variant_passes(self):
        for name in CASES:
            result = self.json("check", model_for(name).folder(self.path(), "f16"))
            self.assertTrue(result["passed"], name)
            skipped = [check["name"] for check in result["checks"] if check["error"] is None]
            self.assertEqual(skipped, ["shift"] if name == "dynamic" else [], name)

    def test_every_fault_is_caught(self):
        for model in DEMO, model_for("gemma3-nested").folder(self.path()):
            caught = {
                fault["fault"]: fault["caught_by"] for fault in self.json("check", model, "--self-test")["faults"]
            }
            self.assertEqual(len(caught), 10)
            self.assertTrue(all(caught.values()), caught)
            self.assertEqual(caught["cached positions off by one"], ["cached", "chunked"])
            self.assertIn("shift", caught["k not rotated"])
            self.assertNotIn("shift", caught["wrong theta"])  # which is why the ranking exists

    def test_the_ranking_finds_wrong_settings(self):
        def rank(*arguments):
            result = self.json("check", DEMO, *arguments)
            return result["verdict"], result["ranking"][0]["options"]

        stories = "".join(self.output(DEMO, "-t", 0.8, "-s", seed) for seed in range(1, 9))  # of several contexts
        self.assertEqual(rank("-i", stories)[0], "confirmed")
        self.assertEqual(rank("-f", STORY, "--rope-pairing", "halves"), ("beaten", "--rope-pairing adjacent"))
        self.assertEqual(rank("-f", STORY, "--rope-theta", "1e6"), ("beaten", "--rope-theta 10000"))
        self.assertEqual(rank("-f", STORY, "-c", 256, "--rope-scaling", "linear:8"), ("beaten", "--rope-scaling none"))
        self.assertEqual(rank("-i", "Once upon a time")[0], "inconclusive")
        self.assertIn(b"warning", self.succeed([*RUN, "check", DEMO, "-f", STORY, "--rope-pairing", "halves"]).stderr)

    @needs_outside_data
    def test_the_ranking_on_stories260k(self):
        model = [OUTSIDE / "stories260K/stories260K.bin", "-z", OUTSIDE / "stories260K/tok512.bin", "-f", STORY]
        self.assertEqual(self.json("check", *model)["verdict"], "confirmed")
        self.assertEqual(
            self.json("check", *model, "--rope-theta", "1e5")["ranking"][0]["options"], "--rope-theta 10000"
        )


class BundledModel(Case):
    def loss(self, *arguments):
        return self.json("score", DEMO, "-f", STORY, *arguments)["loss"]

    def test_it_depends_on_rope(self):
        loss = partial(self.loss, "--window", 256)  # the story is longer than the context
        right = loss()
        self.assertLess(DEMO.stat().st_size, 3e6)
        self.assertGreater(loss("--rope-pairing", "halves"), right + 1)
        for theta in 1e3, 1e5:
            self.assertGreater(loss("--rope-theta", theta), right + 0.05)
        self.assertAlmostEqual(loss("--rope-offset", 10**6), right, 2)

    def test_a_window_beats_running_off_the_end(self):
        self.assertLess(self.loss("--window", 256), self.loss("-c", 999) - 0.05)

    def test_it_has_a_previous_token_head(self):
        self.assertGreater(
            max(head["previous"] for head in self.json("inspect", DEMO, "-f", STORY, "-c", 999)["heads"]), 0.5
        )

    def test_the_manual_shows_what_commands_print(self):
        """In a `console` block, each line under a command is in its output, to within the kernels' rounding."""
        number, count = r"(?<![\w.])[-+]?\d+(?:\.\d+e?|e)[-+]?\d*", 0

        def is_alike(got, want):
            shapes = [re.sub(number, "#", re.sub("[▁-█]+", "", line)).replace("|", "").split() for line in (got, want)]
            pairs = zip(*(map(float, re.findall(number, line)) for line in (got, want)))
            return shapes[0] == shapes[1] and all(math.isclose(a, b, rel_tol=0.01, abs_tol=0.011) for a, b in pairs)

        for page in (ROOT / "docs").glob("*.md"):
            for want in "".join(re.findall(r"```console\n(.*?)```", page.read_text(), re.S)).splitlines():
                if want.startswith("$ ./run "):
                    arguments = shlex.split(want.replace("/tmp/", f"'{self.folder}'/"))[2:]
                    status = int(arguments[0] == "diagnose")  # its example is a faulty port
                    lines, count = self.output(*arguments, status=status, cwd=ROOT).splitlines(), count + 1
                elif want not in ("", "..."):
                    self.assertTrue(any(is_alike(line, want) for line in lines), f"{page.name}: {want}")
        self.assertGreater(count, 8)


class Diagnose(Case):
    def dumps(
        self,
        pairing="halves",
        theta=1e4,
        dims=16,
        first=0,
        direction=1,
        factor=1,
        amplitude=1,
        type="<f4",
        shape=(40, 3, 16),
        transposed=False,
    ):
        rng, (positions, heads, size) = random.Random(1), shape
        before = [[[rng.gauss(0, 1) for _ in range(size)] for _ in range(heads)] for _ in range(positions)]
        after = [[list(head) for head in row] for row in before]
        for position, row in enumerate(after, first):
            for head in row:
                for i in range(dims // 2):
                    x, y = (i, i + dims // 2) if pairing == "halves" else (2 * i, 2 * i + 1)
                    angle = direction * position * theta ** (-2 * i / dims) / factor
                    z = complex(head[x], head[y]) * complex(math.cos(angle), math.sin(angle)) * amplitude
                    head[x], head[y] = z.real, z.imag
        arrays = [list(zip(*array)) if transposed else array for array in (before, after)]
        shape = (1, heads, positions, size) if transposed else shape
        return [
            write_npy(self.path("q.npy"), shape, [x for row in array for head in row for x in head], type)
            for array in arrays
        ]

    def test_it_recovers_the_settings(self):
        for type in "<f8", "<f4", ">f4", "<f2":
            result = self.json("diagnose", *self.dumps("adjacent", 500, 12, 37, -1, 4, 1.25, type))
            want = {
                "is_rotation": True,
                "pairing": "adjacent",
                "direction": -1,
                "rotated_dims": 12,
                "theta": 500,
                "position_offset": 37,
                "amplitude": 1.25,
            }
            self.assertEqual({key: result[key] for key in want}, want)
            self.assertEqual((result["scaling"], result["findings"]), ({"type": "linear", "factor": 4}, []))

    def test_it_compares_with_a_model(self):
        model = Model(head_dim=16).folder(self.path())
        self.assertIn(
            "what the model needs",
            self.output("diagnose", *self.dumps(first=9), "--model", model, "--first-position", 9),
        )
        for mistake, words in [
            ({"pairing": "adjacent"}, "you rotate pairs (0,1), (2,3)...; this model needs (0,8), (1,9)..."),
            ({"theta": 1e5}, "theta is 100000"),
            ({"direction": -1}, "clockwise"),
            ({"dims": 8}, "rotate 8 dimensions"),
            ({"first": 1}, "position 1"),
            ({"factor": 2}, "scaling is linear"),
            ({"amplitude": 1.1}, "amplitude of 1.1"),
            ({"factor": 180 / math.pi}, "degrees"),
            ({"dims": 0}, "nothing was rotated"),
        ]:
            self.assertIn(words, self.output("diagnose", *self.dumps(**mistake), "--model", model, status=1))
        self.output(
            "diagnose", *self.dumps("adjacent"), "--model", Model(head_dim=16).gguf(self.path())
        )  # whose rows are permuted

    def test_it_says_what_it_cannot_tell(self):
        files = self.dumps(transposed=True)
        self.assertIn("--layout batch,heads,positions,dim", self.json("diagnose", *files)["findings"][0])
        self.assertEqual(self.json("diagnose", *files, "--layout", "batch,heads,positions,dim")["theta"], 1e4)
        one = self.json("diagnose", *self.dumps(first=5, shape=(2, 3, 16)))
        self.assertEqual((one["pairing"], one["theta"], one["position_offset"]), ("halves", None, None))
        before, _ = self.dumps()
        noise = write_npy(self.path(), (40, 3, 16), [math.sin(i * i) for i in range(1920)])
        self.assertFalse(self.json("diagnose", before, noise)["is_rotation"])
        self.refused(["diagnose", before, files[0]], "shape")
        self.refused(["diagnose", before, write_npy(self.path(), (1,), [1], "<i4")], "i4")
        self.refused(["diagnose", before, self.file(before.read_bytes()[:-1])], "cut short")

    def test_the_conformance_kit_diagnoses_as_itself(self):
        kit = self.path("kit")
        self.output("vectors", kit)
        cases = json.loads((kit / "cases.json").read_text())["cases"]
        self.assertEqual(len(cases), 42)
        for case in cases:
            found = self.json("diagnose", kit / "input.npy", kit / case["answer"])
            scaling = {"dynamic": "default", "longrope": "per_pair"}.get(case["scaling"], case["scaling"])
            self.assertEqual(
                (found["pairing"], found["position_offset"], found["scaling"]["type"]),
                (case["pairing"], case["first_position"], scaling),
                case["answer"],
            )
            self.assertLess(relative_error(found["frequencies"], case["frequencies"]), 1e-12)


class Inspect(Case):
    def test_views_agree_with_each_other(self):
        ids, folder = [*some_ids(70), *some_ids(70)], self.path("dump")
        for name in "phi3-longrope", "gemma3-nested", "smollm3-sliding":
            command = ["inspect", model_for(name).folder(self.path()), "--ids", commas(ids), "-c", 200]
            heads = self.json(*command, "--dump", folder)["heads"]
            for layer in 0, 1:
                shape, attention = read_npy(folder / f"layer{layer}.attention.npy")
                self.assertEqual(shape, (6, 140, 140))
                rows = [attention[(4 * 140 + i) * 140 :][:140] for i in range(140)]
                one = [*command, "--layer", layer, "--head", 4]
                self.assertLess(relative_error([*chain(*self.json(*one)["attention"])], [*chain(*rows)]), 1e-12)

                repeats = [[j + 1 for j in range(i) if ids[j] == ids[i]] for i in range(140)]
                for key, values in {
                    "previous": [rows[i][i - 1] for i in range(1, 140)],
                    "first": [row[0] for row in rows[1:]],
                    "induction": [sum(row[j] for j in after) for row, after in zip(rows, repeats) if after],
                    "distance": [sum(w * (i - j) for j, w in enumerate(rows[i])) for i in range(1, 140)],
                    "entropy": [-sum(w * math.log(w) for w in row if w) for row in rows[1:]],
                }.items():
                    self.assertAlmostEqual(heads[6 * layer + 4][key], sum(values) / len(values), delta=1e-4)

                explained = self.json(*one, "--explain", "135,131")
                (_, q), (_, k) = (read_npy(folder / f"layer{layer}.{x}_rotated.npy") for x in "qk")
                self.assertAlmostEqual(
                    explained["score"],
                    sum(a * b for a, b in zip(q[(135 * 6 + 4) * 20 :][:20], k[(131 * 2 + 1) * 20 :])),
                    4,
                )
                self.assertAlmostEqual(explained["score"], sum(pair["contribution"] for pair in explained["pairs"]), 4)
                self.assertAlmostEqual(explained["weight"], rows[135][131], 6)

    def test_a_dump_can_be_narrowed_and_diagnosed(self):
        folder = self.path("dump")
        self.output(
            "inspect", DEMO, "-i", "Tom had a red kite and a big dog.", "--dump", folder, "--layer", 2, "--head", 3
        )
        settings = json.loads((folder / "settings.json").read_text())
        self.assertEqual((len(list(folder.iterdir())), settings["first_kv_head"]), (6, 1))
        self.assertEqual(read_npy(folder / "layer2.k.npy")[0], (len(settings["tokens"]), 1, 32))
        self.assertTrue(
            self.json("diagnose", folder / "layer2.q.npy", folder / "layer2.q_rotated.npy", "--model", DEMO)[
                "matches_model"
            ]
        )

    def test_tokens_stay_text(self):
        command = ["inspect", DEMO, "-i", "a\x1b[2J\x07 世界 🧭 </script> \u202e", "--layer", 0, "--head", 0]
        for view in [], ["--log", "--hide-first"], ["--explain", "3,2"]:
            text = self.output(*command, *view)
            self.assertIn("\\x1B", text)
            self.assertFalse(re.search("[\0-\t\v-\x1f\x7f\u202e]", text))
        self.assertIn(
            "tokens a cell", self.output("inspect", DEMO, "--ids", commas(some_ids(250)), "--layer", 0, "--head", 0)
        )

    def test_what_is_out_of_range(self):
        command = ["inspect", DEMO, "-i", "a b c"]
        for line in (
            "--layer 6",
            "--head 4",
            "--explain 1,0",
            "--layer 0 --head 0 --explain 1,2",
            "--layer 0 --head 0 --explain 9,0",
        ):
            self.refused([*command, *line.split()], status=2)
        self.refused(
            ["inspect", DEMO, "--ids", commas(some_ids(600)), "-c", 600, "--html", self.path()], "shorten", "--layer"
        )
        for line in "--silence 6.0", "--silence 1", "--freeze-pairs 3-16", "--freeze-pairs 4-2":
            self.refused(["score", *command[1:], *line.split()], status=2)

    def test_experiments_equal_the_models_that_they_stand_for(self):
        model, ids = Model(), some_ids(30)
        path = model.folder(self.path())
        frozen = model.gguf(self.path(), vectors={"rope_freqs.weight": [1, 1e30, 1e30, 1]})
        self.assertLess(relative_error(self.logits(path, ids, "--freeze-pairs", "1-2"), self.logits(frozen, ids)), 1e-5)
        name = "model.layers.1.self_attn.o_proj.weight"
        model.weights[name] = [0 if i % 64 // 8 in (3, 5) else x for i, x in enumerate(model.weights[name])]
        self.assertEqual(self.logits(path, ids, "--silence", "1.3,1.5"), self.logits(model.folder(self.path()), ids))
        self.assertEqual(
            self.json("score", path, "--ids", commas(ids), "--silence", "1.3")["other_loss"],
            self.json("score", path, "--ids", commas(ids))["loss"],
        )
