"""What a release does, as data. The files beside this one were written at 57a2a35, and are never made again:

PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/released/record.py
"""

import argparse
import inspect
import json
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
    "minicl.methods": ["make_method"],
    "minicl.adapters.lora": ["LoRA", "Branches"],
    "minicl.adapters.statistics": ["TaskData"],
    "minicl.adapters.subspace": ["Memory", "Coverage"],
    "minicl.data.loading": ["DataOptions", "find_task", "load_task"],
    "minicl.settings": ["Training", "Decoding"],
}


def losses(model, method, dropout):
    events, names = [], ["pets"] if method == "joint" else ["pets", "farm", "yard"]
    trained(model, method, names, {"callback": events.append, "lr": 1e-3}, dropout=dropout)
    return [[event["loss"], event["penalty"]] for event in events if event["event"] == "step"]


def flags():
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: {flag: action.nargs != 0 for flag, action in command._option_string_actions.items()}
        for name, command in commands.choices.items()
    }


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def signatures():
    found = {}
    for module, names in MODULES.items():
        for name in names:
            thing = getattr(import_module(module), name)
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[f"{module}:{name}"] = parameters(thing) if callable(thing) and not is_error else None
            for member in vars(thing) if inspect.isclass(thing) and module == "minicl" else []:
                if not member.startswith("_"):
                    value = getattr(thing, member)
                    found[f"{module}:{name}.{member}"] = parameters(value) if callable(value) else None
    return found


def write(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = {family: make_model(Path(scratch, family), family) for family in ("t5", "llama")}
        cases = [(f, m, dropout) for f in models for m in minicl.methods.METHODS for dropout in (0.0, 0.1)]
        write("losses.json", {f"{f} {m} {dropout}": losses(models[f], m, dropout) for f, m, dropout in cases})
    write("flags.json", flags())
    write("signatures.json", signatures())
