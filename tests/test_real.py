"""Real models, and the official code's recorded outputs."""

import json

import pytest
import torch
from oracle import assert_agrees, load_reference
from tiny import encode, python_blocks, read_lines, run_cli

from minicl import Learner, Task, load_task

pytestmark = pytest.mark.download
EXAMPLES = [
    (
        "translate English to German: The house is small, but the garden is wide.",
        "Das Haus ist klein.",
    ),
    (
        "Is this review positive or negative?\nThe plot dragged and nobody could act.\nAnswer: ",
        "negative",
    ),
    (
        "summarize: "
        + "The council met on Tuesday and agreed to repair the old bridge by spring. " * 9,
        "A repair.",
    ),
    ("The capital of France is", " Paris, of course."),
]
LARGE = pytest.param("google-t5/t5-large", marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M", LARGE]
)
def test_agrees_with_transformers(name):
    transformers = pytest.importorskip("transformers")
    learner, tokenizer = (
        Learner(name, device="cpu"),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    prompts = [prompt for prompt, _ in EXAMPLES]
    assert [list(pair.prompt) for pair in encode(learner, prompts)] == tokenizer(prompts).input_ids
    reference = load_reference(name)
    assert_agrees(learner, reference, EXAMPLES, new_tokens=12)


@pytest.mark.data
def test_the_official_checkpoint_gives_its_recorded_outputs(test_data):
    learner = Learner.load_official(
        test_data / "reference/official_run", "google-t5/t5-small", 32, device="cpu"
    )
    rows = read_lines(test_data / "reference/official_run_outputs.jsonl")
    for batch in (rows, *([row] for row in rows)):
        prompts, answers = [row["prompt"] for row in batch], [row["answer"] for row in batch]
        assert (
            learner.gates(prompts) - torch.tensor([row["gates"] for row in batch])
        ).abs().max() < 1e-4
        assert learner.nll(prompts, answers) == pytest.approx(
            [row["mean_nll"] for row in batch], abs=1e-4, rel=0
        )
        assert learner.generate(prompts) == [row["prediction"] for row in batch]


@pytest.mark.slow
def test_t5_large_trains_in_fp16():
    task, found = (
        Task("short", train=[(prompt[:60], answer[:9]) for prompt, answer in EXAMPLES] * 2),
        {},
    )
    for precision in ("fp32", "fp16"):
        options = {
            "precision": precision,
            "grad_checkpointing": True,
            "token_budget": 1,
            "dropout": 0,
        }
        learner, events = Learner("google-t5/t5-large", "gainlora_olora", **options), []
        learner.learn(
            task, events.append, optimizer="adafactor", epochs=3, batch_size=8, lr=3e-4
        )  # 8 micro-batches
        found[precision] = [event["loss"] for event in events if event["event"] == "step"]
        largest = max(branches.B.abs().max().item() for branches in learner.adapters.lora)
        print(
            precision,
            "losses",
            found[precision],
            "skipped",
            events[-2].get("skipped", 0),
            "largest B",
            largest,
        )
        assert largest > 0 and found[precision][-1] < found[precision][0]
    assert found["fp16"] == pytest.approx(found["fp32"], rel=0.02)


@pytest.mark.slow
def test_the_built_in_tasks_teach_something(tmp_path, capsys):
    results = {}
    for method in ("seqlora", "gainlora_olora"):
        run_cli(capsys, "train", "--method", method, "--out", tmp_path / method)
        results[method] = json.loads((tmp_path / method / "results.json").read_text())
    assert max(results["seqlora"]["untrained"]) < 10 and results["seqlora"]["ft"] > 30
    assert results["gainlora_olora"]["ap"] > 85 and results["gainlora_olora"]["ft"] < 5


def test_the_readme_example_runs_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in python_blocks("README.md"):
        exec(block, names)
    assert names["learner"].evaluate(names["task"]) == 100


def test_an_instruction_model_chats_as_in_transformers_learns_and_exports(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, learner = (
        transformers.AutoTokenizer.from_pretrained(name),
        Learner(name, device="cpu"),
    )

    def answers(model, chats):
        found = []
        for chat in chats:
            ids = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            new = model.generate(**ids, max_new_tokens=12, do_sample=False)[
                0, ids.input_ids.shape[1] :
            ]
            found.append(tokenizer.decode(new, skip_special_tokens=True))
        return found

    lands = [
        "France",
        "Peru",
        "Japan",
        "Kenya",
        "Spain",
        "Chile",
        "Egypt",
        "Nepal",
        "Italy",
        "Cuba",
    ]
    chats = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in lands]
    assert learner.generate(chats[:3], max_new_tokens=12) == answers(
        load_reference(name), chats[:3]
    )
    learner.learn(Task("refuse", [(chat, "Ask a map.") for chat in chats[2:]]), epochs=15, lr=3e-3)
    learner.export_peft(tmp_path / "adapter", task="refuse")
    served = peft.PeftModel.from_pretrained(load_reference(name), tmp_path / "adapter")
    assert (
        learner.generate(chats[:2], task="refuse")
        == answers(served, chats[:2])
        == ["Ask a map."] * 2
    )


@pytest.mark.data
@pytest.mark.slow
def test_multiple_choice_agrees_with_the_evaluation_harness(test_data, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    name, path = "HuggingFaceTB/SmolLM2-135M", test_data / "data/general/arc_easy.jsonl"
    config = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": lambda row: "ABCDE".index(row["answer"]),
        "metric_list": [{"metric": "acc"}],
    }
    arguments = f"pretrained={name},dtype=float32"
    found = lm_eval.simple_evaluate("hf", arguments, [config], batch_size=16, device="cpu")
    samples = sorted(found["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    scores = [torch.tensor([float(x[0]) for x in sample["filtered_resps"]]) for sample in samples]
    expected = [x["doc"]["choices"][each.argmax()] for x, each in zip(samples, scores)]

    reading = {"template": "Question: {question}\\nAnswer:", "choices_field": "choices"}
    task, learner = load_task(path, need_train=False, **reading), Learner(name, "seqlora")
    assert learner.generate(task.test) == expected
    accuracy = 100 * found["results"]["quiz"]["acc,none"]
    print(f"accuracy: {accuracy:.1f}")
    assert task.define().mean_score(task.test, expected) == pytest.approx(accuracy)


@pytest.mark.slow
def test_the_merged_model_keeps_its_general_answers_in_transformers(tmp_path):
    learner = Learner("HuggingFaceTB/SmolLM2-135M-Instruct", "seqlora", chat="on")
    things = ["lamp", "desk", "sofa", "phone", "watch", "shirt", "chair", "table"]
    rules = {"arrived late": "shipping", "cost too much": "billing"}
    rows = [(f"The {thing} {words}.", label) for thing in things for words, label in rules.items()]
    learner.learn(Task("tickets", rows), epochs=12, base_kl=1)
    assert learner.generate(["The radio cost too much."]) == ["billing"]
    questions = ["What is the capital of France?", "Which planet is the largest?"]
    assert "Paris" in learner.generate(questions)[0]
    learner.merge(tmp_path)
    assert_agrees(learner, load_reference(tmp_path), [(x, "Paris") for x in questions], 16)
