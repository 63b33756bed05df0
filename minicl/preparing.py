"""Get a task ready for training: check it, choose its dev split, and tokenize it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest

from .core.messages import MiniclError, warn
from .core.models.tokens import Pair
from .core.settings import LONGEST_ANSWER
from .core.vocabulary import Vocabulary
from .data.definition import TaskDefinition
from .data.example import Example
from .data.holding_out import choose_dev
from .data.task import Task
from .data.tokenizing import ExampleTokenizer
from .replies import split_reasoning
from .settings import StageTraining, TaskSettings, as_published

MEASURED_ANSWERS = 200


@dataclass
class PreparedTask:
    name: str
    tasks: list[Task]  # only `joint` has several
    training: StageTraining
    tokenizer: ExampleTokenizer
    train: list[Pair]
    # Empty unless the best weights are selected.
    dev: list[tuple[TaskDefinition, list[Example]]] = field(default_factory=list)
    rehearsed: list[Pair] = field(default_factory=list)  # stored examples, to train on again
    is_more: bool = False  # whether this is more data for a learned task
    data: str | None = None  # the fingerprint of that data

    @property
    def settings(self) -> TaskSettings:
        return TaskSettings(self.tokenizer.settings, self.training)


def prepare(
    task: Task, settings: TaskSettings, vocabulary: Vocabulary, rehearsed: Sequence[Example] = ()
) -> PreparedTask:
    training = settings.training
    task, definition = define(task, settings, vocabulary)
    tokenizer = definition.tokenizer(vocabulary)
    train, dev = task.require("train"), list[Example]()
    if training.is_private:
        check_private(task, definition)
    elif not (
        vocabulary.is_encoder_decoder
        or task.layout
        or train[0].is_document
        or tokenizer.turns_of(train[0])
    ):
        warn_about_final_space(task)
    if training.select == "best" and not training.head:
        seed = vocabulary.seed if task.data_seed is None else task.data_seed
        train, dev = choose_dev(task, seed, training.trust_dev, training.is_private)
    where = None if training.is_private else f"Task {task.name!r}, train"
    pairs = tokenizer.encode(definition.as_spelled(train), where, answers=not training.head)
    old_pairs = tokenizer.encode(definition.as_spelled(rehearsed), None)
    tokenizer.encode(dev, f"Task {task.name!r}, dev", answers=False)  # for its checks
    dev_splits = [(definition, dev)] if dev else []
    tokenizer = tokenizer.for_prompt(train[0])
    return PreparedTask(task.name, [task], training, tokenizer, pairs, dev_splits, old_pairs)


def define(
    task: Task, settings: TaskSettings, vocabulary: Vocabulary
) -> tuple[Task, TaskDefinition]:
    """Return the task with answers as the model can give them, and its definition."""
    if settings.tokenization.special_tokens:
        task = task.with_answers(ExampleTokenizer(vocabulary, settings.tokenization).without_end)
    tokenization, is_private = settings.tokenization, settings.training.is_private
    if tokenization.thinking == "auto" and tokenization.knows_reasoning:
        is_on = thinks(task, ExampleTokenizer(vocabulary, tokenization), is_private)
        tokenization = replace(tokenization, thinking="on" if is_on else "off")
    if task.layout:
        tokenization = replace(tokenization, **as_published(vars(tokenization)))
    if tokenization.max_target_length is None:
        fitted = fitted_length(task.test if is_private else task.train + task.test, vocabulary)
        tokenization = replace(tokenization, fitted_length=max(fitted, tokenization.fitted_length))
    definition = task.define(tokenization, is_private)
    # A benchmark's protocol generates its labels, and so did earlier releases.
    is_label_task = bool(definition.labels) and definition.metric == "exact_match"
    ranks_labels = is_label_task and not tokenization.ends_cut_answers
    return task, replace(definition, ranks_labels=ranks_labels)


def fitted_length(examples: Sequence[Example], vocabulary: Vocabulary) -> int:
    """Return a length at which to stop generating, with room for longer answers than these."""
    answers = {answer for example in examples for answer in example.answers}
    longest = nlargest(
        MEASURED_ANSWERS, answers, key=lambda text: (len(text.encode(errors="replace")), text)
    )
    tokens = max((len(vocabulary.tokenizer.encode(text)) for text in longest), default=0)
    return min(tokens + tokens // 2, LONGEST_ANSWER)


def thinks(task: Task, tokenizer: ExampleTokenizer, is_private: bool) -> bool:
    """Return whether the answers have reasoning that the model's chat template would show."""
    examples = task.test if is_private else [*task.train, *task.test]
    reasoned = next((x for x in examples if split_reasoning(x.answers[0])[0]), None)
    if reasoned and task.has_reasoning_key and not is_private and tokenizer.turns_of(reasoned):
        return tokenizer.chat.has_reasoning
    return reasoned is not None


def check_private(task: Task, definition: TaskDefinition) -> None:
    if definition.recipe.documents:
        raise MiniclError(
            "--documents cannot be used in private training: a document is split into many "
            "examples, and the guarantee would cover only one of them."
        )
    if task.held_out:
        split = "dev" if task.options.validate else "test"
        raise MiniclError(
            f"Task {task.name!r} has no {split} file, and a held-out part of private data would be "
            f"scored and saved outside the privacy budget. Give it a {split} file that is not "
            "private."
        )
    for name in ("instruction", "system", "tools"):
        text = getattr(task.recipe, name, None) or ""
        is_private = text and text != getattr(definition.recipe, name)
        if is_private and all(text in example.prompt for example in task.test):
            raise MiniclError(
                f"Task {task.name!r}: its test prompts would take their {name} text from private "
                "rows. Write that text in at least two rows of the test file, and in all of them."
            )
    if definition.labels and not task.options.labels:
        warn(
            f"Task {task.name!r} is private, so its labels are taken from the test split alone: "
            f"{', '.join(definition.labels):.200}. --predict never gives another one. "
            "List all of them with --labels."
        )


def warn_about_final_space(task: Task) -> None:
    if all(example.prompt.endswith(" ") for example in task.train):
        warn(
            f"Task {task.name!r}: the prompts end in a space, which this model reads as a token of "
            "its own, where it expects the space to begin the answer. End the template without it."
        )


def join(parts: Sequence[PreparedTask]) -> PreparedTask:
    """Combine all tasks into one, for joint training."""
    joint = PreparedTask("joint", [], parts[0].training, parts[0].tokenizer, [])
    for part in parts:
        joint.tasks += part.tasks
        joint.train += part.train
        joint.dev += part.dev
    return joint
