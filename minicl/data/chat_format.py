"""A conversation as token ids, in the model's own chat template."""

from bisect import bisect_left
from functools import cached_property

from ..messages import MiniclError
from ..tokenizers import Tokenizer
from .conversations import Turns

PROBE_QUESTION, PROBE_ANSWER = ("user", "Q"), "zqanswerqz"


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, special_tokens: bool) -> None:
        self.tokenizer, self.special_tokens = tokenizer, special_tokens
        self.source, self.tokens = tokenizer.chat_template()

    def render(self, turns: Turns, add_generation_prompt: bool = True) -> str:
        from ..tokenizers.chat import render  # jinja2 is slow to import, and only chats need it

        return render(self.source or "", self.tokens, turns, add_generation_prompt)

    def shield(self, text: str) -> str:
        return text if self.special_tokens else self.tokenizer.shield(text)

    def prompt_ids(self, turns: Turns) -> list[int]:
        return self.tokenizer.encode_markup(
            self.render(tuple((role, self.shield(text)) for role, text in turns))
        )

    @cached_property
    def around_answer(self) -> tuple[str, str, str, int | None]:
        """A prompt, what the template puts between that and an answer, what follows the answer, and the end token."""
        prompt = self.render((PROBE_QUESTION,))
        before, _, after = self.render(
            (PROBE_QUESTION, ("assistant", PROBE_ANSWER)), False
        ).partition(PROBE_ANSWER)
        end = self.tokenizer.special_in(after)
        lead = before[len(prompt) :] if before.startswith(prompt) else ""
        return (
            prompt,
            lead,
            after.partition(end)[0] if end else "",
            self.tokenizer.token_id(end or ""),
        )

    def answer_ids(self, text: str) -> list[int]:
        """As they are after a prompt, which for a leading space is not as they are alone. Without the end token."""
        prompt, lead, trail, _ = self.around_answer
        answer = lead + self.shield(text) + trail
        start, whole = (
            self.tokenizer.encode_markup(prompt),
            self.tokenizer.encode_markup(prompt + answer),
        )
        return (
            whole[len(start) :]
            if whole[: len(start)] == start
            else self.tokenizer.encode_markup(answer)
        )

    def answer_text(self, text: str) -> str:
        """A generated answer without the template's own additions."""
        _, lead, trail, _ = self.around_answer
        return text.removeprefix(lead).removesuffix(trail)

    def fit(self, turns: Turns, room: int) -> list[int]:
        """Drops the oldest turns, then the ends of the longest texts. The markup and the system's turn stay."""
        system = turns[:1] if turns[0][0] == "system" else ()
        starts = [place for place, (role, _) in enumerate(turns) if role == "user"] or [len(system)]
        first = bisect_left(
            starts[:-1],
            True,
            key=lambda start: len(self.prompt_ids(system + turns[start:])) <= room,
        )
        kept = list(system + turns[starts[first] :])
        while len(ids := self.prompt_ids(tuple(kept))) > room:
            texts = [self.tokenizer.encode(text) for _, text in kept]
            lengths = sorted([0, *map(len, texts)])
            place = max(range(len(kept)), key=lambda index: len(texts[index]))
            if lengths[-1] <= 1:
                raise MiniclError(
                    f"The chat template alone needs more than {room} tokens. Raise --max-source-length."
                )
            # No text shrinks far below the others.
            length = max(lengths[-1] - (len(ids) - room), min(lengths[-2], lengths[-1] * 3 // 4), 1)
            shorter = self.tokenizer.decode(texts[place][:length])
            kept[place] = kept[place][0], shorter[: len(kept[place][1]) - 1]
        return ids
