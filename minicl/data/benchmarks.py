"""The published task orders and prompts, and how each benchmark's files are told apart."""

from pathlib import Path


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Numbered as in the GainLoRA paper. Its scripts swap 3 and 4.
ORDERS: dict[str, tuple[str, ...]] = {
    "superni1": names(
        "task1572 task363 task1290 task181 task002 task1510 task639 task1729 "
        "task073 task1590 task748 task511 task591 task1687 task875"
    ),
    "superni2": names(
        "task748 task073 task1590 task639 task1572 task1687 task591 task363 "
        "task1510 task1729 task181 task511 task002 task1290 task875"
    ),
    "long3": names("mnli cb wic copa qqp boolq rte imdb yelp amazon sst2 dbpedia agnews multirc yahoo"),
    "long4": names("yelp amazon mnli cb copa qqp rte imdb sst2 dbpedia agnews yahoo multirc boolq wic"),
}

# For each layout: the text that carries the definition, if there is one, and the rest of the prompt.
PROMPTS = {
    "superni": ("Definition: {definition}\n\n", "Now complete the following example -\nInput: {input}\nOutput: "),
    "long_sequence": ("{definition}\n", "{input}\nOutput: "),
    "olora": ("{definition}\n", "{input}\nOutput: "),
}
METRIC_OF_LAYOUT = {"superni": "rouge_l", "long_sequence": "exact_match", "olora": "exact_match"}
LAYOUT_OF_FOLDER = {"superni": "superni", "long_sequence": "long_sequence"}
LABELS_FILE = "labels.json"


def layout_of_instances(task: Path, has_definition: bool, has_categories: bool) -> str:
    """Both benchmarks use one file format. Where the parent folder does not name one, what the task holds decides."""
    task = task.resolve()
    if layout := LAYOUT_OF_FOLDER.get(task.parent.name.lower()):
        return layout
    like_long_sequence = (task / LABELS_FILE).is_file() or task.stem.lower() in ORDERS["long3"] or not has_definition
    return "long_sequence" if like_long_sequence and not has_categories else "superni"
