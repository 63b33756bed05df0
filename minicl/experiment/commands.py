"""The kinds of command that train.py takes. Each is a frozen dataclass, whose fields are flags."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.messages import MiniclError
from ..core.methods import DEFAULT_METHOD, METHODS
from ..core.utils.options import (
    NOT_BLANK,
    NOT_NEGATIVE,
    POSITIVE,
    Options,
    as_list,
    flag,
    names_of,
    option,
    warn_no_effect,
)
from ..data.benchmarks.orders import ORDERS
from ..data.options import DataOptions
from ..opening import DEFAULT_MODEL
from ..settings import TASK_SETTINGS, TOKENIZATION, Settings
from .presets import PRESETS

READING = [name for name in names_of(DataOptions) if name not in names_of(DataOptions, "hidden")]
FOR_FILES = {*READING, "data", "data_seed", "preset"}
FOR_TRAINING = {*TASK_SETTINGS, "compile", "grad_checkpointing"}


def local(default: Any, kind: type, help: str, *limit: Any, **traits: Any) -> Any:
    """Declare an option that holds for one command, and is not saved with the run."""
    return option(default, kind, help, *limit, local=True, **traits)


@dataclass(frozen=True)
class Command(Options):
    purpose: ClassVar[str]  # completes "This flag has no effect ..."

    def usable(self) -> set[str]:
        """Return the flags that have an effect: the fields, and the settings that apply."""
        return set(names_of(type(self)))

    def warn_about_idle(self, given: Collection[str]) -> None:
        warn_no_effect(given, set(given) - self.usable(), self.purpose)


def action_among(values: Mapping[str, Any], actions: Collection[str]) -> str | None:
    """Return the one flag that says what a command does."""
    given = [name for name in actions if values.get(name, False) is not False]
    if len(given) > 1:
        raise MiniclError(
            f"{flag(given[0])} and {flag(given[1])} both say what to do with the run. "
            "Give one of them."
        )
    return given[0] if given else None


# The flags that several kinds have
ADD = local(None, str, "Add tasks to the run in --out.", many=True)
INTO = local(
    None, str, "The task that gets the file in --add as more data, or whose labels change."
)
NAME = local(None, str, "Name of a single task, instead of its file's.", NOT_BLANK)
OVERWRITE = local(False, bool, "Replace the run that is in --out.")


@dataclass(frozen=True)
class Amend(Command):
    """Changes a saved run, and trains nothing. By itself, it adds --watch or --keep-base."""

    purpose = "in a command that trains no task"
    inherits: ClassVar[bool] = True  # the run's settings, instead of having to repeat them

    method: str = option(
        DEFAULT_METHOD, str, f"One of {', '.join(METHODS)}, or your own as FILE.py:CLASS."
    )
    model: str = local(DEFAULT_MODEL, str, "The base model: a Hugging Face id, or a folder.")
    out: str = local("ckpt", str, "Folder of the run.")
    data: str | None = local(None, str, "Folder in which tasks are looked up by name.")
    watch: str | list[str] | None = local(
        None, str, "Tasks to score after each stage, without training on them.", many=True
    )
    keep_base: str | None = local(
        None,
        str,
        "File of general prompts, for --base-kl and for measuring drift. routed_lora also leaves "
        "prompts like these to the base model.",
        metavar="FILE",
    )
    preset: str | None = option(
        None, str, "A named set of settings. Explicit flags override it.", choices=tuple(PRESETS)
    )
    score: str = option(
        "all",
        str,
        "What to score after each task: all learned tasks, only the new one until the last task "
        "(ends), or also those still to come (full).",
        choices=("all", "ends", "full"),
    )
    data_seed: int | None = option(
        None, int, "Seed for samples and held-out rows. The default is --seed."
    )
    validate: bool = option(
        False, bool, "Score the dev split, or a held-out part of train, and open no test file."
    )
    skip_untrained: bool = local(False, bool, "Do not score the untrained model.")
    json: bool = local(False, bool, "Print the scores and each task's change as one JSON object.")
    dry_run: bool = local(
        False, bool, "Check everything and show what the model will see, but write nothing."
    )
    restart_task: bool = local(False, bool, "Discard the unfinished task's steps.")

    def usable(self) -> set[str]:
        names = {*super().usable(), *names_of(Settings)} - FOR_FILES - FOR_TRAINING
        if self.watch:
            names |= {*FOR_FILES, *TOKENIZATION} - {"max_train"}
        if self.preset == "strong":  # the others also say how a watched file is read
            names.discard("preset")
        return names | ({"input_field", "encoding"} if self.keep_base else set())


@dataclass(frozen=True)
class Undo(Amend):
    undo: bool = local(False, bool, "Remove the run's last stage.")


@dataclass(frozen=True)
class Forget(Amend):
    forget: str | None = local(None, str, "Remove this task from the run in --out.")


@dataclass(frozen=True)
class ForgetRows(Amend):
    forget_rows: str | None = local(
        None, str, "Remove this file's inputs from all data that the run stores.", metavar="FILE"
    )

    def usable(self) -> set[str]:
        return super().usable() | {"input_field", "encoding", "no_header"}


@dataclass(frozen=True)
class Relabel(Amend):
    into: str | None = INTO
    rename_label: str | list[str] | None = local(
        None,
        str,
        "With --into, rename a label, or merge it into another. This flag may be repeated.",
        many=True,
        repeats=True,
        metavar="OLD=NEW",
    )
    drop_label: str | list[str] | None = local(
        None,
        str,
        "With --into, retire a label. This flag may be repeated.",
        many=True,
        repeats=True,
        metavar="NAME",
    )


@dataclass(frozen=True)
class Learn(Amend):
    """The base of the commands that train."""

    purpose = "without --into"

    max_drop: float | None = local(
        None,
        float,
        "Reject a stage, with exit status 3, if an old or a watched task loses more points.",
        NOT_NEGATIVE,
        metavar="POINTS",
    )
    save_every: int | None = local(
        None, int, "Steps between checkpoints. The default is every five minutes.", POSITIVE
    )
    tensorboard: bool = local(False, bool, "Write loss curves to the run's tensorboard/ folder.")

    def usable(self) -> set[str]:
        return (super().usable() | FOR_FILES | FOR_TRAINING) - {"keep_test"}


@dataclass(frozen=True)
class Train(Learn):
    """Starts a run, or resumes it."""

    inherits = False

    tasks: str | list[str] | None = local(
        None, str, "Tasks to learn, in order: files, folders, or names under --data.", many=True
    )
    order: str | None = local(
        None,
        str,
        "Learn a published sequence of tasks. Without --data, its files are downloaded.",
        choices=tuple(ORDERS),
    )
    name: str | None = NAME
    overwrite: bool = OVERWRITE


@dataclass(frozen=True)
class Add(Learn):
    add: str | list[str] | None = ADD
    name: str | None = NAME


@dataclass(frozen=True)
class Update(Learn):
    """Gives a learned task more data."""

    purpose = "with --into"

    add: str | list[str] | None = ADD
    into: str | None = INTO

    def usable(self) -> set[str]:
        return (super().usable() | {"keep_test"}) - {"preset"}


@dataclass(frozen=True)
class Rebuild(Learn):
    purpose = "with --rebuild, which reads no file"
    inherits = False  # from the run in --out. It takes those of the old run.

    rebuild: str | None = local(
        None,
        str,
        "Train this run's stages again into --out, from the rows that --rehearse all stored.",
        metavar="OLD_RUN",
    )
    overwrite: bool = OVERWRITE

    def usable(self) -> set[str]:
        return (Amend.usable(self) | FOR_TRAINING) - {"keep_test"}


KINDS: dict[str, type[Amend]] = {
    "tasks": Train,
    "order": Train,
    "add": Add,
    "forget": Forget,
    "undo": Undo,
    "forget_rows": ForgetRows,
    "rebuild": Rebuild,
    "rename_label": Relabel,
    "drop_label": Relabel,
}
COMMANDS = [*dict.fromkeys(KINDS.values()), Update]
OPTION_NAMES = [
    *(x for cls in (*COMMANDS, Settings, DataOptions) for x in names_of(cls)),
    *TASK_SETTINGS,
]


def command_of(values: Mapping[str, Any], has_run: bool) -> Amend:
    """Return the command that these flags give. `has_run` if the folder in --out holds one."""
    action = action_among(
        values, [x for x in KINDS if x != "drop_label" or "rename_label" not in values]
    )
    kind = KINDS[action] if action else Train
    is_amending = values.get("watch") or (values.get("keep_base") and not values.get("data"))
    if not action and is_amending and has_run and not values.get("overwrite"):
        kind = Amend
    if kind is Add and "into" in values:
        kind = Update
    command = kind.among(values)

    if values.get("overwrite") and command.inherits:
        raise MiniclError(
            f"--overwrite starts again, and {flag(action or '')} changes the run that is there. "
            "Give one."
        )
    if kind is Relabel and "into" not in values:
        raise MiniclError(f"{flag(action or '')} needs the name of a task. Give it with --into.")
    if "max_drop" in values and (
        other := next(filter(values.get, ("overwrite", "keep_base")), None)
    ):
        raise MiniclError(
            f"--max-drop cannot take back what {flag(other)} does. Give them in separate commands."
        )
    if "into" in values and kind is not Relabel and len(as_list(values.get("add"))) != 1:
        raise MiniclError("--into goes with --add, and one file or folder.")
    if "name" in values and len(as_list(values.get("add") or values.get("tasks"))) != 1:
        raise MiniclError("--name goes with one file or folder in --tasks or --add.")
    return command
