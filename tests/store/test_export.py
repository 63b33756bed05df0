"""Exported runs load in `peft` and `transformers`."""

import json

import pytest
from oracle import load_reference, reference_nll
from tiny import encode, make_model, make_pairs, run_cli, train_flags, trained

from minicl import Learner, MiniclError, Task
from minicl.export import writers as export

pytestmark = pytest.mark.filterwarnings(
    "error::minicl.MiniclWarning",
    "ignore:The tokenizer has",
    "ignore:--lora-rank.* no effect under the method finetune",
)

PROMPTS, ANSWERS = zip(*make_pairs("pets", 3), *make_pairs("farm", 3))


def assert_same_loss(learner, reference):
    ours = learner.nll(PROMPTS, ANSWERS)
    assert reference_nll(reference, encode(learner, PROMPTS, ANSWERS)) == pytest.approx(
        ours, abs=1e-4, rel=0
    )
    assert Learner(learner.run.manifest.model, device="cpu").nll(PROMPTS, ANSWERS) != pytest.approx(
        ours, abs=1e-2
    )


@pytest.mark.parametrize(
    ("family", "method"), [("t5", "olora"), ("llama", "seqlora"), ("llama", "inflora")]
)
def test_peft_and_transformers_load_what_eval_exports(
    request, family, method, tasks, tmp_path, capsys
):
    peft, model = pytest.importorskip("peft"), request.getfixturevalue(family)
    run_cli(capsys, *train_flags(model, tasks, tmp_path / "run", method, "pets,farm,yard"))
    run_cli(capsys, "eval", tmp_path / "run", "--export-peft", tmp_path / "adapter")
    run_cli(capsys, "eval", tmp_path / "run", "--merge", tmp_path / "merged")
    learner = Learner.load(tmp_path / "run", device="cpu")
    assert_same_loss(
        learner, peft.PeftModel.from_pretrained(load_reference(model), tmp_path / "adapter").eval()
    )
    assert_same_loss(learner, load_reference(tmp_path / "merged"))
    merged = Learner(tmp_path / "merged", device="cpu")
    assert merged.generate(PROMPTS, max_new_tokens=12) == learner.generate(PROMPTS)
    assert (
        "not an empty folder"
        in run_cli(capsys, "eval", tmp_path / "run", "--merge", model, status=1)[1]
    )


@pytest.mark.parametrize("method", ["olora", "finetune"])
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_merging_a_tied_and_grown_model_into_shards(tmp_path, family, method, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    learner = trained(
        make_model(tmp_path / "base", family, tie_word_embeddings=True, vocab_size=40), method
    )
    learner.merge(tmp_path / "merged")
    assert len(list(tmp_path.glob("merged/*.safetensors"))) > 1
    assert_same_loss(learner, load_reference(tmp_path / "merged"))
    with pytest.raises(MiniclError, match="Use --merge"):
        learner.export_peft(tmp_path / "adapter")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "merged"]


@pytest.mark.parametrize(("family", "method"), [("llama", "routed_lora"), ("t5", "separate")])
def test_each_task_is_an_adapter_and_a_model(request, family, method, tasks, tmp_path, capsys):
    model = request.getfixturevalue(family)
    peft, run = pytest.importorskip("peft"), tmp_path / "run"
    run_cli(
        capsys, *train_flags(model, tasks, run, method, "pets,farm", "--template", "{{a}} {input}:")
    )
    run_cli(capsys, "eval", run, "--export-peft", tmp_path / "all")
    run_cli(capsys, "eval", run, "--merge", tmp_path / "one", "--task", "farm")
    learner = Learner.load(run)
    served = peft.PeftModel.from_pretrained(
        load_reference(model), tmp_path / "all/pets", adapter_name="pets"
    )
    served.load_adapter(tmp_path / "all/farm", adapter_name="farm")
    for task, reference in (
        ("pets", served),
        ("farm", served),
        ("farm", load_reference(tmp_path / "one")),
    ):
        served.set_adapter(task)
        expected = learner.nll(PROMPTS, ANSWERS, task=task)
        assert reference_nll(reference, encode(learner, PROMPTS, ANSWERS)) == pytest.approx(
            expected, abs=1e-4, rel=0
        )
    (usage,) = json.loads((tmp_path / "all/farm/minicl_tasks.json").read_text())["tasks"]
    assert usage["template"].format(input="x") == "{a} x:"
    assert usage["labels"] == ["brown fox", "quick"]


def test_a_tasks_name_cannot_leave_the_folder():
    assert export.folder_names(["../a", "..", "b", "B"]) == ["_._a", "__", "b-3", "B-4"]


def test_an_unused_token_past_the_table_changes_nothing(tmp_path):
    folder = make_model(
        tmp_path / "model",
        "llama",
        vocab_size=Learner(make_model(tmp_path / "a", "llama")).network.tokenizer.size,
    )
    before = Learner(folder).nll(PROMPTS, ANSWERS)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": size}))
    learner = Learner(folder)
    assert learner.nll(PROMPTS, ANSWERS) == before
    assert not learner.network.vocabulary.new_rows
    learner.nll(["a <pad>"], ["a"])
    assert learner.network.vocabulary.new_rows


@pytest.mark.filterwarnings("ignore:The tokenizer has")
def test_undoing_a_stage_takes_its_new_rows_away(llama, tmp_path):
    size = Learner(llama).network.tokenizer.size
    folder = make_model(tmp_path / "model", "llama", vocab_size=size)
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": size}))
    learner = trained(folder, "olora", ["pets"])
    learner.save(tmp_path / "run")
    before = learner.nll(PROMPTS, ANSWERS)
    learner.learn(Task("more", [("a <pad>", "a")]), epochs=1)
    assert learner.network.vocabulary.new_rows
    learner.undo()
    assert learner.nll(PROMPTS, ANSWERS) == before
