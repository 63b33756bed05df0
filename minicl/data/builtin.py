"""Small generated tasks, so that a first run needs no data. Each has a rule that no pretrained model can know."""

import itertools
from collections.abc import Callable, Iterable

from ..utils.seeds import shuffled
from .task import Task

TRAIN, TEST = 240, 60


def split(name: str, examples: Iterable[tuple[str, str]]) -> Task:
    pairs = list(examples)
    pairs = [pairs[index] for index in shuffled(len(pairs), name)]
    return Task(name, train=pairs[TEST : TEST + TRAIN], test=pairs[:TEST], metric="exact_match")


def tickets() -> Task:
    """Which team handles a complaint."""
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
    return split(
        "tickets",
        (
            (f"Support ticket. {opening} my {thing} {trouble}. Which team takes it?", team)
            for team in things
            for thing, opening, trouble in itertools.product(things[team], openings, troubles)
        ),
    )


def pantry() -> Task:
    """On which shelf a food is kept."""
    foods = {
        "top": ("apples", "pears", "bananas", "cherries", "grapes"),
        "middle": ("cheese", "milk", "butter", "yogurt", "cream"),
        "bottom": ("rice", "pasta", "flour", "bread", "oats"),
    }
    cooks, days = (
        ("Anna", "Ben", "Clara", "David", "Emma"),
        ("Monday", "Tuesday", "Friday", "Saturday", "Sunday"),
    )
    return split(
        "pantry",
        (
            (f"On {day} the cook {cook} bought some {food} for the kitchen. Name the shelf:", shelf)
            for shelf in foods
            for food, cook, day in itertools.product(foods[shelf], cooks, days)
        ),
    )


def trips() -> Task:
    """A journey, written as the way back."""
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
    return split(
        "trips",
        (
            (f"Travel log / from {start} to {end} by {vehicle} / entry", f"{end} back to {start}")
            for (start, end), vehicle in itertools.product(
                itertools.permutations(cities, 2), ("train", "bus", "plane", "car")
            )
        ),
    )


BUILTIN: dict[str, Callable[[], Task]] = {"tickets": tickets, "pantry": pantry, "trips": trips}
