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


def test_a_second_calibration_counts_by_its_share_of_the_rows():
    generator = torch.Generator().manual_seed(0)

    def held_out(rows, noise):
        targets = torch.randint(4, (rows,), generator=generator)
        return torch.eye(4)[targets] + noise * torch.randn(rows, 4, generator=generator), targets

    many, few = held_out(900, 0.3), held_out(100, 1.0)
    first, second = Calibration().with_rows(*many), Calibration().with_rows(*few)
    both = first.with_rows(*few)
    assert second.temperature > 2 * first.temperature
    assert both.rows == 1000
    assert both.temperature == pytest.approx(0.9 * first.temperature + 0.1 * second.temperature)
    assert both.least_lead == pytest.approx(0.9 * first.least_lead + 0.1 * second.least_lead)
