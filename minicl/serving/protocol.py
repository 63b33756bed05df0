"""OpenAI's requests, replies and errors."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..core.messages import MiniclError
from ..core.settings import Decoding
from ..data.chat.conversations import read_conversation
from ..data.example import Example, as_example
from ..data.tokenizing import ExampleTokenizer
from ..replies import Call, split_calls, split_reasoning

Json = dict[str, Any]
# The text so far, its number of tokens, and at the end the reason for finishing.
Progress = Iterator[tuple[str, int, str | None]]
SAMPLING = ("temperature", "top_p", "top_k", "seed")
COMMON = ("model", "max_tokens", "stop", "stream", "stream_options", "user", *SAMPLING)
CHAT = ("messages", "tools", "max_completion_tokens")
# Parameters that are supported only with the value that clients send by default.
NEUTRAL: Json = {"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0, "echo": False}
NEUTRAL |= {"logprobs": False, "logit_bias": {}, "store": False, "tool_choice": "auto"}
NEUTRAL |= {"response_format": {"type": "text"}, "parallel_tool_calls": True}
MOST_STOPS, LONGEST_STOP = 4, 256
CALL_TAG = "<tool_call>"


class ApiError(MiniclError):
    def __init__(self, status: int, message: str, param: str = "", code: str = "") -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": param or None, "code": code or None}
        self.body = {"error": error}


def require(is_met: Any, param: str, what: str) -> None:
    if not is_met:
        raise ApiError(400, f"The parameter {param!r:.60} {what}.", param[:60])


class Request:
    """A request for a completion or a chat completion."""

    def __init__(self, body: Json, is_chat: bool, longest: int) -> None:
        body = {name: value for name, value in body.items() if value is not None}
        for name in sorted(body.keys() - {*COMMON, *(CHAT if is_chat else ["prompt"])}):
            require(name in NEUTRAL, name, "is not supported")
            is_neutral = body[name] == NEUTRAL[name] and (name != "logprobs" or body[name] is False)
            require(is_neutral, name, f"is supported only as {json.dumps(NEUTRAL[name])}")
        self.is_chat, self.model = is_chat, body.get("model", "auto")
        require(isinstance(self.model, str), "model", "must be text")
        self.streams, options = body.get("stream", False), body.get("stream_options", {})
        require(isinstance(self.streams, bool), "stream", "must be true or false")
        is_known = isinstance(options, dict) and options.keys() <= {"include_usage"}
        require(is_known, "stream_options", "may only have include_usage")
        self.streams_usage = bool(options.get("include_usage"))

        stop = body.get("stop", [])
        self.stops = stop if isinstance(stop, list) else [stop]
        are_texts = all(isinstance(x, str) and 0 < len(x) <= LONGEST_STOP for x in self.stops)
        what = f"takes up to {MOST_STOPS} texts of 1 to {LONGEST_STOP} characters"
        require(are_texts and len(self.stops) <= MOST_STOPS, "stop", what)
        count = body.get("max_completion_tokens", body.get("max_tokens"))
        is_within = count is None or (type(count) is int and 0 < count <= longest)
        require(is_within, "max_tokens", f"must be from 1 to {longest}")
        sampling = {"seed": secrets.randbits(31)} | {x: body[x] for x in SAMPLING if x in body}
        self.decoding = Decoding(max_new_tokens=count, **sampling)

        if is_chat:
            chat = read_conversation(body.get("messages"))
            require(not chat.unread, "messages", f"has unsupported keys: {chat.unread!r:.80}")
            is_open = chat.turns[-1][0] in ("user", "tool")
            require(is_open, "messages", "must end with a message of the user or a tool")
        else:
            require(isinstance(body.get("prompt"), str), "prompt", "must be one text")
        self.example: Example = as_example((body if is_chat else body["prompt"], ""))


@dataclass
class Reply:
    """Turns an answer's progress into OpenAI's objects."""

    request: Request
    model: str
    tokenizer: ExampleTokenizer
    prompt_tokens: int
    tools: str | None
    progress: Progress

    def whole(self) -> Json:
        text = "".join(self.texts())
        message: Json = {"role": "assistant", "content": text}
        if self.calls:
            message |= {"content": text or None, "tool_calls": self.calls}
        choice: Json = {"message": message} if self.request.is_chat else {"text": text}
        return self.envelope("") | self.choices(choice, self.reason) | {"usage": self.usage}

    def chunks(self) -> Iterator[Json]:
        envelope, role = self.envelope(".chunk"), {"role": "assistant"}

        def chunk(delta: Json, reason: str | None = None) -> Json:
            text = delta.get("content", "")
            choice: Json = {"delta": delta} if self.request.is_chat else {"text": text}
            return envelope | self.choices(choice, reason)

        for text in self.texts():
            if text or role:
                yield chunk(role | {"content": text})
                role = {}
        for index, call in enumerate(self.calls):
            yield chunk({"tool_calls": [{"index": index, **call}]})
        yield chunk({}, self.reason)
        if self.request.streams_usage:
            yield envelope | {"choices": [], "usage": self.usage}

    def envelope(self, suffix: str) -> Json:
        kind = f"chat.completion{suffix}" if self.request.is_chat else "text_completion"
        identity = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        return identity | {"object": kind, "model": self.model}

    def choices(self, choice: Json, reason: str | None) -> Json:
        return {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]}

    def texts(self) -> Iterator[str]:
        """Yield the answer's text in parts, and then set `calls`, `reason` and `usage`."""
        sent = 0
        for raw, count, reason in self.progress:  # noqa: B007
            raw = raw if reason else raw.rstrip("\ufffd")  # a character may be unfinished
            text, is_stopped = self.until_stop(raw)
            reason = "stop" if is_stopped else reason
            if reason:
                break
            part = self.settled(raw, text)[sent:] if self.request.streams else ""
            sent += len(part)
            yield part
        text, calls = self.without_calls(text)
        self.calls = []
        for call in calls:
            function = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
            identity = f"call_{secrets.token_hex(12)}"
            self.calls.append({"id": identity, "type": "function", "function": function})
        self.reason = "tool_calls" if calls and reason == "stop" else reason
        self.usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": count}
        self.usage["total_tokens"] = self.prompt_tokens + count
        yield text[sent:]

    def until_stop(self, raw: str) -> tuple[str, bool]:
        tokenizer = self.tokenizer
        # If the prompt opens the reasoning, the text gains tags that the model did not write.
        gains_tags = tokenizer.is_chatting and tokenizer.chat.around_answer.opens_reasoning
        text = raw if gains_tags else tokenizer.without_markup(raw)
        stops = [text.index(stop) for stop in self.request.stops if stop in text]
        text = text[: min(stops, default=len(text))]
        return tokenizer.without_markup(text) if gains_tags else text, bool(stops)

    def settled(self, raw: str, text: str) -> str:
        """Return the start of an unfinished answer that no later token can change."""
        text = os.path.commonprefix([text, self.tokenizer.without_markup(raw + "\0")])
        marks = list(self.request.stops)
        if self.tokenizer.is_chatting:
            markup = self.tokenizer.chat.around_answer
            marks += [markup.prefix, markup.suffix]
        if self.tools:
            rest = split_reasoning(text)[1]
            may_be_call = rest.lstrip().startswith(("{", "["))
            text = text.removesuffix(rest) if may_be_call else text.partition(CALL_TAG)[0]
            marks.append(CALL_TAG)
        begun = [n for mark in marks for n in range(len(mark)) if text.endswith(mark[:n])]
        return text[: len(text) - max(begun, default=0)].rstrip()

    def without_calls(self, text: str) -> tuple[str, list[Call]]:
        if not self.tools:
            return text, []
        rest = split_reasoning(text)[1]
        content, calls = split_calls(rest, may_be_bare=True)
        if CALL_TAG not in rest and any(json.dumps(x["name"]) not in self.tools for x in calls):
            return text, []  # an answer in JSON that happens to have a name
        return text.removesuffix(rest) + content, calls
