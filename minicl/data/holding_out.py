"""Decide which examples must be held out together."""

from collections.abc import Sequence

from ..core.utils.seeds import sample
from .chat.conversations import Turns
from .example import Example
from .options import DataOptions

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 1000


def split_off(
    examples: list[Example], share: float, options: DataOptions, purpose: str
) -> tuple[list[Example], list[Example]]:
    """Return the examples that stay, and a seeded share that is held out, if any can be spared."""
    # All copies of a prompt, and all turns of a conversation, go to the same side. Otherwise the
    # score would reward remembering them.
    keys = groups_of(examples, options.rules)
    groups = [key for key in dict.fromkeys(keys) if key is not None]
    if len(groups) < 2:
        return examples, []
    count = min(MOST_HELD_OUT, max(1, round(share * len(groups))))
    held = {groups[index] for index in sample(len(groups), count, options.seed, purpose)}
    kept = [example for example, key in zip(examples, keys) if key not in held]
    return kept, [example for example, key in zip(examples, keys) if key in held]


def groups_of(examples: Sequence[Example], rules: int = 3) -> list[str | None]:
    """Return a key that is equal for all copies of a prompt, and all turns of a conversation.

    An opening that several conversations share has the key None, and is never held out.
    """
    if rules < 3:
        return [example.group for example in examples]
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
