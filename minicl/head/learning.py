"""Teach a task's head, and store it. Only the first process reads and updates its sums."""

from collections.abc import Callable
from dataclasses import replace

from ..core.messages import MiniclError
from ..core.network import Network
from ..core.training.passes import task_data
from ..data.labels import Renames
from ..preparing import PreparedTask
from ..store.files import Store
from ..store.manifest import HeadFiles, TaskRecord
from ..store.run import Run
from .classifier import Calibration, Head
from .features import Features, projection
from .lda import Sums


def check_head(run: Run, prepared: PreparedTask, old: TaskRecord | None) -> None:
    """Refuse what a head cannot do. `old` is the task's record, if this is more data for it."""
    task, name = prepared.tasks[0], prepared.name
    if old and prepared.training.head != bool(old.head):
        raise MiniclError(
            f"Task {name!r} was learned {'with' if old.head else 'without'} --head, which cannot "
            "change later. Learn it as a new task, or use --rebuild."
        )
    if not prepared.training.head:
        return
    if not run.router:
        raise MiniclError("--head needs the method routed_lora, whose router sends prompts to it.")
    if not task.labels:
        raise MiniclError(
            f"--head is for tasks with labels, and the answers of {name!r} look like free text. "
            "If they are labels, list them with --labels. Otherwise, use --rehearse instead."
        )
    if old and task.recipe:
        before, now = old.definition.tokenization, prepared.tokenizer.settings
        is_alike = (before.chat, before.special_tokens) == (now.chat, now.special_tokens)
        if not is_alike or old.definition.recipe.wording != task.recipe.wording:
            raise MiniclError(
                f"The head of task {name!r} holds sums over prompts with its present template, "
                "instruction and chat mode, so these cannot change. Leave out those flags."
            )


def learn_head(run: Run, prepared: PreparedTask, into: int | None) -> HeadFiles:
    """Add the task's rows to its head. The task also gets a branch, which stays zero."""
    network, store = run.network, run.history.store
    old = None if into is None else run.manifest.tasks[into].head
    if old and not old.sums:
        raise MiniclError(
            f"The head of {prepared.name!r} cannot learn from this earlier stage: the run keeps "
            "its sums only for the task's last two stages."
        )
    prompts = [pair.prompt for pair in prepared.train]
    answers = [example.answers[0] for example in prepared.tasks[0].train]
    head = Head.from_state(store.get_tensors(old.classifier)) if old else None
    if head:
        features, states = head.features, head.features.mean_states(network, prompts)
    else:
        features, states = Features.fit(network, prompts)

    def fit() -> tuple[Head, Sums]:
        if old and head:
            sums = Sums.from_state(store.get_tensors(old.sums), head.labels, network.device)
        else:
            sums = Sums.empty(projection(network.backbone.width, network.device))
        for rows, expanded in features.in_parts(states, network.device):
            sums.add(expanded, answers[rows])
        calibration = head.calibration if head else Calibration()
        return Head.solve(features, sums, calibration, states, answers), sums

    files = stored(network, store, fit)
    add_to_router(run, prepared, into)
    return files


def add_to_router(run: Run, prepared: PreparedTask, into: int | None) -> None:
    network, adapters = run.network, run.network.adapters
    assert run.router
    task = adapters.lora.task_count if into is None else into
    # The task's own branch gets the lowest loss, so that --warm-start leaves it at zero.
    data = replace(task_data(network, prepared.train, task), loss=lambda index: index != task)
    adapters.open_task(data, into)
    adapters.close_task(data)
    run.router.drop_radius(task)
    network.broadcast_state()


def relabel_head(network: Network, store: Store, old: HeadFiles, changes: Renames) -> HeadFiles:
    head = Head.from_state(store.get_tensors(old.classifier))
    if not old.sums:
        raise MiniclError("The run no longer has the sums of this earlier stage's head.")
    if not any(changes.get(label, label) for label in head.labels):
        raise MiniclError("The head has learned no other label. To remove it, use --forget.")

    def fit() -> tuple[Head, Sums]:
        sums = Sums.from_state(store.get_tensors(old.sums), head.labels, network.device)
        sums.relabel(changes)
        return Head.solve(head.features, sums, head.calibration), sums

    return stored(network, store, fit)


def stored(network: Network, store: Store, fit: Callable[[], tuple[Head, Sums]]) -> HeadFiles:
    def on_main() -> tuple[dict, str]:
        head, sums = fit()
        return head.state_dict(), store.put_tensors("sums", sums.state_dict())

    classifier, sums_file = network.dist.on_main(on_main)
    return HeadFiles(store.put_tensors("head", classifier), sums_file)
