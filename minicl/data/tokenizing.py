"""Turn examples into the token ids that a backbone reads, cut to length."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice

from ..core.messages import MiniclError, warn
from ..core.models.tokens import Pair, PromptIds
from ..core.tokenizers import Tokenizer
from ..core.utils.seeds import derive_seed
from ..replies import split_reasoning
from ..settings import Settings, Tokenization
from .chat.conversations import Turns
from .chat.format import ChatFormat
from .example import CUT_LEFT, Example

LONGEST_CUE = 40  # characters of a last line, such as "Answer:", that is kept when cutting
MOST_ROUTED_TURNS = 8
ROUTED_OPENING = 32  # tokens
LOST_LINE_BREAKS = "answers lose their line breaks, for which this model has no token"
LOST_REASONING = (
    "answers lose their reasoning (reasoning_content, thinking or <think>), since thinking is off "
    "or the chat template has no place for it. To learn it, give --thinking on"
)
UNKNOWN_CHARACTERS = "examples hold characters that the model's vocabulary cannot represent"
SPELLED_TOKEN = "examples spell a special token, which stays text unless you give --special-tokens"


@dataclass(frozen=True)
class Vocabulary:
    """What tokenization needs to know about the model. It is the same for all tasks."""

    tokenizer: Tokenizer
    is_encoder_decoder: bool
    stop_ids: Sequence[int]  # from the model's configuration
    context_length: int
    seed: int  # chooses among an example's alternative answers
    rows: int  # of the embedding table, as it was loaded
    on_new_token: Callable[[], None]  # called for an id that the table lacks


class ExampleTokenizer:
    """Tokenizes examples with one task's settings. `TaskDefinition.tokenizer` returns one."""

    def __init__(self, vocabulary: Vocabulary, settings: Tokenization) -> None:
        self.vocabulary, self.settings = vocabulary, settings
        self.tokenizer = tokenizer = vocabulary.tokenizer
        self.stop_ids = list(vocabulary.stop_ids)  # these end an answer in generation
        if tokenizer.eos_id is not None:
            self.stop_ids.insert(0, tokenizer.eos_id)
        if not self.stop_ids:
            raise MiniclError("The model names no EOS token. Set eos_token_id in its config.json.")
        self.eos_id = self.stop_ids[0]  # this ends an answer in training
        self.is_chatting = False  # whether any prompt has gone through the chat template
        self.before: list[int] = []  # the tokens around every prompt
        self.after: list[int] = []
        if vocabulary.is_encoder_decoder:
            self.after = [self.eos_id]
        elif tokenizer.bos_id is not None:
            self.before = [tokenizer.bos_id]

        # With the default length, only a prompt that is really too long is refused.
        length, context = settings.max_source_length, vocabulary.context_length
        if length > Settings.max_source_length:
            self.check_context(length)
            if length > context:
                warn(
                    f"This T5 was trained on {context} tokens. Prompts of {length} work, "
                    "but it may read them worse."
                )

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.settings)

    def turns_of(self, example: Example) -> Turns | None:
        """Return the example's turns if it goes through the chat template, and otherwise None."""
        mode = self.settings.chat
        if mode == "on" and not self.chat.source:
            raise MiniclError(
                "--chat on needs a chat template, and this model has none. "
                "Choose an instruction model."
            )
        if mode == "off" or not (example.messages or mode == "on") or not self.chat.source:
            return None
        if not self.is_chatting:
            self.is_chatting = True
            self.stop_ids = [*self.stop_ids, self.end_id(is_chat=True)]
        return example.messages or (("user", example.prompt),)

    def end_id(self, is_chat: bool) -> int:
        end_of_turn = self.chat.around_answer.end_id if is_chat else None
        return self.eos_id if end_of_turn is None else end_of_turn

    def encode(
        self, examples: Sequence[Example], where: str | None, answers: bool = True
    ) -> list[Pair]:
        """Tokenize examples, and warn about anything that was lost.

        `where` names the examples in the warnings. None suppresses them, as private data requires.
        """
        pairs, losses = self.measure(examples, answers)
        if where is not None:
            for what, count in losses.items():
                warn(f"{where}: {count} of {len(examples)} {what}.")
        return pairs

    def measure(
        self, examples: Sequence[Example], answers: bool = True
    ) -> tuple[list[Pair], Counter[str]]:
        """Tokenize examples, and count how many of them lost what."""
        pairs, losses, answer_lengths = [], Counter[str](), []
        special, longest = self.settings.special_tokens, self.settings.max_target_length
        loses_line_breaks = "\n" not in self.tokenizer.decode(self.tokenizer.encode("a\nb"))
        has_unknown = cache(lambda text: self.tokenizer.count_unknown(text, special) > 0)
        spells_token = cache(self.tokenizer.special_in)  # conversations repeat their turns
        for example in examples:
            if example.is_document:
                pairs += self.pieces(example.prompt, answers)
                continue
            prompt = self.prompt_ids(example, losses)
            answer, texts = [], [text for _, text in example.messages or [("", example.prompt)]]
            if answers:
                text = self.training_answer(example)
                texts.append(text)
                *answer, end = self.answer_ids(example, text)
                answer_lengths.append(len(answer) + 1)
                answer = [*answer[: longest - 1], end]
                losses[LOST_LINE_BREAKS] += loses_line_breaks and "\n" in text.strip()
                losses[LOST_REASONING] += self.as_learned(text) != text
            losses[UNKNOWN_CHARACTERS] += any(map(has_unknown, texts))
            losses[SPELLED_TOKEN] += not special and any(map(spells_token, texts))
            pairs.append(Pair(self.with_turns(prompt, example), array("i", answer)))

        if cut := sum(length > longest for length in answer_lengths):
            advice = f" {max(answer_lengths)} would fit all" if 2 * cut > len(examples) else ""
            losses[f"answers were cut to {longest} tokens (--max-target-length{advice})"] = cut
        self.check_ids([ids for pair in pairs for ids in pair])
        self.check_context(max((len(x.prompt) + len(x.answer) for x in pairs), default=0))
        return pairs, +losses

    def with_turns(self, ids: list[int], example: Example) -> PromptIds:
        prompt = PromptIds("i", ids)
        if turns := example.messages or self.turns_of(example):
            said = (text for role, text in reversed(turns) if role == "user")
            prompt.turns = tuple(islice(said, MOST_ROUTED_TURNS))
            prompt.system = turns[0][1] if turns[0][0] == "system" else ""
        return prompt

    def pieces(self, text: str, answers: bool) -> list[Pair]:
        """Split a document so that each token is predicted once. Without `answers`, only begin."""
        if self.vocabulary.is_encoder_decoder:
            raise MiniclError(
                "--documents needs a decoder-only model, such as LLaMA. T5 is not one."
            )
        ids = [*(self.before or [self.eos_id]), *self._ids(text), self.eos_id]
        size, pairs = self.settings.max_source_length - 1, []
        for start in range(0, len(ids) - 1 if answers else 1, size):
            prompt, answer = PromptIds("i", [ids[start]]), ids[start + 1 : start + 1 + size]
            prompt.opening = [*self.before, *answer[:ROUTED_OPENING]]
            pairs.append(Pair(prompt, array("i", answer if answers else [])))
        return pairs

    def as_learned(self, answer: str) -> str:
        return split_reasoning(answer)[1] if self.settings.thinking == "off" else answer

    def training_answer(self, example: Example) -> str:
        """Choose among alternative answers by the prompt, so that other examples have no effect."""
        draw = derive_seed(self.vocabulary.seed, "answer", example.prompt)
        return example.answers[draw % len(example.answers)]

    def prompt_ids(self, example: Example, losses: Counter[str]) -> list[int]:
        length = self.settings.max_source_length
        was_cut = f"prompts were cut to {length} tokens (--max-source-length)"
        if turns := self.turns_of(example):
            ids, is_cut = self.chat.fit(turns, example.tools, length)
            losses[was_cut] += is_cut
            return ids

        ids = self._ids(example.prompt)
        room = length - len(self.before) - len(self.after)
        if len(ids) > room:
            ids, lost_instruction = self._cut(ids, example, room)
            losses[was_cut] += 1
            losses["prompts lost part of their instruction too"] += lost_instruction
        if self.settings.rules > 1:  # the text may spell these tokens itself
            if self.before and ids[:1] == self.before:
                ids = ids[1:]
            if self.after and ids[-1:] == self.after:
                ids = ids[:-1]
        return self.before + ids + self.after or [self.eos_id]

    def answer_ids(self, example: Example, text: str) -> list[int]:
        """Tokenize an answer with its end token, without cutting it."""
        is_chat = self.turns_of(example) is not None
        text = self.as_learned(self.without_end(text))
        ids = self.chat.answer_ids(text, example.tools) if is_chat else self._ids(text)
        return [*(self.choice_ids(example, text) if example.choices else ids), self.end_id(is_chat)]

    def choice_ids(self, example: Example, text: str) -> list[int]:
        """Tokenize one of a row's choices. For a decoder, it continues the prompt after a space."""
        if self.turns_of(example):
            return self.chat.answer_ids(text) or [self.end_id(is_chat=True)]
        if self.vocabulary.is_encoder_decoder or example.prompt[-1:].isspace():
            return self._ids(text) or [self.eos_id]
        start = example.prompt[-LONGEST_CUE:]
        before, ids = self._ids(start), self._ids(f"{start} {text}")
        return ids[len(before) :] if ids[: len(before)] == before != ids else self._ids(f" {text}")

    def without_end(self, text: str) -> str:
        """Remove an end token that an answer spells. Training adds one, and generation omits it."""
        if self.settings.special_tokens and self.settings.rules > 1:
            start = text.rstrip().rfind("<")
            if start >= 0 and self.tokenizer.token_id(text[start:].rstrip()) in self.stop_ids:
                return text[:start].rstrip()
        return text

    def decode(self, ids: Sequence[int]) -> str:
        return self.without_markup(self.tokenizer.decode(ids))

    def without_markup(self, text: str) -> str:
        return self.chat.answer_text(text) if self.is_chatting else text

    def show(self, example: Example) -> str:
        """Return the prompt as the model reads it, before any cut."""
        turns = self.turns_of(example)
        return self.chat.render(turns, tools=example.tools) if turns else example.prompt

    def show_answer(self, example: Example) -> str:
        answer = self.as_learned(example.answers[0])
        is_rendered = self.turns_of(example) and self.settings.rules > 2
        return self.chat.rendered_answer(answer, bool(example.tools)) if is_rendered else answer

    def check_ids(self, sequences: Sequence[Sequence[int]]) -> None:
        rows = self.vocabulary.rows
        if self.tokenizer.size > rows and any(max(ids, default=0) >= rows for ids in sequences):
            self.vocabulary.on_new_token()

    def check_context(self, length: int) -> None:
        context = self.vocabulary.context_length
        if length > context and not self.vocabulary.is_encoder_decoder:
            raise MiniclError(
                f"A prompt and its answer may take {length} tokens, past the model's context "
                f"length of {context}. Lower --max-source-length or the answers' length."
            )

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, self.settings.special_tokens)

    def _cut(self, ids: list[int], example: Example, room: int) -> tuple[list[int], bool]:
        """Drop the end of the input. Also return whether the text around it had to shrink."""
        if example.input_span == CUT_LEFT:
            return ids[len(ids) - room :], False
        text = example.prompt
        last_line = text.rstrip().rfind("\n")
        has_cue = last_line > 0 and len(text) - last_line <= LONGEST_CUE
        start, end = example.input_span or (0, last_line if has_cue else len(text))
        head, tail = len(self._ids(text[:start])), len(self._ids(text[end:]))
        if head + tail < room:
            return ids[: room - tail] + ids[len(ids) - tail :], False
        # Keep some of the input, or every prompt of the task would be the same.
        tail = min(tail, room // 4)
        kept_input = ids[head : len(ids) - tail][: (room - tail + 1) // 2]
        kept_head = ids[: min(head, room - tail - len(kept_input))]
        return kept_head + kept_input + ids[len(ids) - tail :], True
