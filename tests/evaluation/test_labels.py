from minicl import Task
from minicl.evaluation.labels import commonest_confusions, count_confusions, precision_and_recall


def test_precision_recall_and_confusions():
    expected = ["up", "up", "up", "down", "down", "flat"]
    answers = ["Up.", "down", "down", "down", "sideways", "up"]
    task = Task("t", test=[(str(i), x) for i, x in enumerate(expected)], labels=expected)
    counts = count_confusions(task.define(), task.test, answers)
    assert precision_and_recall(counts, ["new"]) == {
        "down": {"precision": 100 / 3, "recall": 50, "rows": 2},
        "flat": {"precision": None, "recall": 0, "rows": 1},
        "new": {"precision": None, "recall": None, "rows": 0},
        "up": {"precision": 50, "recall": 100 / 3, "rows": 3},
    }
    assert [tuple(each.values()) for each in commonest_confusions(counts)] == [
        ("up", "down", 2),
        ("down", None, 1),
        ("flat", "up", 1),
    ]
