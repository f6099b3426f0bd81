"""diagnose, on dumps whose frequencies come from transformers."""

import json
import math
import sys

import numpy as np
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.cases import ORIGINAL, model_for
from tests.reference.outside import SMOLLM2
from tests.support import ROOT, Case

POSITIONS = 256


def transformers_rope(dims, parameters, length, trained=4096):
    """Returns the frequencies and the amplitude."""
    if parameters["rope_type"] == "default":
        return parameters["rope_theta"] ** -(torch.arange(0, dims, 2).float() / dims), 1
    config = LlamaConfig(
        hidden_size=dims, num_attention_heads=1, max_position_embeddings=trained, rope_parameters=parameters
    )
    return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)


def rotate(x, angles, pairing, amplitude):
    dims, out = 2 * angles.shape[-1], x.clone()
    re, im = (
        (slice(0, dims // 2), slice(dims // 2, dims)) if pairing == "halves" else (slice(0, dims, 2), slice(1, dims, 2))
    )
    z = (
        torch.complex(x[..., re], x[..., im])
        * torch.polar(torch.tensor(amplitude, dtype=torch.float64), angles.double())[:, None]
    )
    out[..., re], out[..., im] = z.real, z.imag
    return out


class Diagnose(Case):
    def random_case(self, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        size, kind = (
            pick(32, 48, 64, 80, 128),
            pick("default", "default", "linear", "dynamic", "yarn", "llama3", "longrope"),
        )
        dims, theta, factor = pick(size, size, size // 2), pick(1e3, 1e4, 5e4, 1e5, 5e5, 1e6), pick(2.0, 4.0, 8.0, 32.0)
        first, direction, pairing = pick(0, 0, 1, 17, 1000, 30000), pick(1, 1, -1), pick("adjacent", "halves")
        stored, angle_type = (
            pick(torch.float64, torch.float32, torch.float16),
            pick(torch.float64, torch.float32, torch.float32),
        )
        if rng.random() < 0.15:
            first, angle_type = pick(0, 1), pick(torch.bfloat16, torch.float16)
        lists = {key: (1 + rng.random(dims // 2).cumsum()).tolist() for key in ("short_factor", "long_factor")}
        extra = {
            "yarn": {ORIGINAL: pick(512, 4096)},
            "llama3": {ORIGINAL: pick(512, 8192), "low_freq_factor": 1.0, "high_freq_factor": 4.0},
            "longrope": {ORIGINAL: 1024} | lists,
        }
        frequencies, amplitude = transformers_rope(
            dims, {"rope_type": kind, "rope_theta": theta, "factor": factor} | extra.get(kind, {}), first + POSITIONS
        )

        exact = direction * torch.arange(first, first + POSITIONS).double()[:, None] * frequencies.double()
        before = torch.tensor(rng.normal(size=(POSITIONS, pick(1, 2, 4), size))).to(stored)
        after = rotate(before.double(), exact.to(angle_type), pairing, amplitude).to(stored)
        shape = pick(before.shape, (1, *before.shape), before.squeeze().shape)
        files = [self.path(name) for name in ("before.npy", "after.npy")]
        for path, array in zip(files, (before, after)):
            np.save(path, pick(np.ascontiguousarray, np.asfortranarray)(array.reshape(shape).numpy()))
        found = self.json("diagnose", *files)

        if kind == "dynamic":
            kind, theta = "default", float(frequencies[-1]) ** (-dims / (dims - 2))
        truth = {
            "is_rotation": True,
            "pairing": pairing,
            "direction": direction,
            "rotated_dims": dims,
            "position_offset": first,
            "amplitude": amplitude,
        }
        truth |= (
            {"type": "per_pair"}
            if kind == "longrope"
            else {"type": kind, "theta": theta, "factor": 1 if kind == "default" else factor}
        )
        truth["low_precision"] = angle_type in (torch.bfloat16, torch.float16)
        found |= found["scaling"] | {"low_precision": found["angle_precision"] in ("bf16", "f16")}
        unknown = [key for key in truth if found[key] is None]
        wrong = [
            key
            for key, value in truth.items()
            if key not in unknown
            and not (math.isclose(found[key], value, rel_tol=0.02) if isinstance(value, float) else found[key] == value)
        ]
        if not unknown and not wrong and not truth["low_precision"]:
            angles = (
                direction
                * torch.arange(first, first + POSITIONS).double()[:, None]
                * torch.tensor(found["frequencies"], dtype=torch.float64)
            )
            rounding = (
                torch.finfo(stored).eps
                + torch.finfo(angle_type).eps * (first + POSITIONS)
                + 1e-14 * (first + POSITIONS)
            )
            unknown += ["frequencies"] * bool(
                (rotate(before.double(), angles, pairing, found["amplitude"]) - after).norm()
                > 2 * rounding * after.double().norm()
            )
        return (
            unknown,
            wrong,
            f"seed {seed} {truth} {stored} {angle_type}: "
            f"{({key: found[key] for key in unknown + wrong if key != 'frequencies'}, unknown)}",
        )

    def test_200_random_configurations(self):
        results = [self.random_case(seed) for seed in range(200)]
        self.assertEqual("\n".join(text for _, wrong, text in results if wrong), "")
        incomplete = [text for unknown, _, text in results if unknown]
        print(f"[{200 - len(incomplete)} of 200 fully recovered] ", end="")
        self.assertLessEqual(len(incomplete), 4, "\n".join(incomplete))

    def test_transformers_own_dumps_are_clean(self):
        models = [(SMOLLM2, "float32"), (SMOLLM2, "bfloat16")] + [
            (model_for(name).folder(self.path()), "float32")
            for name in ("yarn", "llama3", "dynamic", "phi3-longrope", "gemma3")
        ]
        for model, type in models:
            self.succeed([sys.executable, ROOT / "examples/dump_rope.py", model, "--dtype", type], cwd=self.folder)
            result = self.json(
                "diagnose",
                "before.npy",
                "after.npy",
                "--layout",
                "batch,heads,positions,dim",
                "--model",
                model,
                cwd=self.folder,
            )
            self.assertTrue(result["matches_model"], model)

    def test_the_conformance_kit_agrees_with_transformers(self):
        self.output("vectors", kit := self.path())
        x = torch.tensor(np.load(kit / "input.npy")).double()
        for case in json.loads((kit / "cases.json").read_text())["cases"]:
            kind, first = case["scaling"], case["first_position"]
            parameters = {
                "rope_type": kind,
                "rope_theta": case["theta"],
                "factor": float(case["factor"]),
                ORIGINAL: case["original_length"],
            }
            parameters |= {key: case[key] for key in case if key.endswith("_factor")} | (
                {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
            )
            frequencies, amplitude = transformers_rope(case["rotated_dims"], parameters, first + len(x))
            np.testing.assert_allclose([*case["frequencies"], case["amplitude"]], [*frequencies, amplitude], rtol=2e-6)
            angles = torch.arange(first, first + len(x))[:, None] * torch.tensor(
                case["frequencies"], dtype=torch.float64
            )
            np.testing.assert_allclose(
                np.load(kit / case["answer"]), rotate(x, angles, case["pairing"], case["amplitude"]), atol=1e-6
            )
