"""Measure how the router divides conversations among three skills under one system prompt.

python -m benchmarks.conversations INTENTS_FOLDER [--split dev|test] [--rows N] [--model ID]

The skills are three of CLINC150's domains. Only the router learns, so nothing is trained. General
chat is CLINC150's small talk. The follow-ups below are model-written.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

from minicl import Learner, Task
from minicl.core.training.passes import task_data
from minicl.data.example import as_prompts
from minicl.data.tokenizing import ExampleTokenizer
from minicl.inference.router import BASE, add_topic, choose_branches

from .updates import read

SYSTEM = "You are the assistant of the Northwind app. Answer briefly, and use a tool if one fits."
REWORDED = "Help our customers. Keep it short."
DOMAINS = {
    "banking": "transfer transactions balance freeze_account pay_bill bill_balance bill_due "
    "interest_rate routing min_payment order_checks pin_change report_fraud account_blocked "
    "spending_history",
    "travel": "book_flight book_hotel car_rental travel_suggestion travel_alert carry_on timezone "
    "travel_notification vaccines translate flight_status international_visa lost_luggage "
    "plug_type exchange_rate",
    "dining": "recipe restaurant_reviews calories nutrition_info restaurant_suggestion cook_time "
    "ingredients_list ingredient_substitution food_last meal_suggestion restaurant_reservation "
    "confirm_reservation how_busy cancel_reservation accept_reservations",
}
SMALL_TALK = (
    "greeting goodbye tell_joke where_are_you_from how_old_are_you what_is_your_name who_made_you "
    "thank_you what_can_i_ask_you what_are_your_hobbies do_you_have_pets are_you_a_bot "
    "meaning_of_life who_do_you_work_for fun_fact"
)
FOLLOW_UPS = ["Yes, please.", "And tomorrow?", "Why?", "The second one", "Try again", "OK, do it"]
FOLLOW_UPS += ["Are you sure?", "What about next week?", "No, the other one", "Tell me more"]


def texts(data: Path, split: str, intents: str) -> list[str]:
    rows = [x for x, label in read(data / f"clinc150/{split}.csv") if label in intents.split()]
    return random.Random(0).sample(rows, len(rows))


def chat(*said: str, system: str = SYSTEM) -> list[dict]:
    messages = [{"role": "system", "content": system}]
    for text in said:
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "Done."}]
    return messages[:-1]


def teach_router(learner: Learner, name: str, rows: list[str]) -> None:
    prepared = learner.prepare(Task(name, [(chat(text), "Done.") for text in rows]))
    data = task_data(learner.network, prepared.train, learner.adapters.lora.task_count)
    add_topic(learner.run, [pair.prompt for pair in prepared.train], None)
    learner.adapters.open_task(data)
    learner.adapters.close_task(data)


def routed(learner: Learner, chats: list[list[dict]]) -> list[str | None]:
    pairs = ExampleTokenizer(learner.network.vocabulary, learner.settings.tokenization).encode(
        as_prompts(chats), None, answers=False
    )
    branches = choose_branches(learner.run, [pair.prompt for pair in pairs])
    return [None if branch == BASE else list(DOMAINS)[branch] for branch in branches]


def measure(learner: Learner, data: Path, split: str) -> dict[str, float]:
    rng = random.Random(0)
    turns = [(x, name) for name, intents in DOMAINS.items() for x in texts(data, split, intents)]
    before = [rng.choice([x for x, other in turns if other != name]) for _, name in turns]
    cases = {
        "first turn": [chat(text) for text, _ in turns],
        "reworded system": [chat(text, system=REWORDED) for text, _ in turns],
        "after another topic": [chat(old, text) for old, (text, _) in zip(before, turns)],
        "follow-up": [chat(text, rng.choice(FOLLOW_UPS)) for text, _ in turns],
    }
    figures = {}
    for case, chats in cases.items():
        found = routed(learner, chats)
        figures[case] = 100 * fmean(x == name for x, (_, name) in zip(found, turns))
    others = {
        "small talk": texts(data, split, SMALL_TALK),
        "out of scope": [x[0] for x in read(data / f"clinc150_out_of_scope_{split}.csv")],
    }
    for case, said in others.items():
        figures[case] = 100 * fmean(map(bool, routed(learner, list(map(chat, said)))))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--rows", type=int, default=1500, help="Training rows of each skill.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    learner = Learner(arguments.model, "routed_lora", precision="fp32")
    for name, intents in DOMAINS.items():
        teach_router(learner, name, texts(arguments.data, "train", intents)[: arguments.rows])
    print(json.dumps(measure(learner, arguments.data, arguments.split)))


if __name__ == "__main__":
    main()
