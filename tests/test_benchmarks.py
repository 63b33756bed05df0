"""O-LoRA's and TRACE's prompts, settings and scores, and what a paper's table and figure need."""

import json
import random
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
import torch
from tiny import make_pairs, outcome, run_cli, train_flags, trained

from minicl import Learner, load_task
from minicl.data.benchmarks import ORDERS
from minicl.data.published import HASHES
from minicl.engine.distributed import Distributed
from minicl.experiment.setup import Setup
from minicl.metrics import trace
from minicl.training.optimizers import Muon


def texts(count, pieces):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 25))) for _ in range(count)]


def test_olora_has_its_exact_prompt_and_settings(llama, tmp_path, capsys):
    for kind, name in (
        ("TC", "dbpedia"),
        ("SC", "amazon"),
        ("TC", "yahoo"),
        ("TC", "agnews"),
        ("COPA", "COPA"),
    ):
        (folder := tmp_path / kind / name).mkdir(parents=True)
        (folder / "labels.json").write_text('["a", "b"]')
        for split in ("train", "test"):
            (folder / f"{split}.json").write_text(
                json.dumps([{"sentence": f"{split} cat", "label": "a"}])
            )
    flags = ["train", "--model", llama, "--data", tmp_path, "--out", tmp_path / "run"]
    question = "What is the sentiment of the following paragraph? Choose one from the option."
    out = run_cli(capsys, *flags, "--order", "olora1", "--dry-run")[0]
    assert f"\nTask:SC\nDataset:amazon\n{question}\nOption: a, b \ntrain cat\nAnswer:\n" in out
    assert (
        "\nOptions: a, b\ntrain cat\nOutput: \n"
        in run_cli(capsys, *flags, "--tasks", "amazon", "--dry-run")[0]
    )
    run_cli(capsys, *flags, "--tasks", "COPA,amazon", "--preset", "olora", "--max-target-length", 2)
    found = outcome(tmp_path / "run")
    assert found["predictions"][0]["prompt"] == "Task:COPA\nDataset:COPA\ntest cat\nAnswer:"
    assert [line["lr"] for line in found["log"]] == [1e-3, 1e-4] and found["results"]["settings"][
        "lora_dropout"
    ] == 0.1
    run_cli(capsys, *flags, "--add", "yahoo", "--preset", "olora", "--max-target-length", 2)
    assert outcome(tmp_path / "run")["log"][-1]["lr"] == 1e-4
    published = {line.split()[0].partition("/")[2] for line in HASHES["olora"].strip().splitlines()}
    assert all(set(ORDERS[f"olora{number}"]) == published for number in (4, 5, 6))


def test_trace_has_its_epochs_and_scores(t5, tmp_path, capsys):
    for name in ORDERS["trace1"]:
        (tmp_path / name).mkdir()
        for split in ("train", "eval", "test"):
            (tmp_path / name / f"{split}.json").write_text(
                json.dumps([{"prompt": f"{name} {split}", "answer": "a"}])
            )
    flags = ["--order", "trace2", "--preset", "trace", "--max-target-length", 3, "--score", "ends"]
    run_cli(capsys, "train", "--model", t5, "--data", tmp_path, "--out", tmp_path / "run", *flags)
    found = outcome(tmp_path / "run")
    assert list({line["task"]: line["epoch"] for line in found["log"]}.values()) == [
        5,
        5,
        3,
        7,
        5,
        5,
        7,
        3,
    ]
    assert found["results"]["metrics"][3:] == [
        "sari",
        "accuracy",
        "edit_similarity",
        "trace_rouge_l",
        "first_character",
    ]


def test_trace_keeps_the_end_of_a_long_prompt(llama, tmp_path):
    (tmp_path / "Py150").mkdir()
    prompt = " ".join(prompt for prompt, _ in make_pairs("pets", 9))
    for split in ("train", "test"):
        (tmp_path / "Py150" / f"{split}.json").write_text(
            json.dumps([{"prompt": prompt, "answer": "a"}])
        )
    task, encoder = (
        load_task(tmp_path / "Py150", benchmark="trace"),
        Learner(llama, max_source_length=12).encoder(),
    )
    assert (
        list(encoder.encode(task.test, None)[0].prompt)
        == encoder.before + encoder.tokenizer.encode(prompt)[-11:]
    )


def test_a_watched_task_is_ranked_over_all_its_labels_and_free_text_is_not(
    t5, tasks, tmp_path, capsys
):
    for name, answers in (("free", [f"cat {n}" for n in range(12)]), ("closed", [*"abcd"] * 3)):
        rows = [
            json.dumps({"input": f"dog {n}", "output": answer}) for n, answer in enumerate(answers)
        ]
        (tasks / f"{name}.jsonl").write_text("\n".join(rows))
    more = ["--watch", "free,closed", "--max-test", 1, "--epochs", 1]
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "seqlora", "pets", *more))
    history = Learner.load(tmp_path / "run").history
    assert [history.task(record).labels for record in history.manifest.watched] == [None, [*"abcd"]]
    assert (
        load_task(tasks / "free.jsonl", need_train=False).describe(is_private=True)["labels"]
        is None
    )


def test_the_data_seed_fixes_the_part_held_out_for_selection(t5, tasks):
    def held_out(**seeds):
        with ExitStack() as stack:
            values = {
                "model": t5,
                "data": tasks,
                "tasks": ["pets"],
                "select": "best",
                "dry_run": True,
                **seeds,
            }
            return [
                example
                for _, example in Setup(values, Distributed(False), stack).work[0].dev_examples
            ]

    assert held_out(seed=0, data_seed=1) == held_out(seed=1) != held_out(seed=0)


def test_flags_that_would_quietly_do_less_get_a_warning(t5, tasks, tmp_path, capsys):
    flags = train_flags(t5, tasks, tmp_path / "run", "olora", "pets", "--dry-run")
    assert "forward transfer" in run_cli(capsys, *flags, "--score", "full", "--skip-untrained")[1]
    for split in ("train", "test"):
        for name in ORDERS["olora6"]:
            (folder := tmp_path / "Long_Sequence" / name).mkdir(parents=True, exist_ok=True)
            content = {"Definition": ["Say."], "Instances": [{"input": split, "output": "a"}]}
            (folder / f"{split}.json").write_text(json.dumps(content))
    (tmp_path / "own.py").write_text("import minicl\nclass Own(minicl.OLoRA): pass")
    flags = [
        "train",
        "--model",
        t5,
        "--data",
        tmp_path / "Long_Sequence",
        "--order",
        "olora6",
        "--preset",
        "olora",
    ]
    err = run_cli(capsys, *flags, "--dry-run", "--method", f"{tmp_path}/own.py:Own")[1]
    assert "does not get O-LoRA's prompt" in err and "--lambda1 0,0.5," in err


def test_the_strong_preset_adapts_every_projection_and_holds_for_added_tasks(
    t5, tasks, tmp_path, capsys
):
    flags = ["train", "--data", tasks, "--out", tmp_path]
    run_cli(capsys, *flags, "--model", t5, "--tasks", "pets", "--preset", "strong", "--epochs", 2)
    run_cli(capsys, *flags, "--add", "farm")
    for task in ("pets", "farm"):
        rates = [line["lr"] for line in outcome(tmp_path)["log"] if line["task"] == task]
        assert (
            rates == pytest.approx([1e-3 * (1 - step / len(rates)) for step in range(len(rates))])
            and rates[1:]
        )
    assert {
        name.rpartition(".")[2] for name in Learner.load(tmp_path).adapters.lora.projections
    } > {*"qkvo"}


def test_traces_rouge_equals_the_rouge_package():
    oracle = pytest.importorskip("rouge").Rouge(metrics=["rouge-l"])
    samples = [
        f"a{text}"
        for text in texts(600, ["a ", "b ", "The ", "the ", "c", ". ", ".", ",", "\n", " "])
    ]
    for prediction, reference in zip(samples[::2], samples[1::2]):
        expected = 100 * oracle.get_scores(reference, prediction)[0]["rouge-l"]["f"]
        assert trace.rouge_l(prediction, reference) == pytest.approx(expected, abs=1e-4)


def test_saris_words_are_sacrebleus():
    oracle = pytest.importorskip("sacrebleu.tokenizers.tokenizer_13a").Tokenizer13a()
    for text in texts(1000, [*"ab1 2.,-'\n!\\[]^_ä(/", "&amp;", "&lt;", "<skipped>"]):
        assert trace.words_13a(text) == oracle(text).split()


def test_scores_worked_by_hand():
    # Unigrams: keep 2/3, delete 1/2, add 0. Bigrams: 0, 1/2, 0. Trigrams: 1, 1, 0. Four-grams: 1, 1, 1.
    assert trace.sari("a d", "a b e", "a b c") == pytest.approx(
        100 * (2 / 3 + 0.5 + 0.5 + 2 + 3) / 12
    )
    assert trace.edit_similarity("x = <NUM_LIT> + <STR_LIT:a><STR_LIT>", "x = 0 + a") == 100
    assert [trace.edit_similarity("abcd", "abxd"), trace.edit_similarity("", "<STR_LIT>")] == [
        75,
        0,
    ]
    assert [
        trace.first_character("A\nwhy", "A\nso"),
        trace.accuracy("a", "A"),
        trace.accuracy("", ""),
    ] == [100, 0, 0]


def test_muon_follows_torchs():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (
        [torch.nn.Parameter(torch.zeros(shape)) for shape in ((4, 30), (30, 4))] for _ in range(2)
    )
    optimizer, oracle = Muon(ours), torch.optim.Muon(theirs, lr=0.1, weight_decay=0)
    for count in range(1, 5):
        for one, other in zip(ours, theirs):
            other.grad = one.grad.copy_(torch.randn(one.shape, generator=generator)).clone()
        optimizer.update(0.1, count)
        oracle.step()
    assert all(
        (one - other).norm() < 0.03 * other.norm() for one, other in zip(ours, theirs)
    )  # torch's is in bf16


def test_lora_dropout_acts_in_training_alone(model):
    losses = {}
    for rate, checkpointing in ((0, False), (0.5, False), (0.5, True)):
        events, options = (
            [],
            {"dropout": 0, "lora_dropout": rate, "grad_checkpointing": checkpointing},
        )
        learner = trained(model, "olora", ["pets"], {"callback": events.append}, **options)
        losses[rate, checkpointing] = [event["loss"] for event in events[1:-1]]
    assert losses[0, False][0] == pytest.approx(
        losses[0.5, False][0], abs=1e-5
    )  # the branch starts at 0
    assert (
        losses[0, False] != pytest.approx(losses[0.5, False], abs=1e-3)
        and losses[0.5, True] == losses[0.5, False]
    )
    prompts, answers = zip(*make_pairs("pets", 3))
    assert learner.nll(prompts, answers) == learner.nll(prompts, answers)


def test_orders_and_seeds_become_a_table_and_a_figure(tmp_path, capsys):
    folders = []
    for method, level in (("a<b", 10), ("olora", 50)):
        for number, tasks in enumerate((["x", "y"], ["y", "x"])):
            for seed in (0, 2):
                ap = level + 10 * number + seed
                run = {
                    "method": method,
                    "model": "m",
                    "tasks": tasks,
                    "matrix": [[90], [ap, ap]],
                    "ap": ap,
                    "ft": 1,
                }
                run |= {
                    "bwt": -1,
                    "fwt": 3,
                    "watched": {"w": [50, 45, 40]},
                    "settings": {"seed": seed},
                }
                run["settings"] |= (
                    {"lambda1": 5, "method": method} if method == "olora" else {"strength": 2}
                )
                run["task_settings"] = {
                    tasks[0]: {"lr": 1e-3}
                }  # as --preset olora gives a decoder's first task
                folders.append(tmp_path / f"{level}-{number}-{seed}")
                folders[-1].mkdir()
                (folders[-1] / "results.json").write_text(json.dumps(run))
    out, _ = run_cli(
        capsys, "eval", *folders, "--by-order", "--format", "latex", "--plot", tmp_path / "a.svg"
    )
    assert r"olora & 51.00 $\pm$ 1.41 & 61.00 $\pm$ 1.41 & 56.00 $\pm$ 1.41 & 0,2" in out
    assert [line for line in out.splitlines() if "Note" in line] == [
        "% Note: order 1 is x, y.",
        "% Note: order 2 is y, x.",
    ]
    (tmp_path / "results.json").write_text(json.dumps(run | {"tasks": ["x"], "complete": False}))
    with_unfinished = run_cli(
        capsys, "eval", *folders, tmp_path, "--by-order", "--format", "latex"
    )[0]
    assert (
        set(out.splitlines()) < set(with_unfinished.splitlines()) and "left out" in with_unfinished
    )
    figure = ElementTree.parse(tmp_path / "a.svg")
    assert len(figure.findall("{*}polygon")) == 4 and "a<b" in [
        text.text for text in figure.findall("{*}text")
    ]
    head, _, row = run_cli(capsys, "eval", *folders[:2], "--format", "markdown")[0].splitlines()
    assert (
        "| forgetting | BWT | forward transfer | change on watched tasks |" in head
        and "| -10.00 ± 0.00 |" in row
    )
    for change, note in (
        ({"strength": 3}, "strength: 2 / 3"),
        ({"data_seed": 1}, "data_seed: none / 1"),
    ):
        run = json.loads((folders[0] / "results.json").read_text())
        (tmp_path / "results.json").write_text(
            json.dumps(run | {"settings": run["settings"] | change})
        )
        first = folders[0] if "strength" in change else folders[4]
        assert f"different settings ({note})" in run_cli(capsys, "eval", first, tmp_path)[0]


def test_tensorboard_gets_each_steps_loss_until_the_task_is_forgotten(t5, tasks, tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "separate"), "--tensorboard")
    found = events.EventAccumulator(str(tmp_path / "run/tensorboard/farm")).Reload().Scalars("loss")
    assert [each.value for each in found] == pytest.approx(
        [line["loss"] for line in outcome(tmp_path / "run")["log"][6:]]
    )
    run_cli(capsys, "train", "--out", tmp_path / "run", "--forget", "farm")
    assert [path.name for path in tmp_path.glob("run/tensorboard/*")] == ["pets"] and Learner.load(
        tmp_path / "run"
    )
    run_cli(
        capsys,
        *train_flags(t5, tasks, tmp_path / "run", "separate", "yard"),
        "--tensorboard",
        "--overwrite",
    )
    assert [path.name for path in tmp_path.glob("run/tensorboard/*")] == ["yard"]


def test_two_spellings_of_a_published_order_both_keep_their_runs(tmp_path, capsys):
    for ap, tasks in (
        (11, ORDERS["superni1"]),
        (22, [f"{task}_full_name" for task in ORDERS["superni1"]]),
    ):
        run = {
            "method": "olora",
            "model": "m",
            "tasks": tasks,
            "matrix": [[ap]] * 15,
            "ap": ap,
            "ft": 0,
            "bwt": 0,
        }
        (tmp_path / str(ap)).mkdir()
        (tmp_path / str(ap) / "results.json").write_text(json.dumps(run))
    out, _ = run_cli(
        capsys, "eval", tmp_path / "11", tmp_path / "22", "--by-order", "--format", "markdown"
    )
    assert "| superni1 | order 2 |" in out and "| 11.00 | 22.00 |" in out
