"""Prompts in the formats of T5's pre-training, which the untrained model can answer."""

import json
from pathlib import Path

from minicl.core.utils.files import read_json, write_file


def examples_of(data: Path, task: str, split: str) -> list[dict[str, str]]:
    path = data / "Long_Sequence" / task / f"{split}.json"
    if not path.is_file():
        raise SystemExit(f"The four-task runs need the file {path}. Check --data.")
    return read_json(path)["Instances"]


def write_watched(data: Path, folder: Path) -> None:
    """Write MNLI as a task that the base model can forget."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = []
        for example in examples_of(data, "mnli", split)[:100]:
            text = example["input"].removeprefix("sentence 1: ")
            premise, hypothesis = text.split("\nsentence 2: ")
            prompt = f"mnli hypothesis: {hypothesis} premise: {premise}"
            rows.append({"input": prompt, "output": example["output"]})
        write_file(folder / f"{split}.json", json.dumps(rows))


def write_general(data: Path, path: Path) -> None:
    """Write general prompts for --base-kl. None is an entailment question, as watched ones are."""
    prefixes = ["summarize:", "translate English to German:", "cola sentence:"]
    rows = []
    for number, example in enumerate(examples_of(data, "agnews", "train")[:300]):
        text = example["input"].partition("\nText: ")[2].strip()
        rows.append({"input": f"{prefixes[number % len(prefixes)]} {text}"})
    write_file(path, json.dumps(rows))
