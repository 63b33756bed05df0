"""Convert conversations to token ids with the model's own chat template."""

from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

from ..messages import MiniclError
from ..tokenizers import Tokenizer
from .conversations import Turns

# A dummy exchange, which is rendered to find out what the template puts around an answer.
PROBE_QUESTION = ("user", "Q")
PROBE_ANSWER = "zqanswerqz"


class AnswerMarkup(NamedTuple):
    prompt: str  # the rendered dummy question
    prefix: str  # the text between the prompt and an answer
    suffix: str  # the text between an answer and the end token
    end_id: int | None


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, special_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.special_tokens = special_tokens
        self.source, self.tokens = tokenizer.chat_template()

    def render(self, turns: Turns, add_generation_prompt: bool = True) -> str:
        from ..tokenizers.chat import render  # jinja2 is slow to import, and only chats need it

        return render(self.source or "", self.tokens, turns, add_generation_prompt)

    def shield(self, text: str) -> str:
        return text if self.special_tokens else self.tokenizer.shield(text)

    def prompt_ids(self, turns: Turns) -> list[int]:
        shielded = tuple((role, self.shield(text)) for role, text in turns)
        return self.tokenizer.encode_markup(self.render(shielded))

    @cached_property
    def around_answer(self) -> AnswerMarkup:
        """The markup that the template puts around an answer."""
        prompt = self.render((PROBE_QUESTION,))
        exchange = (PROBE_QUESTION, ("assistant", PROBE_ANSWER))
        rendered = self.render(exchange, add_generation_prompt=False)
        before, _, after = rendered.partition(PROBE_ANSWER)
        prefix = before[len(prompt) :] if before.startswith(prompt) else ""
        end_token = self.tokenizer.special_in(after)
        suffix = after.partition(end_token)[0] if end_token else ""
        return AnswerMarkup(prompt, prefix, suffix, self.tokenizer.token_id(end_token or ""))

    def answer_ids(self, text: str) -> list[int]:
        """Returns the ids of an answer, without the end token.

        The answer is encoded after a prompt, since on its own it might gain a leading space.
        """
        markup = self.around_answer
        answer = markup.prefix + self.shield(text) + markup.suffix
        prompt_ids = self.tokenizer.encode_markup(markup.prompt)
        ids = self.tokenizer.encode_markup(markup.prompt + answer)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        return self.tokenizer.encode_markup(answer)

    def answer_text(self, text: str) -> str:
        """Removes the template's markup from a generated answer."""
        markup = self.around_answer
        return text.removeprefix(markup.prefix).removesuffix(markup.suffix)

    def fit(self, turns: Turns, room: int) -> list[int]:
        """Returns the ids of a conversation, shortened to at most `room` tokens.

        The oldest turns are dropped first, except for the system turn. Then the longest texts are
        truncated. The template's markup is always kept.
        """
        system = turns[:1] if turns[0][0] == "system" else ()
        starts = [index for index, (role, _) in enumerate(turns) if role == "user"] or [len(system)]

        def fits(start: int) -> bool:
            return len(self.prompt_ids(system + turns[start:])) <= room

        # Start at the earliest user turn from which the rest fits, or else at the last one.
        start = starts[bisect_left(starts[:-1], True, key=fits)]
        kept = list(system + turns[start:])
        while len(ids := self.prompt_ids(tuple(kept))) > room:
            encoded = [self.tokenizer.encode(text) for _, text in kept]
            lengths = [len(tokens) for tokens in encoded]
            runner_up, longest = sorted([0, *lengths])[-2:]
            if longest <= 1:
                raise MiniclError(
                    f"The chat template alone needs more than {room} tokens. "
                    "Raise --max-source-length."
                )
            # Cut the excess from the longest text, but not to far below the length of the others.
            excess = len(ids) - room
            length = max(longest - excess, min(runner_up, longest * 3 // 4), 1)
            index = lengths.index(longest)
            role, text = kept[index]
            shorter = self.tokenizer.decode(encoded[index][:length])
            kept[index] = (role, shorter[: len(text) - 1])  # always shrinks, so the loop ends
        return ids
