"""The flags, most of them made from the fields of the settings."""

import argparse
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from ..data.options import DataOptions
from ..evaluation.compare import FORMATS
from ..evaluation.text import as_text
from ..experiment.config import read_config
from ..experiment.plan import OPTION_NAMES, Plan
from ..methods.loading import import_method, is_own, own_keywords
from ..settings import Decoding, Settings, Training
from ..utils.keywords import options_class
from ..utils.options import Options, flag
from ..version import __version__

EVAL_SETTINGS = (
    "precision",
    "device",
    "shard",
    "token_budget",
    "max_source_length",
    "max_target_length",
    "lora_alpha",
    "reject_margin",
    "chat",
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Flags that were not given stay absent. An abbreviation would break when a flag is added.
        super().__init__(**options, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {as_text(message)}. See --help.\n")


def rejoin_paths(parts: list[str]) -> list[str]:
    """A comma inside the name of a file that exists separates nothing."""
    joined = []
    while parts:
        count = next(
            (n for n in range(min(len(parts), 8), 1, -1) if os.path.exists(",".join(parts[:n]))), 1
        )
        joined.append(",".join(parts[:count]))
        parts = parts[count:]
    return joined


def one_or_many(kind: type) -> Callable[[str], Any]:
    def comma_separated(text: str) -> Any:
        parts = rejoin_paths(text.split(",")) if kind is str else text.split(",")
        values = [kind(part.strip()) for part in parts]
        return values if len(values) > 1 else values[0]

    comma_separated.__name__ = f"comma-separated {kind.__name__}"  # argparse shows it in errors
    return comma_separated


def add_options(
    parser: Parser,
    title: str,
    options: type[Options],
    only: Collection[str] | None = None,
    negatable: bool = False,
) -> None:
    group = parser.add_argument_group(title)
    for entry in fields(options):
        about, is_shown = entry.metadata, entry.default is not None and only is None
        if about.get("hidden") or (only is not None and entry.name not in only):
            continue
        if about["kind"] is bool:
            action: Any = argparse.BooleanOptionalAction if negatable else "store_true"
            group.add_argument(
                flag(entry.name), action=action, help=about["help"].replace("%", "%%")
            )
            continue
        kind, name = about["kind"], {int: "N", float: "X", str: "TEXT"}[about["kind"]]
        if about.get("many"):
            kind, name = one_or_many(kind), f"{name}[,{name}]"
        text = about["help"] + f" (default: {entry.default})" * is_shown
        metavar = "|".join(map(str, about.get("choices", [name])))
        group.add_argument(
            flag(entry.name), type=kind, metavar=metavar, help=text.replace("%", "%%")
        )


def make_parser(own_options: type[Options] | None = None) -> Parser:
    """`own_options` are those of a user's method."""
    parser = Parser(prog="minicl", description="Continual learning with LoRA on T5 and LLaMA.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Learns tasks one after another. The same command resumes, and learns tasks added at the end."
    train = commands.add_parser(
        "train", help="learn tasks", description=about, usage="%(prog)s [flags]"
    )
    add_options(train, "the run", Plan)
    train.add_argument(
        "--config",
        metavar="FILE.toml",
        help="flags as keys, and a [[task]] table per task; flags win",
    )
    add_options(train, "training", Training)
    add_options(train, "model and method", Settings)
    add_options(train, "reading data", DataOptions)

    about = "Scores a run again, answers a prompt, exports a run, or compares several."
    evaluate = commands.add_parser(
        "eval", help="use runs", description=about, usage="%(prog)s RUN [RUN ...] [flags]"
    )
    add = evaluate.add_argument
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run's folder, or a checkpoint of the official GainLoRA code",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--format", choices=FORMATS, help="print the table that compares runs, in this format")
    add(
        "--by-order",
        action="store_true",
        help="in that table, set task orders side by side, with their mean",
    )
    add("--plot", metavar="FILE.svg", help="draw the methods over the tasks")
    add("--after", metavar="TASK", help="the model as it was after that task")
    add(
        "--model",
        metavar="ID_OR_FOLDER",
        help="the base model, if it has moved or the checkpoint is official",
    )
    add(
        "--method", metavar="FILE.py:CLASS", help="your own method, if the run was trained with one"
    )
    action = evaluate.add_mutually_exclusive_group().add_argument
    action(
        "--prompt", metavar="TEXT", help="print the answer to this, and the gates on standard error"
    )
    action("--input", metavar="TEXT", help="the same, with this put into the task's template")
    action("--predict", metavar="IN", help="answer each row of this file")
    add("--output", metavar="OUT", help="where --predict writes, as CSV or JSON Lines")
    add("--task", metavar="NAME", help="use that task's branch, fields and template")
    add(
        "--choices",
        metavar="A,B|none",
        help="answer with the likeliest of these (default: the task's labels)",
    )
    action("--export-peft", metavar="DIR", help="write an adapter for peft")
    action("--merge", metavar="DIR", help="write a plain model folder")
    add_options(evaluate, "other data", Plan, ("data", "tasks"))
    add_options(evaluate, "reading data", DataOptions)
    add_options(evaluate, "generation", Decoding)
    add_options(evaluate, "model (default: as in the run)", Settings, EVAL_SETTINGS)
    for command in (train, evaluate) if own_options else ():
        add_options(command, "your method", own_options or Options, negatable=True)
    return parser


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """A user's method is imported first, since its keywords are flags too."""
    first = Parser(add_help=False)
    first.add_argument("--method")
    first.add_argument("--config")
    known = vars(first.parse_known_args(arguments)[0])
    if "config" in known:
        known = read_config(known.pop("config"), known)
    parser = make_parser()
    if is_own(known.get("method")):
        cls = import_method(known["method"])
        parser = make_parser(options_class(cls.__name__, own_keywords(cls, flag_names(parser))))
        return vars(parser.parse_args(arguments)) | {"method": cls}
    return vars(parser.parse_args(arguments))


def flag_names(parser: Parser) -> set[str]:
    (commands,) = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    return {
        "command",
        *OPTION_NAMES,
        *(action.dest for command in commands.values() for action in command._actions),
    }
