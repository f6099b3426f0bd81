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
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from tests.texts import hard_strings, real_text

RUN = Path(__file__).parent.parent / "run"
Timer = Callable[[], float]  # runs something once, and returns its rate


@dataclass
class Cell:
    prompt: int = 0
    generate: int = 0
    depth: int = 0
    batch: int = 1

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill {self.prompt}"
        return f"{self.batch} sequences" if self.batch > 1 else f"decode at {self.depth}" if self.depth else "decode"


CELLS = [*map(Cell, [8, 32, 512, 4096]), Cell(generate=64), Cell(generate=32, depth=4096), Cell(generate=16, batch=16)]
SETTINGS = [(1, 0), (0, 0), (1, 1), (0, 1)]  # flash attention, and repacking the weights at load


def output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return (result.stdout + result.stderr).decode(errors="replace")


def weight_files(model: Path) -> list[Path]:
    return list(model.glob("*.safetensors")) if model.is_dir() else [model]


def read_afresh(model: Path) -> None:
    """A file that was just written lies in small pages. This has it cached as a first run after booting would."""
    for path in weight_files(model):
        with path.open() as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    output(RUN, "bench", model, "--prompt=0", "--generate=1", "--repeat=1")


def per_second(amount: float, *command: object) -> float:
    start, nothing = time.perf_counter(), subprocess.DEVNULL
    subprocess.run(list(map(str, command)), stdin=nothing, stdout=nothing, stderr=nothing, check=True)
    return amount / (time.perf_counter() - start)


def number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])


@dataclass
class Race:
    args: argparse.Namespace
    peers: dict[str, Path]

    def medians(self, ours: Timer, peers: dict[str, Timer]) -> tuple[float, str, float]:
        """Rounds of everyone in turn. After the first, only the two leading peer settings go on."""
        own: list[float] = []
        rates: dict[str, list[float]] = {name: [] for name in peers}
        deadline, leaders = time.monotonic() + self.args.budget, list(peers)
        while len(own) < self.args.rounds and (not own or time.monotonic() < deadline):
            own.append(ours())
            for name in leaders:
                rates[name].append(peers[name]())
            median = {name: statistics.median(rates[name]) for name in leaders}
            leaders = sorted(leaders, key=median.__getitem__, reverse=True)[:2]
            leaders = [name for name in leaders if median[name] > 0.9 * median[leaders[0]]]
        return statistics.median(own), leaders[0], median[leaders[0]]

    def report(
        self, model: str, cell: object, ours: Timer, peers: dict[str, Timer], note: Callable[[], str] = str
    ) -> None:
        rate, best, theirs = self.medians(ours, peers)
        print(
            f"| {model} | {cell} | {rate:,.1f} | {theirs:,.1f} | {best} | {rate / theirs:.2f} | {note()} |", flush=True
        )

    def llama(self, name: str, model: Path, cell: Cell, repeat: int, attention: int, repack: int) -> float:
        common = ["-m", model, "-t", self.args.threads]
        if cell.batch > 1:  # twice, as the first warms up
            options = f"-c 2048 -npp 1 -ntg {cell.generate} -npl {cell.batch},{cell.batch}"
            options += f" -fa {'on' if attention else 'off'}" + " -rtr" * repack
            table = output(self.peers[name] / "llama-batched-bench", *common, *options.split())
            return float([line for line in table.splitlines() if re.match(r"\| +1 \|", line)][-1].split("|")[8])  # S_TG
        options = f"-p {cell.prompt} -r {repeat} -fa {attention} -o json" + " -rtr 1" * repack
        if cell.depth and name == "ik_llama.cpp":
            options += f" -n 0 -gp {cell.depth},{cell.generate}"
        else:
            options += f" -n {cell.generate}" + f" -d {cell.depth}" * bool(cell.depth)
        text = output(self.peers[name] / "llama-bench", *common, *options.split())
        return float(statistics.median(json.loads(re.findall(r'"samples_ts": (\[.*?\])', text)[-1])))

    def llama2c(self, model: Path, cell: Cell) -> float:
        options = ["-z", model.with_name("tokenizer.bin"), "-t", 0, "-n", cell.generate]
        return number(r"tok/s: ([\d.]+|inf)", output(self.args.llama2c, model, *options))

    def engine(self, model: Path, cell: Cell, *options: str) -> None:
        info = json.loads(output(RUN, "info", model, "--json"))
        length, stage = info["length"], "prefill" if cell.prompt else "decode"
        if cell.prompt > length == 512:
            return
        cell = replace(cell, prompt=min(cell.prompt, length), depth=min(cell.depth, length - cell.generate))
        work = info["parameters"] * (cell.prompt + cell.depth + 12 * cell.generate + 12)
        repeat = max(1, min(25, int(1e11 / work)))
        shares: list[float] = []

        def ours() -> float:
            sizes = [f"--{key}={value}" for key, value in (asdict(cell) | {"repeat": repeat}).items()]
            result = json.loads(output(RUN, "bench", model, "-j", self.args.threads, *sizes, "--json", *options))
            shares.append(result[f"{stage}_share"])
            return float(result[f"{stage}_tok_s"])

        timers: dict[str, Timer] = {}
        # Long cells are slow, and so try only the settings that win the short ones.
        settings = [(1, 0), (1, 1)] if cell.prompt > 1024 else [(1, 1), (0, 1)] if cell.depth > 1024 else SETTINGS
        for name in self.peers:
            can_repack = name == "ik_llama.cpp" and "f32" not in info["types"]
            for attention, repack in sorted({(attention, repack * can_repack) for attention, repack in settings}):
                label = f"{name} -fa {attention}" + " -rtr 1" * repack
                timers[label] = partial(self.llama, name, model, cell, repeat, attention, repack)
        original = model.with_name(model.stem.removesuffix("-F32")) / "model.bin"
        if self.args.llama2c and str(cell) == "decode" and original.exists():
            timers["llama2.c"] = partial(self.llama2c, original, replace(cell, generate=min(length, 64 * repeat)))
        self.report(" ".join([model.stem, *options]), cell, ours, timers, lambda: f"{statistics.median(shares):.0%}")

    def generating(self, model: Path) -> None:
        def as_users_run_it() -> float:
            command = [RUN, model, "-j", self.args.threads, "-s", 1, "-i", "Once", "--max-new"]
            notes = [output(*command, count) for count in (1, 129)]
            first, whole = (number(r"in ([\d.]+) s", note) for note in notes)
            return (number(r"\+ (\d+) tokens in", notes[1]) - 1) / (whole - first)

        bench = [RUN, "bench", model, "-j", self.args.threads, "--prompt=0", "--repeat=1"]
        timers = {"our `bench`": lambda: number(r"([\d.]+) tok/s", output(*bench))}
        self.report(model.stem, "`generate`", as_users_run_it, timers)

    def starting(self, model: Path, their_model: Path) -> None:
        ours = [RUN, model, "-j", self.args.threads, "-i", "Hello", "--max-new", 1]
        theirs = ["-m", their_model, *f"-t {self.args.threads} -p Hello -n 1 -c 512 --no-warmup".split()]
        timers: dict[str, Timer] = {}
        if self.args.ik:
            timers["ik_llama.cpp"] = partial(per_second, 1, self.args.ik / "llama-cli", *theirs, "--log-disable")
        if self.args.llama_completion:
            timers["llama.cpp"] = partial(per_second, 1, self.args.llama_completion, *theirs, "-no-cnv")
        size = sum(path.stat().st_size for path in weight_files(model))
        extra = number(r"peak (\d+)", output("time", "-f", "peak %M", *ours)) / 1024 - size / 2**20
        note = f"peak memory: the file {extra:+.0f} MiB"
        self.report(model.stem, "starts a second", partial(per_second, 1, *ours), timers, lambda: note)

    def scoring(self, model: Path) -> None:
        """In two chunks of 2,048, as the peers' tool needs two. It scores half of each, and we score all."""
        with tempfile.NamedTemporaryFile("w") as text:
            ids = output(RUN, "tokenize", model, "-i", real_text()[:40000]).split()
            text.write(output(RUN, "tokenize", model, "--decode", "--ids", ",".join(ids[:4100])))
            text.flush()
            job = ["-f", text.name, "-c", 2048, "--threads", self.args.threads]
            quiet = ["--no-warmup", "--log-disable"]
            timers: dict[str, Timer] = {
                name: partial(per_second, 4096, folder / "llama-perplexity", "-m", model, *job, *quiet)
                for name, folder in self.peers.items()
            }
            self.report(model.stem, "`score`", partial(per_second, 4096, RUN, "score", model, *job), timers)

    def tokenizing(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        mixed = ((real_text() + "".join(hard_strings(12000))) * 20).encode()[: 10**7].decode(errors="ignore")

        def theirs() -> float:
            start, pieces = time.perf_counter(), [mixed[i : i + 9999] for i in range(0, len(mixed), 9999)]
            Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch_fast(pieces)
            return 10 / (time.perf_counter() - start)

        with tempfile.NamedTemporaryFile() as text:
            text.write(mixed.encode())
            text.flush()
            ours = partial(per_second, 10, RUN, "tokenize", folder, "-f", text.name)
            self.report(folder.name, "`tokenize`, MB/s", ours, {"tokenizers": theirs})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's bin folder")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's bin folder")
    parser.add_argument("--llama2c", type=Path, help="llama2.c's run program")
    parser.add_argument("--llama-completion", type=Path, help="llama.cpp's program of that name, for start-up")
    parser.add_argument("--isa", help="Phasor's --isa, to meet a peer that was built for less than this machine")
    parser.add_argument("--commands", type=Path, help="the first model's Hugging Face folder: time whole commands")
    parser.add_argument("--cells", default="", help="a regular expression for the cells' names")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=60, help="seconds after which a cell starts no new round")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": str(args.threads), "TOKENIZERS_PARALLELISM": "false"}
    peers = {name: folder for name, folder in (("ik_llama.cpp", args.ik), ("llama.cpp", args.llama_cpp)) if folder}
    if not peers:
        parser.error("name a peer with --ik or --llama-cpp")

    race = Race(args, peers)
    print("| Model | Cell | Phasor | Peer | Which | Ratio | Share of the ceiling |\n|---|---|--:|--:|---|--:|--:|")
    jobs: list[tuple[str, Callable[[], None]]] = []
    if args.commands:
        jobs += [("start", partial(race.starting, args.commands, args.models[0]))]
        jobs += [("tokenize", partial(race.tokenizing, args.commands))]
    for model in args.models:
        if args.commands:
            jobs += [("start", partial(race.starting, model, model)), ("score", partial(race.scoring, model))]
            jobs += [("generate", partial(race.generating, model))]
        else:
            jobs += [
                (str(cell), partial(race.engine, model, cell, *["--isa", args.isa] * bool(args.isa))) for cell in CELLS
            ]
    for model in [*args.models, *[args.commands] * bool(args.commands)]:
        read_afresh(model)
    for name, job in jobs:
        if re.search(args.cells, name):
            job()


if __name__ == "__main__":
    main()
