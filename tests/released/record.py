"""Record a release's losses, flags and signatures.

Each folder beside this file was written once, from a checkout of the commit that it is named after:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/released/record.py COMMIT
"""

import argparse
import inspect
import json
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tiny import make_model, trained

import minicl
from minicl.cli.flags import make_parser

HERE = Path(__file__).parent
MODULES = {
    "minicl": minicl.__all__,
    "minicl.cli": ["main"],
    "minicl.evaluation.compare": ["compare_runs", "summarize_runs"],
    "minicl.methods": minicl.methods.__all__,
    "minicl.adapters.lora": ["LoRA", "Branches"],
    "minicl.adapters.batch": ["Batch"],
    "minicl.adapters.statistics": ["TaskData"],
    "minicl.adapters.subspace": ["Memory", "Coverage"],
    "minicl.data.loading": ["DataOptions", "find_task", "load_task"],
    "minicl.settings": ["Settings", "Training", "Decoding"],
}


def losses(model, method, dropout):
    events, names = [], ["pets"] if method == "joint" else ["pets", "farm", "yard"]
    square = {"targets": ["q_proj"]} if method == "nlora" else {}
    trained(
        model, method, names, {"callback": events.append, "lr": 1e-3}, dropout=dropout, **square
    )
    return [[event["loss"], event["penalty"]] for event in events if event["event"] == "step"]


def flags():
    (commands,) = (
        action
        for action in make_parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    return {
        name: {flag: action.nargs != 0 for flag, action in command._option_string_actions.items()}
        for name, command in commands.choices.items()
    }


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default_of(each)] for each in found]


def default_of(parameter):
    """The default as text, without a function's address."""
    if parameter.default is parameter.empty:
        return None
    return re.sub(r" at 0x\w+", "", repr(parameter.default))


def signatures():
    found = {}
    for module, names in MODULES.items():
        for name in names:
            thing = getattr(import_module(module), name)
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[f"{module}:{name}"] = (
                parameters(thing) if callable(thing) and not is_error else None
            )
            for member in vars(thing) if inspect.isclass(thing) and module == "minicl" else []:
                if not member.startswith("_"):
                    value = getattr(thing, member)
                    found[f"{module}:{name}.{member}"] = (
                        parameters(value) if callable(value) else None
                    )
    return found


def write(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    folder = HERE / sys.argv[1]
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = {family: make_model(Path(scratch, family), family) for family in ("t5", "llama")}
        cases = [
            (f, m, dropout)
            for f in models
            for m in minicl.methods.METHODS
            for dropout in (0.0, 0.1)
        ]
        cases = [case for case in cases if case[:2] != ("t5", "nlora")]  # no square projection
        write(
            "losses.json",
            {f"{f} {m} {dropout}": losses(models[f], m, dropout) for f, m, dropout in cases},
        )
    write("flags.json", flags())
    write("signatures.json", signatures())
