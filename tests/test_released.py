"""Programs written against a release keep working, and train as they did."""

import json

import pytest
from released import record


def pinned(name):
    return json.loads((record.HERE / name).read_text())


@pytest.mark.parametrize("case", pinned("losses.json"))
def test_each_steps_loss_and_penalty_are_as_released(request, case):
    family, method, dropout = case.split()
    found = record.losses(request.getfixturevalue(family), method, float(dropout))
    assert sum(found, []) == pytest.approx(sum(pinned("losses.json")[case], []), abs=1e-5, rel=0)  # noqa: RUF017


def test_released_flags_remain():
    now = record.flags()
    for command, flags in pinned("flags.json").items():
        assert flags.items() <= now[command].items()


def test_released_names_take_their_released_arguments():
    """A default may become None, or gain fields, where that means the same."""
    for name, then in pinned("signatures.json").items():
        module, _, path = name.partition(":")
        thing = record.import_module(module)
        for part in path.split("."):
            thing = getattr(thing, part)
        if then is None or then[0][1] == "VAR_POSITIONAL":
            continue
        now = {entry[0]: entry for entry in record.parameters(thing)}
        positional = [entry[0] for entry in then if entry[1] == "POSITIONAL_OR_KEYWORD"]
        assert list(now)[: len(positional)] == positional, name
        for parameter, kind, default in then:
            _, new_kind, new_default = now.pop(parameter)
            assert new_kind == kind and (new_default in (default, "None") or "Options(" in default), name
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in now.values()), name
