"""Running the program, and reading what it writes."""

import ast
import json
import os
import shlex
import struct
import subprocess
import tempfile
import unittest
from array import array
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("PHASOR_BUILD", "build")
EMULATOR = shlex.split(os.environ.get("PHASOR_EMULATOR", ""))  # such as qemu-aarch64
RUN = [*EMULATOR, str(ROOT / os.environ.get("PHASOR_RUN", "run"))]
DEMO = ROOT / "models" / "tales.gguf"
STORY = ROOT / "examples" / "story.txt"
OUTSIDE = ROOT.parent / "shared" / "data"

needs_outside_data = unittest.skipUnless(OUTSIDE.is_dir(), "the outside data is not here")
needs_plain_build = unittest.skipIf(BUILD.name != "build", "sanitizers and emulators change memory use and symbols")


def call(command, input=b"", **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 600} | options
    return subprocess.run(
        [word if isinstance(word, bytes) else str(word) for word in command],
        input=input.encode() if isinstance(input, str) else input,
        **options,
    )


def commas(ids):
    return ",".join(map(str, ids))


def read_npy(path):
    """Returns the shape, and the numbers in one flat array."""
    data = Path(path).read_bytes()
    start = 10 + struct.unpack_from("<H", data, 8)[0]
    header = ast.literal_eval(data[10:start].decode())
    return header["shape"], array({"<f4": "f", "<f8": "d"}[header["descr"]], data[start:])


def write_npy(path, shape, values, type="<f4", fortran=False):
    header = repr({"descr": type, "fortran_order": fortran, "shape": tuple(shape)}).encode() + b"\n"
    code = {"f2": "e", "f4": "f", "f8": "d", "i4": "i"}[type[1:]]
    Path(path).write_bytes(
        b"\x93NUMPY\1\0"
        + struct.pack("<H", len(header))
        + header
        + struct.pack(f"{type[0]}{len(values)}{code}", *values)
    )
    return path


def relative_error(got, want):
    return max(abs(a - b) for a, b in zip(got, want, strict=True)) / max(map(abs, want))


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enter(tempfile.TemporaryDirectory(prefix="phasor test ")))
        self.n_paths = 0

    def enter(self, context):
        self.addCleanup(context.__exit__, None, None, None)
        return context.__enter__()

    def path(self, name="model"):
        """A path in a fresh folder."""
        self.n_paths += 1
        (self.folder / str(self.n_paths)).mkdir()
        return self.folder / str(self.n_paths) / name

    def file(self, content, name="input"):
        path = self.path(name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def succeed(self, command, status=0, **options):
        result = call(command, **options)
        self.assertEqual(result.returncode, status, f"{command}\n{result.stderr.decode(errors='replace')}")
        return result

    def output(self, *arguments, **options):
        return self.succeed([*RUN, *arguments], **options).stdout.decode()

    def json(self, *arguments, **options):
        return json.loads(self.output(*arguments, "--json", **options))

    def json_lines(self, *arguments, **options):
        return [json.loads(line) for line in self.output(*arguments, "--json", **options).split("\n")[:-1]]

    def ids(self, tokenizer, text, *arguments):
        return [int(word) for word in self.output("tokenize", tokenizer, "-f", "-", *arguments, input=text).split()]

    def logits(self, model, ids, *arguments):
        path = self.folder / "logits.npy"
        self.output("score", model, "--ids", commas(ids), "--logits", path, "-c", len(ids) + 1, *arguments)
        return read_npy(path)[1]

    def refused(self, arguments, *words, status=None, **options):
        """A non-zero status, no signal, no output, and one line that has all the words."""
        result = call([*RUN, *arguments], **options)
        message = result.stderr.decode()
        self.assertIn(result.returncode, [status] if status else [1, 2], f"{arguments}\n{message}")
        self.assertEqual((result.stdout, message.count("\n")), (b"", 1), message)
        for word in words:
            self.assertIn(str(word), message)
