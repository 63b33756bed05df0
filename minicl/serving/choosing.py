"""Give a client's conversation the wording of its task, which the client does not know."""

from ..data.definition import TaskDefinition
from ..data.example import Example
from ..data.prompts import last_exchange
from ..inference.routing import Route, route
from ..store.manifest import TaskRecord
from ..store.run import Run
from .protocol import require


def route_chat(run: Run, chat: Example, task: TaskRecord | None) -> Route:
    """Find the task that a conversation is for, and complete it as that task's prompts are."""
    method, tasks = run.method, run.tasks
    if task:
        return route(run, [completed(task.definition, chat)], task, where=None)[0]
    has_shared_chats = not run.chooses_branch and all(
        x.definition.recipe.conversations for x in tasks
    )
    if len(tasks) == 1 and (method.needs_task_id or has_shared_chats):
        return route(run, [completed(tasks[0].definition, chat)], where=None)[0]

    # A task knows prompts in the form that it was trained on: as a conversation, or as one text.
    found: list[tuple[TaskRecord, Example]] = []
    for form in [chat] if chat.tools else [chat, last_exchange(chat)]:
        candidates = [x for x in tasks if reads_chats(x.definition) == (form is chat)]
        if candidates and run.chooses_branch:
            name = route(run, [form], asks_router=True, where=None)[0].name
            found += [(x, form) for x in candidates if x.name == name]
        else:
            found += [(x, form) for x in candidates if x.definition.recipe.fits(form)]
    if not found:
        return route(run, [chat], to_base=run.chooses_branch, where=None)[0]

    # A task's fixed wording is the surest sign.
    task, form = max(found, key=lambda each: any(each[0].definition.recipe.wording))
    recipe, question = task.definition.recipe, (chat.messages or ())[-1][1]
    if recipe.conversations or (form is not chat and recipe.is_complete(question)):
        form = completed(task.definition, chat)
    if run.chooses_branch:
        return route(run, [form], task, where=None)[0]
    return route(run, [form], read_as=task if len(found) == 1 else None, where=None)[0]


def reads_chats(definition: TaskDefinition) -> bool:
    recipe = definition.recipe
    return recipe.is_chat or (definition.tokenization.chat == "on" and not recipe.has_fixed_text)


def completed(definition: TaskDefinition, chat: Example) -> Example:
    recipe = definition.recipe
    if reads_chats(definition) and not recipe.is_chat:
        return chat
    require(recipe.is_chat or not chat.tools, "tools", "needs a task that learned conversations")
    return recipe.prompt_from_chat(chat)
