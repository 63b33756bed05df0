"""Hold rows out of training: to test on, to validate on, or to choose the best weights on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from ..core.messages import MiniclError, log, warn
from ..core.utils.seeds import derive_seed, shuffled
from .chat.conversations import Turns
from .example import Example
from .files.documents import divisible
from .task import Task, answers_of

SHARE = 0.1
VALIDATION_SHARE = 0.2
MOST_HELD_OUT = 1000
MOST_DEV = 200
Sides = tuple[list[Example], list[Example]]  # the examples that stay, and those that are held out
Rule = Callable[[dict[str, list[Example]]], Collection[str]]  # picks among groups, by their keys


def hold_out(examples: Sequence[Example], rule: Rule) -> Sides:
    # All copies of a prompt, and all turns of a conversation, go to the same side. Otherwise the
    # score would reward remembering them.
    keyed, groups = list(zip(groups_of(examples), examples)), defaultdict(list)
    for key, example in keyed:
        if key is not None:
            groups[key].append(example)
    held = set(rule(groups))
    return [x for key, x in keyed if key not in held], [x for key, x in keyed if key in held]


def groups_of(examples: Sequence[Example]) -> list[str | None]:
    """Return a key that is equal for all copies of a prompt, and all turns of a conversation.

    An opening that several conversations share has the key None, and is never held out.
    """
    prompts = {example.messages: example.prompt for example in examples if example.messages}
    owners: dict[Turns, str | None] = {}
    for turns in sorted(prompts, key=len, reverse=True):
        if turns in owners:
            continue
        owners[turns] = prompts[turns]
        for end in range(1, len(turns)):
            if turns[:end] in prompts:
                owners[turns[:end]] = None if turns[:end] in owners else prompts[turns]
    return [owners[x.messages] if x.messages else x.prompt for x in examples]


def at_random(
    seed: int,
    purpose: str,
    share: float = SHARE,
    most: int = MOST_HELD_OUT,
    labels: Collection[str] | None = None,
) -> Rule:
    """Pick a seeded share of the groups, if any can be spared. Each of `labels` keeps a group."""

    def rule(groups: dict[str, list[Example]]) -> list[str]:
        keys, count = list(groups), min(most, max(1, round(share * len(groups))))
        drawn = [keys[index] for index in shuffled(len(keys), seed, purpose)] if keys[1:] else []
        known, spared = set(labels or ()), []
        left = Counter(label for rows in groups.values() for label in answers_of(rows) & known)
        for key in drawn:
            own = answers_of(groups[key]) & known
            if all(left[label] > 1 for label in own):
                left.subtract(own)
                spared.append(key)
        return (spared or drawn)[:count]  # answers that never repeat are no labels to keep

    return rule


def by_label(task: Task, old_labels: Collection[str], trained: Collection[str], most: int) -> Rule:
    """Pick among the groups of a delivery that were never trained on, and test each new label.

    A row's side depends only on the rows of its own label, and not on their order.
    """

    def draw(key: str) -> int:
        return derive_seed(task.options.seed, "held out", key)

    def rule(groups: dict[str, list[Example]]) -> list[str]:
        of_label, held = defaultdict(list), []
        for key, rows in groups.items():
            if not any(example.digest in trained for example in rows):
                of_label[rows[-1].answers[0] if task.labels else None].append(key)
        total = sum(map(len, of_label.values()))
        # A few rows are corrections, and all of them should be learned.
        share = min(SHARE, min(most, MOST_HELD_OUT) / total) if total * SHARE >= 1 else 0
        for label, keys in of_label.items():
            keys.sort(key=draw)
            count = int(share * len(keys) + draw(keys[0]) % 1000 / 1000)  # rounded at random
            if task.labels and label not in old_labels:
                count = min(max(count, 1), len(keys) - 1)
            # A validation run takes the next rows, since an ordinary run tests on the first.
            start = count if task.options.validate else 0
            held += keys[start : start + count]
        return held

    return rule


def validation_splits(
    name: str, train: list[Example], seed: int, labels: Collection[str] | None
) -> Sides:
    """Return the examples to train on, and those that a validation run scores."""
    # An ordinary run tests on a part of train if the test file turns out to have no answers.
    train = divisible(train)
    never_tested, _ = hold_out(train, at_random(seed, "held out", labels=labels))
    _, dev = hold_out(never_tested, at_random(seed, "validation", VALIDATION_SHARE, labels=labels))
    if not dev:
        raise MiniclError(
            f"--validate needs a dev file for task {name!r} that is not a copy of its test file, "
            "or training examples to hold out."
        )
    log.info(
        f"Task {name!r} has no dev split that differs from test, so it is validated on "
        f"{len(dev)} examples held out of train."
    )
    held = set(map(id, dev))
    return [example for example in train if id(example) not in held], dev


def choose_dev(task: Task, seed: int, trust_dev: bool, is_private: bool) -> Sides:
    """Return the examples to train on, and those on which the best weights are selected."""
    if task.dev and not task.dev_copies_test:
        return task.train, task.dev
    cause = "dev is a copy of test" if task.dev else "there is no dev split"
    cause = f"Task {task.name!r}: {cause}"
    if task.dev and trust_dev:
        warn(
            f"{cause}, and the best weights are chosen on it, as in the papers. "
            "That flatters the scores."
        )
        return task.train, task.dev
    train, dev = hold_out(task.train, at_random(seed, "dev", most=MOST_DEV, labels=task.labels))
    if is_private or not dev:
        reason = "train is too small to spare an example"
        if is_private:
            reason = "selection on a part of train is not private"
        raise MiniclError(f"{cause}, and {reason}. Use --select last.")
    log.info(f"{cause}, so the best weights are chosen on {len(dev)} examples held out of train.")
    return train, dev
