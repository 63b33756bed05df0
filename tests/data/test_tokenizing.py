"""What tokenizing loses: the end of a long answer, unknown characters and white space."""

import pytest
from tiny import make_model, tokenizer_of

from minicl import Learner, MiniclError, MiniclWarning, Task
from minicl.data.example import Example


def test_a_cut_answer_has_the_longest_length_and_is_not_taught_to_end(model):
    examples = [Example("the cat", ("quick brown fox jumps over the lazy dog",))]
    (whole,) = tokenizer_of(Learner(model)).encode(examples, "Task")
    tokenizer = tokenizer_of(Learner(model, max_target_length=4))
    with pytest.warns(MiniclWarning, match="answers were cut to 4 tokens"):
        (cut,) = tokenizer.encode(examples, "Task")
    assert list(cut.answer) == list(whole.answer[:4])


WORDS = ["cat", "dog", "fox", "mat", "sat", "lazy", "quick", "brown", "over", "jumps"]
RUSSIAN = ["кот", "пёс", "лиса", "ковёр", "сидел", "лень", "быстро", "бурый", "над", "прыжок"]
CODE = "for a in b:\n    a"


def task_of(prompts=WORDS, answer="the {}", **options):
    rows = [(prompt, answer.replace("{}", word)) for prompt, word in zip(prompts, WORDS)]
    return Task("a", rows, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("task", "message"),
    [
        (task_of(RUSSIAN), "cannot read .*'к'"),
        (task_of([f"say what the text below is about. {x}" for x in RUSSIAN]), "cannot read"),
        (task_of(answer='{"a": "{}"}'), "cannot write 100.0% .*'{'"),
        (task_of(answer="milk\n{}"), "line breaks"),
        (task_of(answer=CODE + " {}"), "cannot write"),
        (Task("a", list(zip(WORDS, "好坏" * 5))), "labels '坏' and '好'"),
    ],
)
def test_text_that_the_model_lacks_is_refused_and_another_model_keeps_it(t5, llama, task, message):
    with pytest.raises(MiniclError, match=message + ".*--model"):
        Learner(t5).prepare(task)
    prepared = Learner(llama).prepare(task)
    first = task.train[0]
    assert list(map(prepared.tokenizer.decode, prepared.train[0])) == [first.prompt, *first.answers]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "task",
    [
        task_of([f"the {x} 🙂 sat on a café mat" for x in WORDS]),
        task_of(answer="the {}.\n\na dog."),
        Task("a", list(zip(WORDS, ["café", "tea"] * 5))),
        task_of(answer="{}{", layout="trace"),
    ],
)
def test_a_loss_that_does_not_matter_is_accepted(t5, task):
    assert Learner(t5).prepare(task).train


def test_a_few_answers_that_the_model_cannot_write_get_one_warning(t5):
    task = Task("a", [*task_of().train, ("a", "🙂")], [("b", "🙂")])
    with pytest.warns(MiniclWarning, match="cannot write 9.1%") as caught:
        Learner(t5).prepare(task)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_reasoning_that_the_model_cannot_write_can_be_left_out(t5):
    task = task_of(answer="<think>да</think>{}")
    with pytest.raises(MiniclError, match="--thinking off"):
        Learner(t5).prepare(task)
    prepared = Learner(t5, thinking="off").prepare(task)
    assert prepared.tokenizer.decode(prepared.train[0].answer) == "cat"


@pytest.mark.filterwarnings("error")
def test_a_private_task_is_judged_by_its_test_split(t5):
    learner, plain, foreign = Learner(t5, "olora"), task_of().train, task_of(RUSSIAN).train
    assert learner.prepare(Task("a", foreign, plain), dp_epsilon=8, batch_size=2).train
    with pytest.raises(MiniclError, match="cannot read"):
        learner.prepare(Task("a", plain, foreign), dp_epsilon=8, batch_size=2)


def test_indentation_is_kept_by_the_tokenizer_that_can(tmp_path):
    model, task = make_model(tmp_path, "llama"), task_of(answer=CODE + " {}")
    transformers = pytest.importorskip("transformers")
    transformers.LlamaTokenizer.from_pretrained(model).save_pretrained(tmp_path / "converted")
    with (model / "tokenizer.model").open("ab") as file:
        file.write(b"\x1a\x02\x20\x01")  # normalizer_spec { remove_extra_whitespaces: true }
    with pytest.raises(MiniclError, match="indentation"):
        Learner(model).prepare(task)
    (tmp_path / "converted/tokenizer.json").rename(model / "tokenizer.json")
    prepared = Learner(model).prepare(task)
    assert prepared.tokenizer.decode(prepared.train[0].answer) == CODE + " cat"
    earlier = Learner(model).prepare(task, rules=3)
    assert earlier.tokenizer.decode(earlier.train[0].answer) == "for a in b:\n a cat"
