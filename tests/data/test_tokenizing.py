"""Answers are cut to their limit."""

import pytest
from tiny import tokenizer_of

from minicl import Learner, MiniclWarning
from minicl.data.example import Example


def test_a_cut_answer_has_the_longest_length_with_its_end_token(model):
    examples = [Example("the cat", ("quick brown fox jumps over the lazy dog",))]
    (whole,) = tokenizer_of(Learner(model)).encode(examples, "Task")
    tokenizer = tokenizer_of(Learner(model, max_target_length=4))
    with pytest.warns(MiniclWarning, match="answers were cut to 4 tokens"):
        (cut,) = tokenizer.encode(examples, "Task")
    assert list(cut.answer) == [*whole.answer[:3], tokenizer.vocabulary.eos_id]
