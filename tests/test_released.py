"""Programs written against a release keep working, and train as they did."""

import json
from itertools import chain

import pytest
from released import record

RELEASES = ["57a2a35", "f35f64c", "22d9f1f"]
REMOVED = {"--flash-prefix", "flash_prefix"}  # docs/changelog.md has the upgrade step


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


@pytest.mark.parametrize("release", RELEASES)
def test_released_names_take_their_released_arguments(release):
    """A default may become None, or gain fields, where that means the same."""
    for name, then in pinned(release, "signatures.json").items():
        module, _, path = name.partition(":")
        thing = record.import_module(module)
        for part in path.split("."):
            thing = getattr(thing, part)
        if then is None or then[0][1] == "VAR_POSITIONAL":
            continue
        now = {entry[0]: entry for entry in record.parameters(thing)}
        if removed := [place for place, entry in enumerate(then) if entry[0] in REMOVED]:
            del then[removed[0]], now[list(now)[removed[0]]]  # a new parameter has its place
        positional = [entry[0] for entry in then if entry[1] == "POSITIONAL_OR_KEYWORD"]
        assert list(now)[: len(positional)] == positional, name
        for parameter, kind, default in then:
            _, new_kind, new_default = now.pop(parameter)
            if parameter == "rules":  # the default is the newest version
                continue
            assert new_kind == kind and (
                new_default in (default, "None") or "Options(" in default
            ), name
        assert all(
            default is not None or kind.startswith("VAR") for _, kind, default in now.values()
        ), name
