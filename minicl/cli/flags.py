"""The flags, most of them made from the fields of the settings."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, NoReturn

from ..data.options import DataOptions
from ..evaluation.compare import FORMATS
from ..experiment.plan import Plan
from ..settings import Decoding, Settings, Training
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
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Flags that were not given stay absent. An abbreviation would break when a flag is added.
        super().__init__(**options, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See --help.\n")


def one_or_many(kind: type) -> Callable[[str], Any]:
    def comma_separated(text: str) -> Any:
        values = [kind(part.strip()) for part in text.split(",")]
        return values if len(values) > 1 else values[0]

    comma_separated.__name__ = f"comma-separated {kind.__name__}"  # argparse shows it in errors
    return comma_separated


def add_options(parser: Parser, title: str, options: type[Options], only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group(title)
    for entry in fields(options):
        about, is_shown = entry.metadata, entry.default is not None and only is None
        if about.get("hidden") or (only is not None and entry.name not in only):
            continue
        if about["kind"] is bool:
            group.add_argument(flag(entry.name), action="store_true", help=about["help"])
            continue
        kind, name = about["kind"], {int: "N", float: "X", str: "TEXT"}[about["kind"]]
        if about.get("many"):
            kind, name = one_or_many(kind), f"{name}[,{name}]"
        text = about["help"] + f" (default: {entry.default})" * is_shown
        group.add_argument(flag(entry.name), type=kind, metavar="|".join(about.get("choices", [name])), help=text)


def make_parser() -> Parser:
    parser = Parser(prog="minicl", description="Continual learning with LoRA on T5 and LLaMA.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Learns tasks one after another. The same command resumes, and learns tasks added at the end."
    train = commands.add_parser("train", help="learn tasks", description=about, usage="%(prog)s [flags]")
    add_options(train, "the run", Plan)
    add_options(train, "training", Training)
    add_options(train, "model and method", Settings)
    add_options(train, "reading data", DataOptions)

    about = "Scores a run again, answers a prompt, exports a run, or compares several."
    evaluate = commands.add_parser("eval", help="use runs", description=about, usage="%(prog)s RUN [RUN ...] [flags]")
    add = evaluate.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder, or a checkpoint of the official GainLoRA code")
    add("--json", action="store_true", help="print one JSON object")
    add("--format", choices=FORMATS, help="print the table that compares runs, in this format")
    add("--after", metavar="TASK", help="the model as it was after that task")
    add("--model", metavar="ID_OR_FOLDER", help="the base model, if it has moved or the checkpoint is official")
    action = evaluate.add_mutually_exclusive_group().add_argument
    action("--prompt", metavar="TEXT", help="print the answer to this, and the gates on standard error")
    action("--export-peft", metavar="DIR", help="write an adapter for peft")
    action("--merge", metavar="DIR", help="write a plain model folder")
    add_options(evaluate, "other data", Plan, ("data", "tasks"))
    add_options(evaluate, "reading data", DataOptions)
    add_options(evaluate, "generation", Decoding)
    add_options(evaluate, "model (default: as in the run)", Settings, EVAL_SETTINGS)
    return parser
