"""A model's chat template. It is a stranger's code, so it runs in jinja2's sandbox, with limits on time and size."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2.compiler import CodeGenerator
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..messages import MiniclError

MOST_SECONDS = 5
LONGEST_TEXT = 1 << 24
LONGEST_SOURCE = LARGEST_COUNT = 1 << 17
GENERATION_TAG = re.compile(
    r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})"
)  # marks answers, and changes no text


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def limited(value: Any) -> Any:
    if (isinstance(value, str | list | tuple) and len(value) > LONGEST_TEXT) or (
        type(value) is int and abs(value) > LARGEST_COUNT
    ):
        refuse("it makes a text or a number past the limit")
    return value


def with_limits(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return limited(
            function(*map(limited, arguments), **{name: limited(x) for name, x in keywords.items()})
        )

    return call


class Generator(CodeGenerator):
    def visit_Concat(
        self, node: Any, frame: Any
    ) -> None:  # `~`, which the sandbox does not intercept
        self.write("environment.limited(")
        super().visit_Concat(node, frame)
        self.write(")")


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = Generator
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    limited = staticmethod(limited)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [
            len(x) if isinstance(x, str | list | tuple) else abs(limited(x))
            for x in (left, right)
            if operator == "*"
        ]
        if sizes and sizes[0] * sizes[1] > LONGEST_TEXT:
            refuse("it makes a text or a number past the limit")
        return limited(super().call_binop(context, operator, limited(left), limited(right)))

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return with_limits(super().call)(context, function, *arguments, **keywords)


@contextmanager
def deadline() -> Iterator[None]:
    end, earlier = time.monotonic() + MOST_SECONDS, sys.gettrace()

    def trace(frame: Any, event: str, argument: Any) -> Any:
        if time.monotonic() > end:
            refuse(f"it runs for more than {MOST_SECONDS} seconds")
        return trace if frame.f_code.co_filename == "<template>" else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


@lru_cache(4)
def compiled(source: str) -> Any:
    if len(source) > LONGEST_SOURCE:
        refuse(f"it is longer than {LONGEST_SOURCE:,} characters")
    sandbox = Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=["jinja2.ext.loopcontrols"],
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    sandbox.filters = {name: with_limits(function) for name, function in sandbox.filters.items()}
    sandbox.globals |= {
        "raise_exception": refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return sandbox.from_string(
        GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], source)
    )


def render(
    source: str,
    tokens: dict[str, str],
    turns: Sequence[tuple[str, str]],
    add_generation_prompt: bool,
) -> str:
    messages = [{"role": role, "content": content} for role, content in turns]
    values = {
        "messages": messages,
        "add_generation_prompt": add_generation_prompt,
        "tools": None,
        "documents": None,
    }
    pieces, size = [], 0
    try:
        template = compiled(source)
        with deadline():
            for piece in template.generate(tokens | values):
                pieces.append(piece)
                if (size := size + len(piece)) > LONGEST_TEXT:
                    refuse("its output is past the limit")
    except Exception as error:
        raise MiniclError(
            f"The model's chat template failed: {error!s:.300}. Mend the conversation, or pass --chat off."
        ) from error
    return "".join(pieces)
