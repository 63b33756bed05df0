"""Programs written against a release keep working, and train as they did."""

import json
from itertools import chain

import pytest
from released import record

RELEASES = ["57a2a35", "f35f64c", "22d9f1f"]
REMOVED = {"--flash-prefix"}  # docs/changelog.md has the upgrade step


def pinned(release, name):
    return json.loads((record.HERE / release / name).read_text())


LOSSES = [pinned(release, "losses.json") for release in RELEASES]


@pytest.mark.parametrize("case", {case: None for losses in LOSSES for case in losses})
def test_each_steps_loss_and_penalty_are_as_released(request, case):
    family, method, dropout = case.split()
    found = record.losses(request.getfixturevalue(family), method, float(dropout))
    for expected in (losses[case] for losses in LOSSES if case in losses):
        assert list(chain(*found)) == pytest.approx(list(chain(*expected)), abs=1e-5, rel=0)


@pytest.mark.parametrize("release", RELEASES)
def test_released_flags_remain(release):
    now = record.flags()
    for command, flags in pinned(release, "flags.json").items():
        assert {x: flags[x] for x in flags.keys() - REMOVED}.items() <= now[command].items()
