"""A stage stores only what has changed since the one before."""

import pytest
import torch
from safetensors.torch import load_file
from tiny import (
    make_pairs,
    trained,
)

from minicl import Task
from minicl.store.patches import apply_patch, make_patch


@pytest.mark.parametrize("method", ["routed_lora", "gainlora_olora"])
def test_what_is_frozen_is_stored_once(t5, tmp_path, method):
    learner = trained(t5, method, [])
    for number in range(6):
        learner.learn(Task(f"t{number}", make_pairs("pets", 4, number)), epochs=1)
    learner.save(tmp_path)
    stored = [item for path in tmp_path.glob("state/[wp]*") for item in load_file(path).items()]
    for prefix in ("lora.", "method.task_gates.", "method.means"):
        held = [
            x.numel()
            for name, x in learner.adapters.state_dict().items()
            if name.startswith(prefix)
        ]
        assert sum(x.numel() for name, x in stored if name.startswith(prefix)) == sum(held)


def test_patches_give_back_any_state():
    generator, old = torch.Generator().manual_seed(0), {}
    for _ in range(300):
        new = {}
        for name in "abc":
            rows, columns, kind = torch.randint(4, (3,), generator=generator).tolist()
            base = old.get(name, torch.zeros(0, 0))
            grown = torch.nn.functional.pad(
                base, (0, columns * (kind == 1), 0, rows * (kind == 2)), value=torch.nan
            )
            grown[rows : rows + 1] = -grown[rows : rows + 1]
            new |= (
                {name: grown}
                if kind
                else {name: torch.rand(rows, columns, generator=generator)}
                if rows
                else {}
            )
        found = apply_patch(old, make_patch(old, new))
        assert {k: (x.shape, x.numpy().tobytes()) for k, x in found.items()} == {
            k: (x.shape, x.numpy().tobytes()) for k, x in new.items()
        }
        old = new
