"""Decide which examples must be held out together."""

from collections.abc import Sequence

from .conversations import Turns
from .example import Example


def groups_of(examples: Sequence[Example], rules: int) -> list[str | None]:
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
