"""Read conversations: OpenAI's messages, ShareGPT, TRL's lists, and Alpaca's history."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..messages import MiniclError

Turns = tuple[tuple[str, str], ...]  # (role, content)
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
}
KNOWN_ROLES = ("system", "user", "assistant", "tool")
WHOLE_CHATS = ("messages", "conversations", "conversation")
MOST_TURNS = 1000


def is_messages(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, Mapping) for item in value)


def read_turn(message: Mapping[str, Any]) -> tuple[str, str]:
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    if isinstance(role, str):
        role = role.strip().casefold()
        role = ROLES.get(role, role)
    if role not in KNOWN_ROLES:
        raise MiniclError(
            f"a message has the role {role!r:.40}. The roles are {', '.join(KNOWN_ROLES)}."
        )
    if message.get("tool_calls") or message.get("function_call"):
        raise MiniclError(
            "a message has tool_calls, which are not supported. "
            "Write the call as the message's content."
        )
    if is_messages(content):
        others = [part.get("type") for part in content if not isinstance(part.get("text"), str)]
        if others:
            raise MiniclError(
                f"a message has a part of type {others[0]!r:.40}. Only text is supported."
            )
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise MiniclError(f"the content of a message of the {role} is missing, or is not text.")
    return role, str(content)


def read_turns(messages: Any) -> Turns:
    if not is_messages(messages):
        raise MiniclError(
            "the messages should be a list of objects, each with a role and a content."
        )
    if len(messages) > MOST_TURNS:
        raise MiniclError(
            f"a conversation has {len(messages):,} turns, and the limit is {MOST_TURNS:,}. "
            "Split it."
        )
    return tuple(map(read_turn, messages))


def messages_of(record: Mapping[str, Any]) -> tuple[list[Any], int] | None:
    """Return a record's messages and how many of the first are only context, or None."""
    for name in WHOLE_CHATS:
        if record.get(name) is not None and (name == "messages" or is_messages(record[name])):
            return record[name], 0
    prompt: Any = record.get("prompt")
    answer: Any = record.get("completion", record.get("chosen", []))
    if not (is_messages(prompt) or is_messages(answer)):
        return None
    if not is_messages(prompt):
        # The answer's list may begin with the prompt again.
        is_repeated = prompt is None or any(role == "user" for role, _ in read_turns(answer))
        prompt = [] if is_repeated else [{"role": "user", "content": prompt}]
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return [*prompt, *answer], len(prompt)


def earlier_turns(history: Any) -> Turns:
    """Read Alpaca's history, a list of [question, answer] pairs."""
    if not history:
        return ()
    if is_messages(history):
        return read_turns(history)
    if isinstance(history, str):
        return (("user", history),)
    invalid = MiniclError("the field 'history' should be a list of [question, answer] pairs.")
    if not isinstance(history, list):
        raise invalid
    messages = []
    for pair in history:
        if not isinstance(pair, list) or len(pair) != 2:
            raise invalid
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    return read_turns(messages)


def as_plain_text(turns: Sequence[tuple[str, str]]) -> str:
    """Format turns for a model without a chat template. A single question gets no role names."""
    if [role for role, _ in turns] in (["user"], ["system", "user"]):
        return "\n\n".join(content for _, content in turns if content)
    lines = [text if role == "system" else f"{role.capitalize()}: {text}" for role, text in turns]
    return "\n\n".join([*lines, "Assistant:"])
