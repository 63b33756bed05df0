import pytest
import torch

from minicl.head.classifier import Calibration


@pytest.mark.parametrize("labels, noise", [(2, 0.001), (2, 0.6), (3, 1.5), (4, 0.4), (40, 0.2)])
def test_the_mean_confidence_is_near_the_accuracy(labels, noise):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(labels, (1000,), generator=generator)
    scores = torch.eye(labels)[targets] + noise * torch.randn(1000, labels, generator=generator)
    calibration = Calibration().with_rows(scores, targets)
    best, answers = (scores / calibration.temperature).softmax(1).max(1)
    confidence = best * calibration.in_scope(scores)
    assert abs(confidence.mean() - (answers == targets).float().mean()) < 0.04
    if labels > 10:
        assert calibration.in_scope(torch.zeros(1, labels)) < 0.05  # no label stands out
