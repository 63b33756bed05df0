"""What --dry-run shows of a task: what the model will really see."""

from collections import Counter

from ..data.task import Task
from ..data.tokenizing import ExampleTokenizer
from ..data.unlabelled import recipe_of

LONGEST_SHOWN = 3000


def why_metric(task: Task) -> str:
    if task.options.metric:
        return "you asked for it"
    if task.layout:
        return "the benchmark's own"
    if task.metric == "exact_match":
        return (
            f"the answers are {len(task.labels)} repeated labels"
            if task.labels
            else "the answers repeat"
        )
    return "the answers are numbers" if task.metric == "number" else "the answers are free text"


def preview(task: Task, encoder: ExampleTokenizer, is_private: bool) -> str:
    """Of a private task, nothing that depends on the training examples."""
    examples = task.test if is_private else task.train or task.test
    lines = [f"=== {task!r}" + (", with test held out of train" if task.held_out else "")]
    if task.recipe:
        recipe = recipe_of(task)
        used = [name for name in recipe.fields if name not in ("system", "history")] + [
            "earlier turns"
        ] * recipe.is_chat
        unused = ", ".join(task.unused[:20]) or "none"
        lines.append(
            f"fields: prompt from {', '.join(used)}; answer from {recipe.target}; unused: {unused}"
        )
    lines.append(f"metric: {task.metric}" + ("" if is_private else f", since {why_metric(task)}"))
    if not is_private and (baseline := task.baseline()):
        lines.append(f"always answering {baseline['answer']!r} would score {baseline['score']:.1f}")
    if not examples:
        return "\n".join(lines)
    pairs, losses = encoder.measure(examples)
    cut = [
        f"{count} of {len(examples)} {what}" for what, count in losses.items() if " cut " in what
    ]
    longest = [max(len(pair[side]) for pair in pairs) for side in (0, 1)]
    lines.append(
        f"tokens: at most {longest[0]} in a prompt and {longest[1]} in an answer; {'; '.join(cut) or 'none cut'}"
    )
    prompt, own_losses = encoder.show(examples[0]), Counter[str]()
    ids = encoder.prompt_ids(examples[0], own_losses)
    if +own_losses:
        prompt = encoder.tokenizer.decode(ids)
    lines += [f"--- prompt{', as it is cut' if +own_losses else ''}", prompt[:LONGEST_SHOWN]]
    return "\n".join([*lines, "--- answer", examples[0].answers[0][:LONGEST_SHOWN], ""])
