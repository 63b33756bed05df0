"""Our runs in other libraries, and the official code's in ours."""

import json

import pytest
import torch
from oracle import load_reference, reference_nll
from tiny import make_model, make_pairs, run_cli, train_flags, trained

from minicl import Learner, MiniclError
from minicl.checkpoint import export

PROMPTS, ANSWERS = zip(*make_pairs("pets", 3), *make_pairs("farm", 3))


def assert_same_loss(learner, reference):
    ours = learner.nll(PROMPTS, ANSWERS)
    assert reference_nll(reference, learner._encode(PROMPTS, ANSWERS)) == pytest.approx(
        ours, abs=1e-4, rel=0
    )
    assert Learner(learner.model, device="cpu").nll(PROMPTS, ANSWERS) != pytest.approx(
        ours, abs=1e-2
    )


@pytest.mark.parametrize("method", ["seqlora", "olora", "inflora"])
def test_peft_and_transformers_load_what_eval_exports(model, method, tasks, tmp_path, capsys):
    peft = pytest.importorskip("peft")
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


@pytest.mark.filterwarnings("ignore:The tokenizer has")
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


@pytest.mark.parametrize("method", ["routed_lora", "separate"])
def test_each_task_is_an_adapter_and_a_model(model, tasks, tmp_path, capsys, method):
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
        assert reference_nll(reference, learner._encode(PROMPTS, ANSWERS)) == pytest.approx(
            expected, abs=1e-4, rel=0
        )
    (usage,) = json.loads((tmp_path / "all/farm/minicl_tasks.json").read_text())["tasks"]
    assert usage["template"].format(input="x") == "{a} x:" and usage["labels"] == [
        "brown fox",
        "quick",
    ]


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
    assert learner.nll(PROMPTS, ANSWERS) == before and not learner.network.new_rows
    with pytest.warns(Warning, match="Adding 1 seeded rows"):
        learner.nll(["a <pad>"], ["a"])


def save_as_official(learner, folder):
    state = learner.adapters.state_dict()
    for index, task in enumerate(learner.tasks):
        weights, rows = (
            folder / f"{index + 1}-{task}" / "saved_weights",
            slice(2 * index, 2 * index + 2),
        )
        weights.mkdir(parents=True)
        for part in "AB":
            tensors = {}
            for name in learner.adapters.lora.projections:
                (attention, _, target), stack = name.rpartition("."), state[f"lora.{name}.{part}"]
                tensors[f"{attention}.lora_{target[0]}.lora_{part}"] = (
                    stack[rows] if part == "A" else stack[:, rows]
                )
                tensors[f"{attention}.previous_lora_weights_{target[0]}.0.lora_{part}"] = (
                    torch.ones(1)
                )
            torch.save(tensors, weights / f"lora_weights_{part}.pt")
        if gates := list(getattr(learner.adapters.method, "task_gates", []))[: index + 1]:
            torch.save(
                {"0.weight": gates[-1].G1, "2.weight": gates[-1].G2}, weights / "trans_input.pt"
            )
            torch.save(
                torch.stack([gate.key for gate in reversed(gates)]),
                weights / "prompts_keys_till_now.pt",
            )


@pytest.mark.parametrize(
    ("family", "method"), [("t5", "gainlora_inflora"), ("t5", "inflora"), ("llama", "olora")]
)
def test_the_official_layout_opens(request, family, method, tasks, tmp_path, capsys):
    model, folder = request.getfixturevalue(family), tmp_path / "official"
    learner = trained(model, method, lora_alpha=8)
    save_as_official(learner, folder)
    Learner.load_official(folder, model=model, lora_alpha=8, device="cpu").save(tmp_path / "saved")
    assert Learner.load(tmp_path / "saved", device="cpu").nll(PROMPTS, ANSWERS) == learner.nll(
        PROMPTS, ANSWERS
    )
    assert "Give --model" in run_cli(capsys, "eval", folder, status=1)[1]
    out, _ = run_cli(
        capsys, "eval", folder, "--model", model, "--lora-alpha", 8, "--data", tasks, "--json"
    )
    assert list(json.loads(out)["scores"]) == ["pets", "farm"]


def test_a_wrong_official_checkpoint_is_named(t5, llama, tmp_path):
    save_as_official(trained(t5, "gainlora_olora"), tmp_path / "run")
    with pytest.raises(MiniclError, match="does not fit the model"):
        Learner.load_official(tmp_path / "run", make_model(tmp_path / "narrow", "t5", d_kv=4))
    with pytest.raises(MiniclError, match="LLaMA gate"):
        Learner.load_official(tmp_path / "run", llama)
    (tmp_path / "run/2-farm/saved_weights/trans_input.pt").write_bytes(b"not a tensor")
    with pytest.raises(MiniclError, match=r"trans_input\.pt is damaged"):
        Learner.load_official(tmp_path / "run", t5)
    (tmp_path / "run/2-farm").rename(tmp_path / "run/3-farm")
    with pytest.raises(MiniclError, match="numbered 1, 3"):
        Learner.load_official(tmp_path / "run", t5)
