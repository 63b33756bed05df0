"""Decide which task answers a request, and build that task's prompt."""

from typing import NamedTuple

from ..core.methods.base import hook_of
from ..data.definition import TaskDefinition
from ..data.example import Example
from ..data.prompts import last_exchange
from ..learner import Learner
from .batching import BASE
from .protocol import ApiError, require


class Choice(NamedTuple):
    model: str  # as the reply names it
    task: str | None  # whose tokenizer to use
    branch: int | None
    example: Example


def model_names(learner: Learner) -> list[str]:
    has_base = not (learner.network.changes_base or hook_of(learner.adapters.method, "adapt_layer"))
    tasks = [record.name for record in learner.history.manifest.tasks]
    return list(dict.fromkeys(["auto", *tasks, *["base"] * has_base]))


def choose(learner: Learner, model: str, example: Example) -> Choice:
    definitions, method = learner.dispatcher.definitions(), learner.adapters.method
    if model == "auto" and len(definitions) == 1:
        ((name, only),) = definitions.items()
        if method.needs_task_id:
            model = name
        elif only.recipe.conversations and not method.uses_one_branch:
            return Choice("auto", name, None, for_task(only, example))
    if model in definitions:
        return Choice(model, model, learner.branch_of(model), for_task(definitions[model], example))
    if model != "auto" and model not in (names := model_names(learner)):
        message = f"There is no model {model!r:.60}. The models are: {', '.join(names)}."
        raise ApiError(404, message, "model", "model_not_found")

    # A task knows prompts in the form that it was trained on: as a conversation, or as one text.
    found: list[tuple[str, Example]] = []
    may_be_plain = example.messages and not example.tools
    for form in (example, last_exchange(example)) if may_be_plain else (example,):
        names = [x for x, each in definitions.items() if is_chat(each) == (form is example)]
        names = names if example.messages else list(definitions)
        if model == "auto" and names and method.uses_one_branch:
            found += [(x, form) for x in learner.dispatcher.route([form]) if x in names]
        elif model == "auto" and example.messages:
            found += [(x, form) for x in names if definitions[x].recipe.fits(form)]
    if not found:
        is_base = model == "base" or method.uses_one_branch
        return Choice("base" if is_base else "auto", None, BASE if is_base else None, example)
    # A task's fixed wording is the surest sign.
    task, form = max(found, key=lambda x: any(definitions[x[0]].recipe.wording))
    recipe = definitions[task].recipe
    if recipe.conversations or (form is not example and recipe.is_complete(question_of(example))):
        form = for_task(definitions[task], example)
    if not method.uses_one_branch:
        return Choice("auto", task if len(found) == 1 else None, None, form)
    return Choice(task, task, learner.branch_of(task), form)


def question_of(chat: Example) -> str:
    return chat.messages[-1][1] if chat.messages else chat.prompt


def is_chat(definition: TaskDefinition) -> bool:
    """Return whether a task reads a whole conversation."""
    recipe = definition.recipe
    return recipe.is_chat or (definition.tokenization.chat == "on" and not recipe.has_fixed_text)


def for_task(definition: TaskDefinition, example: Example) -> Example:
    """Give a conversation what it lacks of the task's wording. Other prompts are complete."""
    recipe = definition.recipe
    if not example.messages or (is_chat(definition) and not recipe.is_chat):
        return example
    require(recipe.is_chat or not example.tools, "tools", "needs a task that learned conversations")
    return recipe.prompt_from_chat(example)
