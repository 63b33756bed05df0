"""Learn two tasks with GainLoRA, using nothing but `minicl/core/`.

    python examples/minimal.py MODEL_FOLDER
    torchrun --nproc-per-node 2 examples/minimal.py MODEL_FOLDER

The folder holds a T5 or a LLaMA in Hugging Face's format. Stop the script at any time: the same
command resumes from its checkpoint, which is a file in the current folder.
"""

import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # so that minicl need not be installed

from minicl.core import (
    Decoding,
    Distributed,
    Network,
    NetworkSettings,
    Trainer,
    Training,
    generate,
    load_checkpoint,
    save_checkpoint,
)

Rows = list[tuple[str, str]]  # (prompt, answer)
ANIMALS = ["cat", "dog", "fox", "horse", "sheep", "mouse"]
FOODS = ["bread", "rice", "cheese", "soup", "cake", "apple"]
PLACES = ["city", "river", "forest", "island", "desert", "village"]
PEOPLE = ["doctor", "farmer", "singer", "teacher", "pilot", "baker"]
TRAINING = Training(epochs=6, lr=1e-3, batch_size=8)
SAVE_EVERY = 20  # steps


def make_rows(template: str, words: dict[str, list[str]]) -> tuple[Rows, Rows]:
    """Return the train and test rows of a task whose answers no model knows in advance."""
    rows = [
        (template.format(word=word, number=number), answer)
        for answer, group in words.items()
        for word in group
        for number in range(2, 10)
    ]
    random.Random(0).shuffle(rows)
    return rows[16:], rows[:16]


TASKS = {
    "shelves": make_rows("Which shelf has {word} number {number}?", {"up": ANIMALS, "down": FOODS}),
    "colours": make_rows("Paint {number} of {word}. Colour:", {"red": PLACES, "blue": PEOPLE}),
}


def accuracy(network: Network, rows: Rows) -> float:
    """Generate an answer to each prompt. The gates choose the branches, so no task is named."""
    pairs = network.vocabulary.encode([prompt for prompt, _ in rows])
    answers = generate(network, [pair.prompt for pair in pairs], Decoding(max_new_tokens=4))
    texts = [network.vocabulary.decode(ids).strip() for ids in answers]
    return 100 * sum(text == answer for text, (_, answer) in zip(texts, rows)) / len(rows)


def main(folder: Path) -> None:
    dist = Distributed(distributed=True)  # all of torchrun's processes, or just this one
    network = Network(folder, "gainlora_olora", NetworkSettings(lora_rank=4), dist)

    def report(text: str) -> None:
        if dist.is_main:
            print(text, flush=True)

    checkpoint, saved = Path(f"minimal-{folder.resolve().name}.safetensors"), None
    if dist.on_main(checkpoint.exists):
        saved = load_checkpoint(checkpoint, network)  # the trainer's state, if a task is unfinished
        report(f"Resuming from {checkpoint}")
    finished = network.task_count - (saved is not None)

    for name in list(TASKS)[finished:]:
        prompts, answers = zip(*TASKS[name][0])
        pairs = network.vocabulary.encode(prompts, answers)
        trainer = Trainer(network, pairs, TRAINING, name, saved=saved)
        for line in trainer.steps():
            if line["step"] % SAVE_EVERY == 0:
                save_checkpoint(checkpoint, network, trainer)
                report(f"{name}, step {line['step']}: loss {line['loss']:.4f}")
        trainer.finish()
        save_checkpoint(checkpoint, network)
        saved = None

    for name, (_, test) in TASKS.items():
        report(f"{name}: {accuracy(network, test):.1f}% correct")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
