"""The gate of a branch."""

import torch

from minicl.core.methods.gainlora import Gate


def test_a_gate_is_zero_with_finite_gradients_for_a_zero_vector():
    gate = Gate(torch.ones(3, 4), torch.ones(4, 3))
    value = gate(torch.zeros(2, 4))
    value.sum().backward()
    assert not value.any()
    assert all(weight.grad.isfinite().all() for weight in gate.parameters())
