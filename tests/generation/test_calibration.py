import pytest
import torch

from minicl.metrics.calibration import fit_temperature


@pytest.mark.parametrize("temperature", [0.05, 3])
def test_the_true_temperature_is_found(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    targets = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(logits * temperature, targets) == pytest.approx(temperature, rel=0.08)


def test_fifty_right_answers_do_not_make_the_model_certain():
    scores = torch.tensor([[1.0, 0.0]] * 50)
    confidence = (scores / fit_temperature(scores, torch.zeros(50).long())).softmax(1)[0, 0]
    assert confidence == pytest.approx(51 / 52, abs=0.005)
