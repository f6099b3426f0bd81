"""Times Phasor against other engines, interleaved, on the same files and cores, and prints Markdown.

Each peer is the `bin` folder of a build for this machine. Its best settings are found cell by cell,
and the ratio is to the fastest peer. bench/make_models.py writes the models.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from tests.texts import hard_strings

RUN = Path(__file__).parent.parent / "run"
Timer = Callable[[], float]  # runs something once, and returns its rate
TEXT = "\n".join(topics[name] for name in sorted(topics))


@dataclass
class Cell:
    name: str
    prompt: int = 0
    generate: int = 0
    depth: int = 0
    batch: int = 1


CELLS = [
    Cell("prefill 8", prompt=8),
    Cell("prefill 32", prompt=32),
    Cell("prefill 512", prompt=512),
    Cell("prefill 4096", prompt=4096),
    Cell("decode", generate=64),
    Cell("decode at 4096", generate=32, depth=4096),
    Cell("16 sequences", generate=16, batch=16),
]


def output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return (result.stdout + result.stderr).decode(errors="replace")


def seconds_and_mebibytes(*command: object) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile("r") as peak:  # our own memory would count towards a direct child's
        start = time.perf_counter()
        subprocess.run(
            ["time", "-f%M", "-o", peak.name, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - start, int(peak.read()) / 1024


def per_second(*command: object) -> float:
    return 1 / seconds_and_mebibytes(*command)[0]


def number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])


@dataclass
class Race:
    args: argparse.Namespace

    def medians(self, timers: dict[str, Timer]) -> dict[str, float]:
        """Rounds of everyone in turn. Those well behind the leading peer drop out, as does a slow cell's last round."""
        rates: dict[str, list[float]] = {name: [] for name in timers}
        start = time.monotonic()
        for _ in range(self.args.rounds):
            for name, timer in timers.items():
                rates[name].append(timer())
            result = {name: statistics.median(rates[name]) for name in timers}
            ours, *peers = result
            timers = {
                name: timers[name]
                for name in [ours, *sorted(peers, key=lambda name: -result[name])[:2]]
                if name == ours or result[name] > 0.85 * max(map(result.__getitem__, peers))
            }
            if time.monotonic() - start > self.args.budget:
                break
        return result

    def report(
        self, model: str, cell: str, ours: Timer, peers: dict[str, Timer], note: Callable[[], str] = str
    ) -> None:
        rates = self.medians({"Phasor": ours} | peers)
        rate, best = rates.pop("Phasor"), max(rates, key=rates.__getitem__)
        print(
            f"| {model} | {cell} | {rate:,.1f} | {rates[best]:,.1f} | {best} | {rate / rates[best]:.2f} | {note()} |",
            flush=True,
        )

    def llama(self, folder: Path, model: Path, cell: Cell, repeat: int, attention: int, repack: int) -> float:
        common = ["-m", model, "-t", self.args.threads]
        if cell.batch > 1:
            sizes = [
                "-c",
                2048,
                "-npp",
                1,
                "-ntg",
                cell.generate,
                "-npl",
                f"{cell.batch},{cell.batch}",
            ]  # the first warms up
            table = output(
                folder / "llama-batched-bench", *common, *sizes, "-fa", "on" if attention else "off", *["-rtr"] * repack
            )
            return number(rf"\|\s+{cell.batch} \|(?:[^|\n]*\|){{4}}\s*([\d.]+)", table)
        at_depth = (
            ["-n", 0, "-gp", f"{cell.depth},{cell.generate}"]
            if folder != self.args.llama_cpp
            else ["-n", cell.generate, "-d", cell.depth]
        )
        sizes = ["-p", cell.prompt, *(at_depth if cell.depth else ["-n", cell.generate])]
        text = output(
            folder / "llama-bench", *common, *sizes, "-r", repeat, "-fa", attention, *["-rtr", 1] * repack, "-o", "json"
        )
        return statistics.median(json.loads(re.findall(r'"samples_ts": (\[.*?\])', text)[-1]))

    def llama2c(self, model: Path, cell: Cell) -> float:
        return number(
            r"tok/s: ([\d.]+)",
            output(self.args.llama2c, model, "-z", model.with_name("tokenizer.bin"), "-t", 0, "-n", 4 * cell.generate),
        )

    def engine_cells(self, model: Path, cells: list[Cell], peers: dict[str, Path], *options: str) -> None:
        info = json.loads(output(RUN, "info", model, "--json"))
        for cell in cells:
            if max(cell.prompt, cell.depth) > info["length"]:
                cell = Cell(
                    cell.name.replace("4096", str(info["length"])),
                    min(cell.prompt, info["length"]),
                    cell.generate,
                    min(cell.depth, info["length"] - cell.generate),
                )
            work = info["parameters"] * (cell.prompt + cell.depth + 12 * cell.generate + 12)
            repeat, stage, shares = max(1, min(25, int(1e11 / work))), "prefill" if cell.prompt else "decode", []

            def ours(
                cell: Cell = cell, repeat: int = repeat, stage: str = stage, shares: list[float] = shares
            ) -> float:
                sizes = [f"--{key}={getattr(cell, key)}" for key in ("prompt", "generate", "depth", "batch")]
                result = json.loads(
                    output(RUN, "bench", model, "-j", self.args.threads, *sizes, "--repeat", repeat, "--json", *options)
                )
                shares.append(result[f"{stage}_share"])
                return float(result[f"{stage}_tok_s"])

            timers: dict[str, Timer] = {}
            for name, folder in peers.items():
                for attention, repack in (1, 0), (0, 0), (1, 1), (0, 1):
                    is_long = max(cell.prompt, cell.depth) > 1024  # where only flash attention is in the running
                    if (attention or not is_long) and (
                        not repack or (folder != self.args.llama_cpp and "f32" not in info["types"])
                    ):
                        timers[f"{name} -fa {attention}" + " -rtr 1" * repack] = partial(
                            self.llama, folder, model, cell, repeat, attention, repack
                        )
            original = model.with_name(model.stem.removesuffix("-F32")) / "model.bin"
            if self.args.llama2c and cell.name == "decode" and original.exists():
                timers["llama2.c"] = partial(self.llama2c, original, cell)
            self.report(
                " ".join([model.stem, *options]),
                cell.name,
                ours,
                timers,
                partial(lambda s: f"{statistics.median(s):.0%}", shares),
            )

    def generating(self, model: Path) -> None:
        command = [RUN, model, "-j", self.args.threads, "-s", 1, "--no-draft", "--max-new"]

        def as_users_run_it() -> float:
            times = [number(r"in ([\d.]+) s", output(*command, count, "-i", "Once upon a time")) for count in (1, 129)]
            return 128 / (times[1] - times[0])

        self.report(
            model.stem,
            "`generate`",
            as_users_run_it,
            {
                "our `bench`": lambda: number(
                    r"([\d.]+) tok/s", output(RUN, "bench", model, "-j", self.args.threads, "--prompt=0", "--repeat=1")
                )
            },
        )

    def starting(self, model: Path, their_model: Path) -> None:
        ours = [RUN, model, "-j", self.args.threads, "-i", "Hello", "--max-new", 1]
        peers: dict[str, Timer] = {}
        for name, program in (
            ("ik_llama.cpp", self.args.ik and self.args.ik / "llama-cli"),
            ("llama.cpp", self.args.llama_completion),
        ):
            if program:
                peers[name] = partial(
                    per_second,
                    program,
                    "-m",
                    their_model,
                    "-t",
                    self.args.threads,
                    "-p",
                    "Hello",
                    "-n",
                    1,
                    "-c",
                    512,
                    "--no-warmup",
                    *["-no-cnv"] * (name == "llama.cpp"),
                )
        size = sum(path.stat().st_size for path in (model.glob("*.safetensors") if model.is_dir() else [model])) / 2**20
        self.report(
            model.stem,
            "starts a second",
            partial(per_second, *ours),
            peers,
            lambda: f"peak memory: file {seconds_and_mebibytes(*ours)[1] - size:+.0f} MiB",
        )

    def scoring(self, model: Path, peers: dict[str, Path]) -> None:
        with tempfile.NamedTemporaryFile("w") as text:
            ids = output(RUN, "tokenize", model, "-i", TEXT[:40000]).split()
            text.write(output(RUN, "tokenize", model, "--decode", "--ids", ",".join(ids[:4100])))
            text.flush()
            theirs = [
                "-m",
                model,
                "-f",
                text.name,
                "-c",
                2048,
                "-t",
                self.args.threads,
                "--no-warmup",
            ]  # it wants two chunks
            timers: dict[str, Timer] = {
                name: partial(lambda f: 4096 * per_second(f / "llama-perplexity", *theirs), folder)
                for name, folder in peers.items()
            }
            self.report(
                model.stem,
                "`score`",
                lambda: 4096 * per_second(RUN, "score", model, "-f", text.name, "-c", 2048, "-j", self.args.threads),
                timers,
            )

    def tokenizing(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        lines = (TEXT + "".join(hard_strings(12000))).encode().decode() * 20
        mixed = lines.encode()[: 10**7].decode(errors="ignore")

        def theirs() -> float:
            start = time.perf_counter()
            Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch_fast(
                [mixed[i : i + 9999] for i in range(0, len(mixed), 9999)]
            )
            return 10 / (time.perf_counter() - start)

        with tempfile.NamedTemporaryFile() as text:
            text.write(mixed.encode())
            text.flush()
            self.report(
                folder.name,
                "`tokenize`, MB/s",
                lambda: 10 * per_second(RUN, "tokenize", folder, "-f", text.name),
                {"tokenizers": theirs},
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", help="GGUF files")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's bin folder")
    parser.add_argument("--ik-avx2", type=Path, help="the same, built for AVX2: times --isa avx2 instead")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's bin folder")
    parser.add_argument("--llama2c", type=Path, help="llama2.c's run program")
    parser.add_argument("--llama-completion", type=Path, help="llama.cpp's program of that name, for start-up")
    parser.add_argument(
        "--commands",
        type=Path,
        metavar="FOLDER",
        help="time whole commands instead; the first model's Hugging Face folder",
    )
    parser.add_argument("--cells", default="", help="a regular expression for the cells' names")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=60, help="seconds after which a cell starts no new round")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": str(args.threads), "TOKENIZERS_PARALLELISM": "false"}
    peers = {
        name: folder
        for name, folder in (("ik_llama.cpp", args.ik_avx2 or args.ik), ("llama.cpp", args.llama_cpp))
        if folder
    }
    if not peers:
        sys.exit("name a peer with --ik, --ik-avx2 or --llama-cpp")

    race = Race(args)
    print("| Model | Cell | Phasor | Peer | Which | Ratio | Share of the ceiling |\n|---|---|--:|--:|---|--:|--:|")
    if args.commands:
        for model in args.commands, args.models[0]:
            race.starting(model, args.models[0])
        race.tokenizing(args.commands)
        race.scoring(args.models[0], peers)
    for model in args.models:
        if args.commands:
            race.generating(model)
        else:
            race.engine_cells(
                model,
                [cell for cell in CELLS if re.search(args.cells, cell.name)],
                peers,
                *["--isa", "avx2"] * bool(args.ik_avx2),
            )


if __name__ == "__main__":
    main()
