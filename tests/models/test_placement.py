"""The default precision and token budget of a device."""

from types import SimpleNamespace

import pytest
import torch
from tiny import make_model

from minicl import Learner
from minicl.core.models.loading import ModelFiles
from minicl.core.models.placement import choose_precision, default_token_budget


def test_a_gpu_without_bf16_gets_a_safe_precision(tmp_path, t5, llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: False)
    half_llama = make_model(tmp_path, "llama", torch_dtype="float16")
    for folder, safe in ((t5, "fp32"), (llama, "fp32"), (half_llama, "fp16")):
        assert choose_precision("bf16", torch.device("cuda"), ModelFiles(folder)) == safe
    assert choose_precision("auto", torch.device("cpu"), ModelFiles(t5)) == "fp32"


def test_a_gpus_token_budget_follows_the_room_beside_the_weights(model, monkeypatch):
    def budget(memory, precision="fp32", copies=1):
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory)
        )
        backbone = Learner(model, device="cpu", precision=precision).network.backbone
        return default_token_budget(backbone, torch.device("cuda"), copies)

    assert budget(80e9) == pytest.approx(10 * budget(8e9), rel=0.01)
    assert budget(0) == 512
    assert budget(8e9, "bf16") == pytest.approx(2 * budget(8e9), rel=0.01)
    assert budget(8e9, copies=4) < budget(8e9)
