"""Small generated tasks, so that a first run needs no data.

Each follows an arbitrary rule, which no pretrained model can know.
"""

import itertools
from collections.abc import Callable

from ...core.utils.seeds import shuffled
from ..task import Task

TRAIN_SIZE = 240
TEST_SIZE = 60


def make_task(name: str, pairs: list[tuple[str, str]]) -> Task:
    pairs = [pairs[index] for index in shuffled(len(pairs), name)]
    test = pairs[:TEST_SIZE]
    train = pairs[TEST_SIZE : TEST_SIZE + TRAIN_SIZE]
    return Task(name, train=train, test=test, metric="exact_match")


def tickets() -> Task:
    """Returns the task of naming the team that handles a complaint."""
    things = {
        "Falcon": ("laptop", "keyboard", "monitor", "printer", "mouse"),
        "Tiger": ("invoice", "refund", "payment", "receipt", "bill"),
        "Whale": ("parcel", "delivery", "shipment", "package", "courier"),
    }
    openings = ("Hello,", "Good morning,", "Sorry to write again, but", "Urgent:", "Dear support,")
    troubles = (
        "is still a problem",
        "has let me down",
        "needs your attention",
        "is not right",
        "worries me",
    )
    pairs = []
    for team in things:
        for thing, opening, trouble in itertools.product(things[team], openings, troubles):
            prompt = f"Support ticket. {opening} my {thing} {trouble}. Which team takes it?"
            pairs.append((prompt, team))
    return make_task("tickets", pairs)


def pantry() -> Task:
    """Returns the task of naming the shelf on which a food is kept."""
    foods = {
        "top": ("apples", "pears", "bananas", "cherries", "grapes"),
        "middle": ("cheese", "milk", "butter", "yogurt", "cream"),
        "bottom": ("rice", "pasta", "flour", "bread", "oats"),
    }
    cooks = ("Anna", "Ben", "Clara", "David", "Emma")
    days = ("Monday", "Tuesday", "Friday", "Saturday", "Sunday")
    pairs = []
    for shelf in foods:
        for food, cook, day in itertools.product(foods[shelf], cooks, days):
            prompt = f"On {day} the cook {cook} bought some {food} for the kitchen. Name the shelf:"
            pairs.append((prompt, shelf))
    return make_task("pantry", pairs)


def trips() -> Task:
    """Returns the task of rewriting a journey as its return trip."""
    cities = (
        "Paris",
        "London",
        "Berlin",
        "Rome",
        "Madrid",
        "Vienna",
        "Dublin",
        "Prague",
        "Boston",
        "Tokyo",
    )
    pairs = []
    for start, end in itertools.permutations(cities, 2):
        for vehicle in ("train", "bus", "plane", "car"):
            prompt = f"Travel log / from {start} to {end} by {vehicle} / entry"
            pairs.append((prompt, f"{end} back to {start}"))
    return make_task("trips", pairs)


BUILTIN: dict[str, Callable[[], Task]] = {"tickets": tickets, "pantry": pantry, "trips": trips}
