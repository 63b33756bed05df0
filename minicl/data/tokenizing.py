"""From text to the token ids that a backbone reads, cut to length."""

import copy
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..messages import MiniclError, warn
from ..models.packing import Pair
from ..settings import Settings
from ..tokenizers import Tokenizer
from ..utils.seeds import derive_seed
from .chat_format import ChatFormat
from .conversations import Turns
from .task import CUT_LEFT, Example, Task

LONGEST_CUE = 40  # characters


@dataclass
class ExampleTokenizer:
    tokenizer: Tokenizer
    settings: Settings
    before: list[int]  # what the backbone reads around a prompt
    after: list[int]
    eos_id: int  # ends an answer in training
    stop_ids: list[int]  # end an answer in generation
    context_length: int | None  # for prompt and answer together
    on_new_token: Callable[[], None] | None = None  # called for an id that the model's table lacks
    rows: int = 0  # of that table
    is_chatting: bool = False  # whether a prompt has gone through the chat template

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.settings.special_tokens)

    def turns_of(self, example: Example) -> Turns | None:
        """None unless the example goes through the chat template."""
        mode = self.settings.chat
        if mode == "on" and not self.chat.source:
            raise MiniclError(
                "--chat on needs a chat template, and this model has none. Choose an instruction model."
            )
        if mode == "off" or not (example.messages or mode == "on") or not self.chat.source:
            return None
        if not self.is_chatting:
            self.is_chatting = True
            self.stop_ids = [*self.stop_ids, self.end_id(is_chat=True)]
        return example.messages or (("user", example.prompt),)

    def end_id(self, is_chat: bool) -> int:
        own = self.chat.around_answer[3] if is_chat else None
        return self.eos_id if own is None else own

    def encode(
        self, examples: Sequence[Example], where: str | None, answers: bool = True
    ) -> list[Pair]:
        """Warns, naming `where`, of what was lost. With None it is silent, since counts are not private."""
        pairs, losses = self.measure(examples, answers)
        for what, count in losses.items() if where is not None else ():
            warn(f"{where}: {count} of {len(examples)} {what}.")
        return pairs

    def measure(
        self, examples: Sequence[Example], answers: bool = True
    ) -> tuple[list[Pair], Counter[str]]:
        """The pairs, and how many examples lost what."""
        pairs, losses, answer_lengths = [], Counter[str](), []
        special, target = self.settings.special_tokens, self.settings.max_target_length
        loses_line_breaks = "\n" not in self.tokenizer.decode(self.tokenizer.encode("a\nb"))
        for example in examples:
            prompt, answer, texts = self.prompt_ids(example, losses), [], [example.prompt]
            if answers:
                # Drawn by the prompt, so that no other example has a say.
                draw = derive_seed(self.settings.seed, "answer", example.prompt) % len(
                    example.answers
                )
                texts.append(example.answers[draw])
                *answer, end = self.answer_ids(example, texts[1])
                answer_lengths.append(len(answer) + 1)
                answer = [*answer[: target - 1], end]
                losses["answers lose their line breaks, for which this model has no token"] += (
                    loses_line_breaks and "\n" in texts[1].strip()
                )
            is_unknown = any(self.tokenizer.count_unknown(text, special) for text in texts)
            losses["examples hold characters that the model's vocabulary cannot represent"] += (
                is_unknown
            )
            if not special and any(map(self.tokenizer.special_in, texts)):
                losses[
                    "examples spell a special token, which stays text unless you give --special-tokens"
                ] += 1
            pairs.append(Pair(array("i", prompt), array("i", answer)))
        if cut := sum(length > target for length in answer_lengths):
            mend = f" {max(answer_lengths)} would fit all" if 2 * cut > len(examples) else ""
            losses[f"answers were cut to {target} tokens (--max-target-length{mend})"] = cut
        self.check_ids([ids for pair in pairs for ids in pair])
        self.check_context(max((len(pair.prompt) + len(pair.answer) for pair in pairs), default=0))
        return pairs, +losses

    def prompt_ids(self, example: Example, losses: Counter[str]) -> list[int]:
        length = self.settings.max_source_length
        was_cut = f"prompts were cut to {length} tokens (--max-source-length)"
        if turns := self.turns_of(example):
            ids = self.chat.prompt_ids(turns)
            losses[was_cut] += len(ids) > length
            return ids if len(ids) <= length else self.chat.fit(turns, length)
        ids, room = self._ids(example.prompt), length - len(self.before) - len(self.after)
        if len(ids) > room:
            ids, lost_instruction = self._cut(ids, example, room)
            losses[was_cut] += 1
            losses["prompts lost part of their instruction too"] += lost_instruction
        if self.settings.rules > 1:  # the text may spell these tokens itself
            ids = ids[1:] if self.before and ids[:1] == self.before else ids
            ids = ids[:-1] if self.after and ids[-1:] == self.after else ids
        return self.before + ids + self.after or [self.eos_id]

    def answer_ids(self, example: Example, text: str) -> list[int]:
        """With the end token, and never cut."""
        is_chat, text = self.turns_of(example) is not None, self.without_end(text)
        return [*(self.chat.answer_ids(text) if is_chat else self._ids(text)), self.end_id(is_chat)]

    def without_end(self, text: str) -> str:
        """An answer may spell its own end token, which training adds and generation never shows."""
        if self.settings.special_tokens and self.settings.rules > 1:
            start = text.rstrip().rfind("<")
            if start >= 0 and self.tokenizer.token_id(text[start:].rstrip()) in self.stop_ids:
                return text[:start].rstrip()
        return text

    def scorable(self, task: Task) -> Task:
        """With answers as the model can give them."""
        if not self.settings.special_tokens:
            return task
        task = copy.copy(task)
        for split in ("train", "dev", "test"):
            examples = getattr(task, split)
            setattr(
                task,
                split,
                [replace(x, answers=tuple(map(self.without_end, x.answers))) for x in examples],
            )
        task.labels = task.labels and sorted(set(map(self.without_end, task.labels)))
        return task

    def decode(self, ids: Sequence[int]) -> str:
        text = self.tokenizer.decode(ids)
        return self.chat.answer_text(text) if self.is_chatting else text

    def show(self, example: Example) -> str:
        """The prompt as the model reads it, before any cut."""
        turns = self.turns_of(example)
        return self.chat.render(turns) if turns else example.prompt

    def check_ids(self, sequences: Sequence[Sequence[int]]) -> None:
        if (
            self.on_new_token
            and self.tokenizer.size > self.rows
            and any(max(ids, default=0) >= self.rows for ids in sequences)
        ):
            self.on_new_token()

    def check_context(self, length: int) -> None:
        if self.context_length is not None and length > self.context_length:
            raise MiniclError(
                f"A prompt and its answer may take {length} tokens, past the model's context length of "
                f"{self.context_length}. Lower --max-source-length or the answers' length."
            )

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, self.settings.special_tokens)

    def _cut(self, ids: list[int], example: Example, room: int) -> tuple[list[int], bool]:
        """Drops the end of the input, and says whether the text around it had to shrink as well."""
        if example.input_span == CUT_LEFT:
            return ids[len(ids) - room :], False
        text = example.prompt
        last_line = text.rstrip().rfind("\n")
        has_cue = last_line > 0 and len(text) - last_line <= LONGEST_CUE
        start, end = example.input_span or (0, last_line if has_cue else len(text))
        head, tail = len(self._ids(text[:start])), len(self._ids(text[end:]))
        if head + tail < room:
            return ids[: room - tail] + ids[len(ids) - tail :], False
        # Without any of its input, every prompt of the task would be the same.
        tail = min(tail, room // 4)
        own = ids[head : len(ids) - tail][: (room - tail + 1) // 2]
        return ids[: min(head, room - tail - len(own))] + own + ids[len(ids) - tail :], True


def make_example_tokenizer(
    tokenizer: Tokenizer,
    settings: Settings,
    is_encoder_decoder: bool,
    stop_ids: Sequence[int],
    context: int,
) -> ExampleTokenizer:
    """`stop_ids` and `context` are what the model's configuration says."""
    stop_ids = [*stop_ids] if tokenizer.eos_id is None else [tokenizer.eos_id, *stop_ids]
    if not stop_ids:
        raise MiniclError("The model names no EOS token. Set eos_token_id in its config.json.")
    length = settings.max_source_length
    if is_encoder_decoder:
        if length > max(context, Settings.max_source_length):
            warn(
                f"This T5 was trained on {context} tokens. Prompts of {length} work, but it may read them worse."
            )
        return ExampleTokenizer(tokenizer, settings, [], stop_ids[:1], stop_ids[0], stop_ids, None)
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    encoder = ExampleTokenizer(tokenizer, settings, start, [], stop_ids[0], stop_ids, context)
    if (
        length > Settings.max_source_length
    ):  # with the default, only a prompt that is too long is refused
        encoder.check_context(length)
    return encoder
