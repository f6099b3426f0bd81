"""The library as others link it, the use of memory, and the direction of calls."""

import os
import re
import resource
import shlex
import struct
import sys
import unittest

from tests.models import Model, some_ids, write_gguf
from tests.support import DEMO, ROOT, RUN, Case, call, commas, needs_plain_build

CC = shlex.split(os.environ.get("CC", "cc"))
on_linux = unittest.skipUnless(sys.platform == "linux", "it needs Linux's limits and nm")

FLOORS = [
    ["model.h", "rope.h"],
    ["base/", "kernels/", "rope.c"],
    ["formats/", "text/", "sampler.c"],
    "engine.h model.c session.c cache.c tables.c forward.c project.c attention.c measure.c tokenizer.c".split(),
    ["commands/", "study/"],
    ["run.c"],
]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for glob in ("", "base/", "kernels/", "formats/", "text/", "commands/", "study/")
    for path in ROOT.glob(glob + "*.[ch]")
}


def floor_of(name):
    (floor,) = [i for i, prefixes in enumerate(FLOORS) if name.startswith(tuple(prefixes))]
    return floor


def cap_memory(mebibytes):
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))


class Structure(Case):
    def test_calls_go_down(self):
        for name, text in SOURCES.items():
            for header in re.findall(r'#include "(.*\.h)"', text):
                self.assertLessEqual(floor_of(header), floor_of(name), (name, header))
                if floor_of(name) >= 4:  # commands reach the engine through its public headers alone
                    self.assertTrue(floor_of(header) in (0, 4) or header.startswith("base/"), (name, header))

    def test_intrinsics_and_openmp_keep_to_their_places(self):
        for name, text in SOURCES.items():
            self.assertTrue(
                name.startswith("kernels/vec_") or not re.search(r"\b_mm\d*_|intrin\.h|arm_neon", text), name
            )
            self.assertTrue(name == "base/team.c" or not re.search(r"\bomp\b|\bomp_", text), name)

    def test_rope_can_be_taken_alone(self):
        for name in "rope.c", "rope.h":
            (self.folder / name).write_text(SOURCES[name])
        self.succeed([*CC, "-std=c99", "-pedantic-errors", "-c", "rope.c"], cwd=self.folder)

    def test_fast_math_is_refused(self):
        self.assertIn(b"-ffast-math", call([*CC, "-ffast-math", "-I", ROOT, "-E", ROOT / "kernels/kernels.c"]).stderr)

    @on_linux
    @needs_plain_build
    def test_the_library_exports_its_api_and_never_prints_or_exits(self):
        def symbols(*options):
            return {
                line.split()[-1]
                for line in self.succeed(["nm", *options, ROOT / "libphasor.a"]).stdout.decode().splitlines()
                if " " in line and line[-1] != ":"
            }

        declared = set(re.findall(r"\b(ph_\w+)\(", SOURCES["model.h"] + SOURCES["rope.h"])) - {"ph_observer"}
        self.assertEqual(symbols("-g", "--defined-only"), declared)
        banned = "stdout stderr printf __printf_chk puts putchar perror write exit _exit abort __assert_fail"
        self.assertEqual(symbols("-u") & set(banned.split()), set())


@on_linux
@needs_plain_build
class Memory(Case):
    def test_absurd_sizes_are_refused_at_once(self):
        folder = Model().folder(self.path())
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", 2**32 - 1) + b"{}")
        gguf = write_gguf(self.path(), {"general.architecture": "llama", "a": [1]}, {}).read_bytes()
        models = [
            struct.pack("<7i", 2**18, 2**18, 1024, 1024, 1024, 2**22, 2**30),
            b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60),
            gguf.replace(struct.pack("<IIQ", 9, 4, 1), struct.pack("<IIQ", 9, 8, 2**62)),
        ]
        for path in [folder, *map(self.file, models)]:
            self.refused(["info", path], path.name, status=1, preexec_fn=cap_memory(48))
        for content in (
            struct.pack("<IfI", 9, 0, 2**31),
            b"\n\xff\xff\xff\xff\x7f",
            '{"model": {"type": "BPE", "vocab": {"a": 4000000000}}}',
        ):
            self.refused(["tokenize", self.file(content), "-i", "a"], "input", status=1, preexec_fn=cap_memory(48))

    def test_a_claimed_length_costs_nothing(self):
        model = Model(max_position_embeddings=2**30).folder(self.path())
        self.output(model, "-j", 1, "--max-new", 9, preexec_fn=cap_memory(48))

    def test_a_window_runs_in_constant_memory(self):
        model = Model(num_hidden_layers=1).always_picks(300).folder(self.path())
        command = [*RUN, model, "-j", 1, "-t", 0, "--max-new", 200000, "--no-echo"]
        self.assertEqual(len(self.succeed([*command, "--window", 32], preexec_fn=cap_memory(16)).stdout), 200001)

    def test_many_prompts_run_in_bounded_memory(self):
        lines = ('{"prompt": "a", "max_new": 1, "id": "%s"}\n' % ("x" * 10000)) * 4000
        self.assertEqual(
            self.output(DEMO, "-j", 1, "--prompts", "-", input=lines, preexec_fn=cap_memory(40)).count("\n"), 4000
        )

    def test_scoring_never_holds_all_logits(self):
        """Together they would be 10 GB, with indices past 2^31."""
        shape = {
            "hidden_size": 8,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "num_hidden_layers": 1,
            "tie_word_embeddings": True,
        }
        model = Model(vocab_size=151936, max_position_embeddings=16384, **shape).folder(self.path())
        result = self.json("score", model, "--ids", commas(some_ids(16384, 151936)), preexec_fn=cap_memory(400))
        self.assertEqual((result["predicted"], result["chunks"]), (16383, 1))
