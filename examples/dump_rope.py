"""Saves q before and after transformers rotates it, for `./run diagnose`.

In your own code, the two np.save lines around your rotation are all that you need.
"""

import argparse
import sys
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub name")
parser.add_argument("--dtype", default="float32")
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
module: Any = sys.modules[type(model).__module__]
rotate = module.apply_rotary_pos_emb


def hook(q: torch.Tensor, *rest: Any, **options: Any) -> Any:
    module.apply_rotary_pos_emb = rotate  # the first layer is enough
    np.save("before.npy", q.float().cpu().numpy())
    rotated = rotate(q, *rest, **options)
    np.save("after.npy", rotated[0].float().cpu().numpy())
    return rotated


module.apply_rotary_pos_emb = hook
with torch.no_grad():
    model(torch.arange(3, 259)[None])
print("now: ./run diagnose before.npy after.npy --layout batch,heads,positions,dim --model", args.model)
