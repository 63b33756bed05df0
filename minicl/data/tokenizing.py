"""From text to the token ids that a backbone reads, cut to length."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from ..messages import MiniclError, warn
from ..models.packing import Pair
from ..settings import Settings
from ..tokenizers import Tokenizer
from ..utils.seeds import derive_seed
from .task import Example

LONGEST_CUE = 40  # characters


@dataclass
class Encoder:
    tokenizer: Tokenizer
    settings: Settings
    before: list[int]  # what the backbone reads around a prompt
    after: list[int]
    eos_id: int  # ends an answer in training
    stop_ids: list[int]  # end an answer in generation
    context_length: int | None  # for prompt and answer together

    def encode(self, examples: Sequence[Example], where: str | None, answers: bool = True) -> list[Pair]:
        """Warns, naming `where`, of what was lost. With None it is silent, since counts are not private."""
        pairs = []
        cut_prompts = cut_instructions = cut_answers = unknown = 0
        room = self.settings.max_source_length - len(self.before) - len(self.after)
        for example in examples:
            prompt, answer, texts = self._ids(example.prompt), [], [example.prompt]
            if len(prompt) > room:
                prompt, lost_instruction = self._cut(prompt, example, room)
                cut_prompts, cut_instructions = cut_prompts + 1, cut_instructions + lost_instruction
            if answers:
                # Drawn by the prompt, so that no other example has a say.
                draw = derive_seed(self.settings.seed, "answer", example.prompt) % len(example.answers)
                texts.append(example.answers[draw])
                answer = self._ids(texts[1])
                cut_answers += len(answer) >= self.settings.max_target_length
                answer = [*answer[: self.settings.max_target_length - 1], self.eos_id]
            unknown += any(map(self.tokenizer.count_unknown, texts))
            prompt = self.before + prompt + self.after or [self.eos_id]
            pairs.append(Pair(array("i", prompt), array("i", answer)))
        self.check_context(max((len(pair.prompt) + len(pair.answer) for pair in pairs), default=0))
        source, target = self.settings.max_source_length, self.settings.max_target_length
        for count, what in (
            (cut_prompts, f"prompts were cut to {source} tokens (--max-source-length)"),
            (cut_instructions, "prompts lost part of their instruction too"),
            (cut_answers, f"answers were cut to {target} tokens (--max-target-length)"),
            (unknown, "examples hold characters that the model's vocabulary cannot represent"),
        ):
            if count and where is not None:
                warn(f"{where}: {count} of {len(examples)} {what}.")
        return pairs

    def encode_answer(self, example: Example, text: str) -> list[int]:
        """The ids of one answer to `example`, with its end token. It is never cut."""
        return [*self._ids(text), self.eos_id]

    def chat_template_for(self, examples: Sequence[Example]) -> bool:
        """Whether any of these examples is rendered with the model's chat template."""
        return False

    def stop_ids_for(self, examples: Sequence[Example]) -> list[int]:
        """The tokens that end an answer to these examples in generation."""
        return self.stop_ids

    def show(self, example: Example) -> str:
        """The prompt as the model reads it."""
        return example.prompt

    def count_cut(self, examples: Sequence[Example]) -> tuple[int, int]:
        """How many prompts, and how many answers, are too long."""
        room = self.settings.max_source_length - len(self.before) - len(self.after)
        prompts = sum(len(self._ids(example.prompt)) > room for example in examples)
        answers = sum(len(self._ids(example.answers[0])) >= self.settings.max_target_length for example in examples)
        return prompts, answers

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


def make_encoder(
    tokenizer: Tokenizer, settings: Settings, is_encoder_decoder: bool, stop_ids: Sequence[int], context: int
) -> Encoder:
    """`stop_ids` and `context` are what the model's configuration says."""
    stop_ids = [*stop_ids] if tokenizer.eos_id is None else [tokenizer.eos_id, *stop_ids]
    if not stop_ids:
        raise MiniclError("The model names no EOS token. Set eos_token_id in its config.json.")
    length = settings.max_source_length
    if is_encoder_decoder:
        if length > max(context, Settings.max_source_length):
            warn(f"This T5 was trained on {context} tokens. Prompts of {length} work, but it may read them worse.")
        return Encoder(tokenizer, settings, [], stop_ids[:1], stop_ids[0], stop_ids, None)
    start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    encoder = Encoder(tokenizer, settings, start, [], stop_ids[0], stop_ids, context)
    if length > Settings.max_source_length:  # with the default, only a prompt that is too long is refused
        encoder.check_context(length)
    return encoder
