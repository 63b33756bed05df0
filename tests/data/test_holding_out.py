"""Which rows are held out, and how a delivery joins its task."""

import pytest
from routed_run import write

from minicl import MiniclError, Task, load_task
from minicl.data.deliveries import with_delivery
from minicl.data.holding_out import choose_dev

pytestmark = pytest.mark.filterwarnings("error")
ROWS = [(f"p{number}", "ab"[number % 2]) for number in range(40)]


def prompts(examples):
    return [example.prompt for example in examples]


def deliver(learned, more, trained=()):
    return with_delivery(learned, more, trained, keep_test=False, is_private=False, holds_out=True)


def test_the_released_rows_are_held_out(tmp_path):
    """A saved run resumes only if its file gives the same splits again."""
    path = write(tmp_path / "a.csv", [("text", "label"), *ROWS])
    assert prompts(load_task(path).test) == ["p0", "p9", "p11", "p22"]
    assert prompts(load_task(path, validate=True).test) == [
        "p1",
        "p3",
        "p5",
        "p13",
        "p14",
        "p20",
        "p28",
    ]
    assert prompts(choose_dev(Task("a", ROWS), 0, False, False)[1]) == ["p2", "p11", "p31", "p37"]


def test_copies_of_a_prompt_are_never_in_both_train_and_dev():
    train, dev = choose_dev(Task("a", ROWS * 3), 0, False, False)
    assert len(dev) == 12
    assert not set(train) & set(dev)
    with pytest.raises(MiniclError, match="--select last"):
        choose_dev(Task("a", ROWS[:1] * 3), 0, False, False)


def test_a_delivery_tests_each_new_label_and_no_row_that_was_trained_on():
    learned = Task("a", ROWS, [("t", "a")])
    trained = {example.digest for example in learned.train}
    more = Task("more", [*ROWS, ("x", "c"), ("y", "c"), ("z", "d")])
    task = deliver(learned, more, trained)
    assert [example.answers for example in task.test] == [("a",), ("c",)]
    assert task.labels == ["a", "b", "c", "d"]


def test_the_order_of_a_delivery_does_not_change_its_test_rows():
    learned = Task("a", [("q", "a"), ("r", "b")], [("t", "a")])
    one, other = (deliver(learned, Task("more", rows)) for rows in (ROWS, ROWS[::-1]))
    assert len(one.test) == 5
    assert set(one.test) == set(other.test)


def test_new_train_and_dev_rows_get_the_template(tmp_path):
    for folder, splits in (("old", ["train", "test"]), ("new", ["train", "dev"])):
        (tmp_path / folder).mkdir()
        for split in splits:
            write(tmp_path / folder / f"{split}.csv", [("text", "label"), (folder + split, "x")])
    learned = load_task(tmp_path / "old", template="Sort {text} now")
    task = deliver(learned, load_task(tmp_path / "new", need_test=False))
    assert prompts(task.train + task.dev) == ["Sort newtrain now", "Sort newdev now"]
