import pytest

from minicl.evaluation.matrix import (
    display_width,
    format_matrix,
    format_results,
    format_scores,
    forward_transfer,
    summarize,
)


def results(matrix, stages, **changes):
    return {
        "tasks": list(dict.fromkeys(stages)),
        "stages": numbers(stages),
        "matrix": matrix,
    } | changes


def numbers(names):
    return [list(dict.fromkeys(names)).index(name) for name in names]


def baselines(**scores):
    return {task: {"answer": "yes", "score": score} for task, score in scores.items()}


@pytest.mark.parametrize(
    ("stages", "matrix", "expected"),
    [
        # Both figures follow a's test rows from its first stage, which was also its best.
        ("abac", [[90], [50, 60], [70, 64], [40, 58, 22]], (40, (50 + 6) / 2, (-50 - 2) / 2)),
        ("aba", [[90], [50, 60], [60, 40]], (50, 25, -25)),
        ("aba", [[90, None], [50, 60], [70, 40]], (55, 20, -20)),
        ("aa", [[10], [30]], (30, -20, 20)),
        ("abac", [[90], [None, 60], [70, None], [40, 58, 22]], (40, None, -26)),
        ("ab", [[None], [None, None]], (None, None, None)),
        ("", [], (None, None, None)),
    ],
)
def test_figures_when_a_task_gets_more_data(stages, matrix, expected):
    assert summarize(matrix, numbers(stages)) == dict(zip(("ap", "ft", "bwt"), expected))


def test_forward_transfer_takes_the_score_just_before_a_task_is_first_trained():
    ahead = [[None, 30, 1], [None, None, 50], [None] * 3]
    assert forward_transfer(ahead, [99, 10, 20]) == 25
    assert forward_transfer([*ahead[:2], [None, None, 60], []], [99, 10, 20], [0, 1, 0, 2]) == 30
    assert forward_transfer(ahead[:2], [99, 10]) == 20  # a third task is still to come
    for absent, untrained in (
        [None, [1, 2]],
        [ahead, None],
        [ahead, [1, None, 2]],
        [[[], []], [1, 2]],
        [[[]], [1]],
    ):
        assert forward_transfer(absent, untrained) is None


def test_a_short_run_shows_its_matrix():
    run = results(
        [[90], [50, 60], [70, 40]],
        list("aba"),
        untrained=[1, 2],
        baselines=baselines(b=40),
        fwt=1.5,
    )
    run["watched"] = {"facts\x1b": [30, None, 20, 25]}
    assert format_results(run) == format_results(run, final=True)
    assert format_results(run).splitlines() == [
        "after \\ score on        1     2",
        "   untrained          1.0   2.0",
        "   commonest answer     -  40.0",
        " 1 a                 90.0",
        " 2 b                 50.0  60.0",
        " 1 a (more)          70.0  40.0",
        "AP 55.00   FT 20.00   BWT -20.00   FWT 1.50",
        "No better than the commonest answer: b",
        "Watched facts\\x1b: 25.0, untrained 30.0",
    ]
    assert "no tasks" in format_results(results([], []))


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize(
    ("count", "word"), [(16, "long name "), (100, "long name "), (100, "日本語の名前")]
)
def test_a_long_run_shows_a_few_lines(count, word, ends):
    names = [f"{word * 5} name {n}" for n in range(count)]
    matrix = [[None if ends else 80.0] * n + [80.0] for n in range(count)]
    matrix[-1] = [80.0] * 7 + [50.0] + [80.0] * (count - 9) + [66.0]
    run = results(matrix, names, baselines=baselines(**dict.fromkeys(names, 90.0)))
    newest, figures, forgotten, weak = lines = format_results(run).splitlines()
    assert newest.endswith(f"{count - 1}: 66.0, commonest answer 90.0") and figures.startswith(
        "AP 7"
    )
    assert forgotten.endswith("name 7 -30.0") and weak.endswith(f"and {count - 3} more")
    final = format_results(run, final=True).splitlines()
    assert final[count + 1 :] == lines[1:] and final[8].split()[-3:] == ["90.0", "80.0", "50.0"]
    assert max(map(display_width, final + lines)) <= 120


def test_scores_beside_their_baselines():
    assert format_scores({"a": 50, "b": 70, "c": 9}, baselines(a=50, b=60)).splitlines() == [
        "task  score  commonest answer",
        "a     50.00             50.00  no better",
        "b     70.00             60.00",
        "c      9.00",
        "AP    43.00",
    ]
    assert format_scores({"a": 1}, baselines(z=3)) == format_scores({"a": 1})


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[50], [60, 80], [40, 90, 20]], (50, 5, 0)),  # the final row is not among the maxima
        ([[50], [None, 80], [40, 70, 10]], (40, None, -10)),
        ([[None], [None, None], [40, 70, 10]], (40, None, None)),
        ([[50], [None, 80]], (None, None, None)),
        ([[0], [0, 0]], (0, 0, 0)),
        ([[50]], (50, None, None)),
        ([], (None, None, None)),
    ],
)
def test_summary(matrix, expected):
    assert summarize(matrix) == dict(zip(("ap", "ft", "bwt"), expected))


def test_matrix_table():
    assert format_matrix(["a", "b"], [[50.0], [49.999, None]], [1.0, 2.0, 3.0]).splitlines() == [
        "after \\ score on     1     2",
        "   untrained       1.0   2.0",
        " 1 a              50.0",
        " 2 b              50.0     -",
        "AP -   FT 0.00   BWT 0.00",
    ]


def test_fifteen_long_names_fit_a_terminal():
    tasks = [f"task{n}_a_very_long_name_of_a_benchmark_task\n" for n in range(15)]
    lines = format_matrix(tasks, [[100.0] * n for n in range(1, 16)]).splitlines()
    assert len(lines) == 17 and max(map(len, lines)) <= 120


def test_score_table_aligns_wide_letters_and_survives_surrogates():
    lines = format_scores({"評判": 100.0, "x\udc80": 5.0}).encode().decode().splitlines()
    assert len(set(map(display_width, lines))) == 1
    assert lines[-1].split() == ["AP", "52.50"]
