import csv
import json
import warnings

import pytest

from minicl.core.messages import MiniclError, MiniclWarning
from minicl.evaluation.compare import compare_runs, summarize_runs
from minicl.evaluation.report import write_report

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def run(tmp_path):
    def make(method="olora", seed=0, settings=None, weights="abc", data=None, **changes):
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        defaults = {"method": method, "seed": seed, "lr": 0.001, "out": str(folder)}
        splits = {"train": "1", "test": "2"} | (data or {})
        results = {
            "format": 1, "method": method, "model": "t5", "tasks": ["a", "b"], "complete": True,
            "metrics": ["rouge_l"] * 2, "matrix": [[50], [40, 60]], "ap": 50, "ft": 10, "bwt": -10,
            "untrained": None, "gates": None, "versions": {},
            "settings": defaults | (settings or {}),
            "fingerprints": {"model": weights, "data": {"a": splits}},
        }  # fmt: skip
        (folder / "results.json").write_text(json.dumps(results | changes))
        return folder

    return make


def test_mean_and_sample_deviation_over_seeds(run):
    folders = [run(ap=40), run("joint", ft=None, bwt=None), run(seed=1, ap=44), run(seed=2, ap=48)]
    olora, joint = summarize_runs([*folders, folders[0]])
    assert (olora["label"], olora["ap"], olora["ap_std"], olora["seeds"]) == (
        "olora",
        44,
        4,
        [0, 1, 2],
    )
    assert (joint["ap"], joint["ap_std"], joint["ft"]) == (50, None, None)
    assert compare_runs(folders).splitlines() == [
        "method             AP             FT             BWT   seeds",
        "olora    44.00 ± 4.00   10.00 ± 0.00   -10.00 ± 0.00   0,1,2",
        "joint           50.00              -               -       0",
    ]
    assert json.loads(compare_runs(folders, "json")) == {"rows": [olora, joint], "notes": []}


def test_a_figure_that_one_seed_lacks_is_absent(run):
    assert summarize_runs([run(), run(seed=1, ft=None)])[0]["ft"] is None


def test_formats_escape_names(run):
    folders = [run('[a_b] | _5%, "&" \\\n', ap=1), run('[a_b] | _5%, "&" \\\n', seed=1, ap=1)]
    assert (
        compare_runs(folders, "markdown")
        .splitlines()[2]
        .startswith(r'| \[a_b\] \| \_5%, "\&" \\\\n | 1.00 ± 0')
    )
    assert compare_runs(folders, "latex").splitlines()[4] == (
        r'{[}a\_b] \textbar{} \_5\%, "\&" \textbackslash{}\textbackslash{}n'
        r" & 1.00 $\pm$ 0.00 & 10.00 $\pm$ 0.00 & $-$10.00 $\pm$ 0.00 & 0,1 \\"
    )
    (row,) = csv.DictReader(compare_runs(folders, "csv").splitlines())
    assert (row["method"], row["ap"], row["ap_std"], row["seeds"]) == (
        '[a_b] | _5%, "&" \\\\n',
        "1.0",
        "0.0",
        "0 1",
    )


@pytest.mark.parametrize(
    ("changes", "note", "label"),
    [
        ({"model": "big", "weights": "def"}, "models (t5, big)", "model=big"),
        ({"weights": "def"}, "models (t5@abc, t5@def)", "model=t5@def"),
        ({"tasks": ["b", "a"]}, "task orders", "sequence 2: 2 tasks"),
        ({"tasks": ["a", "c"]}, "different tasks", "sequence 2: 2 tasks"),
        ({"metrics": ["rouge_l", "exact_match"]}, "metrics for b", "metrics 2"),
        ({"data": {"train": "x", "test": "y"}}, "data for a", "data 2"),
        ({"seed": 1, "data": {"test": "y"}}, "data for a", "data 2"),
        (
            {"seed": 1, "data": {"train": "x", "test": "y", "held_out": False}},
            "data for a",
            "data 2",
        ),
        ({"settings": {"max_test": 9}}, "settings (max_test: none / 9)", "max_test=9"),
        ({"complete": False}, "Unfinished", "unfinished"),
    ],
)
def test_runs_that_differ_are_noted_and_never_averaged(run, changes, note, label):
    folders = [run(), run(**changes)]
    with pytest.warns(MiniclWarning) as caught:
        rows = summarize_runs(folders)
    assert len(caught) == 1 and note in str(caught[0].message)
    assert len(rows) == 2 and rows[1]["label"] == f"olora ({label})"
    for format in ("text", "markdown", "latex", "json"):
        with pytest.warns(MiniclWarning):
            assert note in compare_runs([folders[0], run("inflora", **changes)], format)


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"max_train": 9}, {"train": "x"}),
        ({"max_test": 9}, {"test": "y"}),
        ({}, {"train": "x", "test": "y"}),
    ],
)
def test_seeded_samples_may_differ_between_seeds(run, settings, data):
    (row,) = summarize_runs([run(settings=settings), run(seed=1, settings=settings, data=data)])
    assert row["seeds"] == [0, 1]


def test_a_moved_model_and_a_run_without_fingerprints_of_data_are_comparable(run):
    (row,) = summarize_runs(
        [run(), run(seed=1, model="copy/t5", fingerprints={"model": "abc", "data": None})]
    )
    assert row["seeds"] == [0, 1]


def test_an_ablation_is_named_in_its_label_without_a_warning(run):
    bare = {"settings": {"no_instruction": True}, "data": {"train": "x", "test": "y"}}
    folders = [run(), run("ewc"), run("finetune", settings={"lr": 1e-4}), run("lwf", **bare)]
    labels = [row["label"] for row in summarize_runs([*folders, run(settings={"lambda1": 5})])]
    assert labels[1:] == [
        "olora (lambda1=5)",
        "ewc",
        "finetune (lr=0.0001)",
        "lwf (no_instruction=True)",
    ]


def test_a_run_and_its_later_state_get_two_rows(run):
    later = run(stages=[0, 1, 0], matrix=[[50], [40, 60], [70, 50]])
    labels = [row["label"] for row in summarize_runs([run(stages=[0, 1]), later])]
    assert labels == ["olora (updates=0)", "olora (updates=1)"]


def test_validation_runs_are_never_averaged_with_test_runs(run):
    with pytest.warns(MiniclWarning, match="validation and test"):
        lines = compare_runs([run(), run(seed=1, split="dev")], "latex").splitlines()
    assert lines[5].startswith("olora & test & ") and lines[6].startswith("olora & validation & ")


@pytest.mark.parametrize("setting", ["lr", "lambda1"])
def test_by_order_has_a_row_for_each_configuration(run, setting):
    def table(*folders):
        rows = json.loads(compare_runs(folders, "json", orders=True))["rows"]
        return [(x["order 1"], x["order 2"], x["mean"], x["mean FT"]) for x in rows]

    first, second = run(), run(tasks=["b", "a"], ap=70, ft=20)
    ablation = run(settings={setting: 5}, ap=1)
    assert table(first, second, ablation) == [(50, 70, 60, 15), (1, None, None, None)]
    assert table(ablation, second) == [(1, None, None, None), (None, 70, None, None)]


def test_by_order_tells_a_users_lists_apart_under_a_preset(run):
    folders = [
        run(settings={"preset": "olora", "lambda1": [0, weight]}, tasks=tasks, ap=weight)
        for tasks, weights in ((["a", "b"], (1, 50)), (["b", "a"], (50, 1)))
        for weight in weights
    ]
    rows = json.loads(compare_runs(folders, "json", orders=True))["rows"]
    assert [row["mean"] for row in rows] == [1, 50]


def test_a_repeated_seed_is_noted(run):
    with pytest.warns(MiniclWarning, match="repeated seed"):
        assert "repeated seed" in compare_runs([run(), run()])


def test_bad_requests_are_refused(run, tmp_path):
    with pytest.raises(MiniclError, match="markdown"):
        compare_runs([run()], "xml")
    with pytest.raises(MiniclError, match="at least one"):
        compare_runs([])
    with pytest.raises(MiniclError, match=r"absent.results\.json"):
        compare_runs([tmp_path / "absent"])
    with pytest.raises(MiniclError, match="Upgrade"):
        compare_runs([run(format=3)])


def test_a_damaged_field_is_named_or_harmless(run):
    warnings.simplefilter(
        "ignore", MiniclWarning
    )  # a harmless change may still make the runs incomparable
    good, damaged = run(), run(seed=1)
    results = json.loads((damaged / "results.json").read_text())
    refused = set()
    for key in [*results, "privacy", "privacy_total"]:
        for value in (
            None,
            "x",
            float("nan"),
            10**400,
            [],
            [[]],
            [["x"]],
            [None],
            {"data": [1]},
            {"data": {"a": 1}},
        ):
            (damaged / "results.json").write_text(json.dumps(results | {key: value}))
            try:
                assert "olora" in compare_runs([good, damaged])
                assert write_report(damaged).exists()
            except MiniclError as error:
                assert str(damaged / "results.json") in str(error)
                refused.add(key)
    assert refused == set(results)
