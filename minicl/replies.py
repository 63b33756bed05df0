"""An assistant's reply as one text, with its reasoning and its tool calls.

    <think>
    The user wants the weather.
    </think>

    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>

Examples hold replies in this form. A chat template renders them in the model's own.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

OPEN, CLOSE = "<think>", "</think>"
CALL = re.compile(r"\s*<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
Call = dict[str, Any]  # has a name and arguments


def parsed(text: str, **options: Any) -> Any:
    """Return the object or list that a text spells as JSON, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError):
        return None


def reply_text(content: str, reasoning: str = "", calls: Sequence[Call] = ()) -> str:
    blocks = [f"<tool_call>\n{json.dumps(x, ensure_ascii=False)}\n</tool_call>" for x in calls]
    text = "\n".join([content, *blocks] if content else blocks)
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{text}" if reasoning else text


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and what follows it. If the reasoning never ends, nothing follows."""
    before, close, after = text.partition(CLOSE)
    is_opened = before.lstrip().startswith(OPEN)
    if not is_opened and (not close or OPEN in before):
        return "", text
    return before.strip().removeprefix(OPEN).strip(), after.lstrip()


def as_call(value: Any) -> Call | None:
    """Read a call in OpenAI's form, or as a bare name with arguments or parameters."""
    if isinstance(value, Mapping) and isinstance(value.get("function"), Mapping):
        value = value["function"]
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        return None
    if value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        return None
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parsed(arguments)
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def as_calls(value: Any) -> list[Call] | None:
    """Read a call or a list of calls. Return None if any is not one."""
    calls = [as_call(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return None if None in calls else list(filter(None, calls))


def split_calls(text: str, may_be_bare: bool = False) -> tuple[str, list[Call]]:
    """Return the content and the calls. Llama and Mistral write calls as bare JSON."""
    calls = as_calls([parsed(block) for block in CALL.findall(text)])
    if calls:
        return CALL.sub("", text), calls
    if may_be_bare and (calls := as_calls(parsed(text))):
        return "", calls
    return text, []
