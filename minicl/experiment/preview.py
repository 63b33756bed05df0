"""Show a task as the model will see it, for --dry-run."""

from dataclasses import replace

from ..core.vocabulary import Vocabulary
from ..data.definition import TaskDefinition
from ..data.example import Example
from ..data.task import NEXT_TOKEN, Task
from ..data.tokenizing import ExampleTokenizer, count_losses
from .checking import Job

LONGEST_SHOWN = 3000


def preview_run(job: Job) -> list[str]:
    """Describe each task that the command names, and each that it would watch."""
    history, vocabulary = job.run.history, job.run.network.vocabulary
    texts = []
    for resolved in job.tasks:
        if resolved.is_learned and resolved.record:
            record = resolved.record
            is_private = record.training.is_private
            texts.append(preview(resolved.task, record.definition, vocabulary, is_private))
    for prepared in job.work:
        is_private = prepared.training.is_private
        for task in prepared.tasks:
            definition = task.define(prepared.settings.tokenization, is_private)
            if prepared.is_more:  # its file may have other columns than the task's first
                read = job.tasks[0].task
                task.unused = read.unused
                definition = replace(definition, recipe=read.recipe or definition.recipe)
            texts.append(preview(task, definition, vocabulary, is_private))
    for record in job.watched:
        texts.append(preview(history.task(record), record.definition, vocabulary, False))
    return texts


def preview(
    task: Task, definition: TaskDefinition, vocabulary: Vocabulary, is_private: bool
) -> str:
    """Describe a task. For a private one, show nothing that depends on its training examples."""
    lines = [f"=== {task!r}"]
    if task.held_out:
        lines[0] += ", with test held out of train"
    if not task.train:
        lines[0] += ", not trained on"
    recipe = definition.recipe
    if recipe.from_file:
        used = [*map(recipe.column, recipe.row_fields), *["earlier turns"] * recipe.is_chat]
        unused = ", ".join(task.unused[:20]) or "none"
        lines.append(
            f"fields: prompt from {', '.join(used)}; answer from {recipe.target}; unused: {unused}"
        )
    fixed = {"instruction": recipe.instruction, "system turn": recipe.system, "tools": recipe.tools}
    for name, text in fixed.items():
        if text:
            lines.append(f"fixed {name}, added to rows that have none: {text!r:.200}")
    lines.append(f"metric: {definition.metric}")
    if not is_private:
        lines[-1] += f", since {why_metric(task)}"
        if baseline := task.baseline():
            answer, score = baseline["answer"], baseline["score"]
            lines.append(f"always answering {answer!r} would score {score:.1f}")
    if examples := task.test if is_private else task.train or task.test:
        lines += describe_tokens(examples, definition.tokenizer(vocabulary))
    return "\n".join(lines)


def why_metric(task: Task) -> str:
    if task.recipe and task.recipe.choices:
        return f"each row's {task.recipe.choices} are ranked"
    if task.options.metric:
        return "you asked for it"
    if task.layout:
        return "the benchmark's own"
    if task.metric == "exact_match" and task.labels:
        return f"the answers are {len(task.labels)} repeated labels"
    reasons = {"exact_match": "the answers repeat", "number": "the answers are numbers"}
    reasons |= {"json": "the answers are JSON or tool calls", NEXT_TOKEN: "these are documents"}
    reasons |= {"label_set": "the answers are sets of labels"}
    return reasons.get(task.metric, "the answers are free text")


def describe_tokens(examples: list[Example], tokenizer: ExampleTokenizer) -> list[str]:
    pairs = tokenizer.encode(examples, None)
    if examples[0].is_document:
        size = f"tokens: {sum(len(pair.answer) for pair in pairs):,} in {len(pairs):,} pieces"
        return [size, "--- document", examples[0].prompt[:LONGEST_SHOWN], ""]
    losses = count_losses([pair.prompt for pair in pairs])
    cut = [f"{n} of {len(examples)} {what}" for what, n in losses.items() if " cut " in what]
    longest_prompt = max(len(pair.prompt) for pair in pairs)
    longest_answer = max(len(pair.answer) for pair in pairs)
    lengths = f"at most {longest_prompt} in a prompt and {longest_answer} in an answer"

    heading, prompt, ids = (
        "--- prompt",
        tokenizer.show(examples[0]),
        tokenizer.prompt_ids(examples[0]),
    )
    if ids.is_cut:
        heading, prompt = "--- prompt, as it is cut", tokenizer.tokenizer.decode(ids)
    return [
        f"tokens: {lengths}; {'; '.join(cut) or 'none cut'}",
        heading,
        prompt[:LONGEST_SHOWN],
        "--- answer",
        tokenizer.show_answer(examples[0])[:LONGEST_SHOWN],
        "",
    ]
