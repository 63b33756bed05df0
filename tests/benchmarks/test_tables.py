"""The tables of docs/results.md agree with eval.py."""

import json
import re
import shutil
import time

import pytest
from tiny import run_cli, train_flags

from benchmarks import results
from benchmarks.features import FEATURES, T5
from benchmarks.results import PAGE, ROOT, all_jobs, check_folders, matching, read_run, read_scores
from benchmarks.suites import AMAZON, SUITES, SWEEPS, sweep_key
from benchmarks.tables import amazon_table, versus_table, write_page
from minicl.core.utils.options import flag


def test_recorded_scores_give_the_interval_of_versus(t5, tasks, tmp_path, capsys):
    recorded = {"olora": {}, "seqlora": {}}
    for method, by_seed in recorded.items():
        for seed in (0, 1):
            out = tmp_path / "runs" / f"{method}-{seed}"
            more = ["--seed", seed, "--lr", 0.03, "--metric", "edit_similarity"]
            run_cli(capsys, *train_flags(t5, tasks, out, method), *more)
            by_seed[seed] = read_run(out)
    printed = run_cli(capsys, "eval", *tmp_path.glob("runs/*"), "--versus", "olora", "--json")[0]
    (row,) = (row for row in json.loads(printed)["rows"] if row["method"] == "seqlora")
    expected = f"{row['difference']:+.1f} | {row['low']:+.1f} to {row['high']:+.1f}"
    assert row["low"] < row["high"] and expected in versus_table("olora", recorded)

    del recorded["seqlora"][1]
    difference = recorded["seqlora"][0]["ap"] - recorded["olora"][0]["ap"]
    assert f"{difference:+.1f} | one seed" in versus_table("olora", recorded)


def test_the_four_task_runs_use_the_values_that_did_best_on_validation_data():
    best = {}
    for row in sorted(read_scores()[sweep_key("lambdas")], key=lambda row: sum(row["ap"])):
        method, name, value = re.fullmatch(r"(\w+) \((\w+)=(.*)\)", row["label"]).groups()
        best[method] = flag(name), float(value)
    rows = [row.split() for row in SUITES["four_tasks"].methods if row.split()[0] in best]
    assert {row[0] for row in rows} == best.keys()
    for method, name, value, *_ in rows:
        assert (name, float(value)) == best[method]


def test_the_page_shows_the_recorded_scores(tmp_path):
    page = shutil.copy(PAGE, tmp_path / PAGE.name)
    write_page(page, read_scores())
    text = PAGE.read_text(encoding="utf-8")
    assert page.read_text(encoding="utf-8") == text
    assert set(re.findall(r"<!-- (\w+) -->", text)) == {
        *SUITES,
        *SWEEPS,
        *FEATURES,
        "amazon",
        "end",
    }


def test_a_feature_table_is_the_mean_over_all_seeds(tmp_path):
    page = tmp_path / "results.md"
    page.write_text("<!-- general -->old<!-- end -->")
    scores = read_scores() | {command: [] for command in FEATURES["general"].commands}
    for seed in range(3):
        line = {"model": T5, "method": "olora", "base_kl": 1.0, "learned": [seed, 10 * seed]}
        line |= {"arc_easy": 40 + seed, "questions": 20 - seed, "drift": seed / 4}
        scores[f"general DATA {T5} --seed {seed}"] = [line]
    write_page(page, {key: scores[key] for key in scores if key != f"general DATA {T5} --seed 2"})
    assert page.read_text().split("\n\n")[1] == f"**Not run:** `general DATA {T5} --seed 2`."
    write_page(page, scores)
    assert "| flan-t5-small | `olora` | 1 | 1.0, 10.0 | 41.0 | 19.0 | 0.25 |" in page.read_text()


def test_what_a_feature_benchmark_prints_becomes_a_row(t5, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "banking77").mkdir()
    for split, words in (("train", ("cat", "dog", "cow")), ("test", ("pig",))):
        rows = [f"{word} {number},label{number}" for number in range(28) for word in words]
        (tmp_path / f"banking77/{split}.csv").write_text("\n".join(["text,label", *rows]))
    folders = dict.fromkeys(("intents", "four_tasks", "standard_cl", "CL_Benchmark"), tmp_path)
    jobs = all_jobs(folders | {T5: t5}, tmp_path)
    (job,) = (job for job in jobs if "small-head" in job.key)
    (row,) = FEATURES["updates"].rows(job.run(tmp_path))
    run = json.loads((tmp_path / job.name / "run/results.json").read_text())
    assert row[0].startswith("`small-head`")
    assert row[2:4] == [f"{run['ap']:.1f}", f"{run['ft']:.1f}"]


def test_an_unfinished_peft_curve_leaves_its_later_steps_blank():
    run = {"first": 97, "minicl": {"16": 40, "32": 50}, "peft": {"16": 41}}
    table = amazon_table({f"amazon {AMAZON[42]}": run | {"final": [96, 49, 88]}})
    head, _, own, peft, _, not_run = table.splitlines()
    steps = "amazon, step 16 | amazon, step 32"
    assert head == f"| trained by | seed | dbpedia, just learned | {steps} | final scores |"
    assert own == "| minicl | 42 | 97.0 | 40.0 | 50.0 | 96.0, 49.0, 88.0 |"
    assert peft == "| peft | 42 |  | 41.0 |  |  |"
    assert not_run == f"**Not run:** `{AMAZON[1]}`."


def test_only_names_a_table_or_runs(tmp_path):
    folders = dict.fromkeys(("four_tasks", "standard_cl", "CL_Benchmark"), tmp_path)
    jobs = list(all_jobs(folders, tmp_path))
    assert [job.name for job in matching(jobs, "amazon")] == ["amazon/42", "amazon/1"]
    assert [job.name for job in matching(jobs, "t5*/inclora-*")] == ["t5_large/inclora-42"]
    assert matching(jobs, "") == []
    with pytest.raises(SystemExit, match=r"lnog4 matches no run.*long4"):
        matching(jobs, "lnog4")


def test_only_the_folders_of_the_wanted_runs_must_exist(tmp_path):
    folders = dict.fromkeys(("four_tasks", "CL_Benchmark"), tmp_path)
    folders["standard_cl"] = tmp_path / "gone"
    jobs = list(all_jobs(folders, tmp_path / "runs"))
    check_folders(matching(jobs, "long4"), folders)
    with pytest.raises(
        SystemExit, match=r"amazon/42 needs .*gone, which is missing\. Check --standard-cl"
    ):
        check_folders(jobs, folders)


@pytest.fixture
def no_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "SCORES", tmp_path / "scores.json")
    monkeypatch.setattr(results, "PAGE", tmp_path / "results.md")
    results.PAGE.write_text("<!-- amazon -->old<!-- end -->")


def test_a_failed_run_is_named_and_the_others_reach_the_page(no_scores, tmp_path):
    entry = {"first": 97, "minicl": {"16": 40}}
    jobs = [
        results.Job("amazon/42", f"amazon {AMAZON[42]}", ["-c", "exit(1)"], lambda _: entry),
        results.Job("routing/1", "routing", ["-c", "print('no JSON')"], None),
        results.Job("amazon/1", f"amazon {AMAZON[1]}", ["-c", ""], lambda _: entry),
    ]
    with pytest.raises(SystemExit, match=r"failed.*: amazon/42, routing/1\.$"):
        results.run_and_record(jobs, tmp_path, 1)
    assert read_scores() == {f"amazon {AMAZON[1]}": entry}
    assert "| minicl | 1 | 97.0 | 40.0 |" in results.PAGE.read_text()


def test_no_run_starts_after_ctrl_c(no_scores, tmp_path, monkeypatch):
    def interrupt_the_first(futures):
        while not (futures[0].running() or futures[0].done()):
            time.sleep(0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr(results, "wait", interrupt_the_first)
    jobs = [results.Job(name, name, ["-c", "import time; time.sleep(1)"], None) for name in "ab"]
    with pytest.raises(KeyboardInterrupt):
        results.run_and_record(jobs, tmp_path, 1)
    assert list(read_scores()) == ["a"]


@pytest.mark.parametrize(
    "table, message",
    [
        ("four_tasks", r"mnli.train\.json\. Check --data"),
        ("general", r"CL_Benchmark, which is missing\. Check --feature-data"),
    ],
)
def test_a_wrong_data_folder_is_named_first(no_scores, tmp_path, monkeypatch, table, message):
    flags = [f"--{name}={tmp_path}" for name in ("data", "four-tasks", "feature-data", "runs")]
    monkeypatch.setattr("sys.argv", ["results", *flags, "--only", table])
    monkeypatch.setattr(results, "run_and_record", None)
    with pytest.raises(SystemExit, match=message):
        results.main()
