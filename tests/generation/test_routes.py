"""Prompts that go to different branches are answered together as they would be alone."""

import pytest
from tiny import make_pairs, make_task, trained

from minicl import Method, RoutedLoRA

pytestmark = pytest.mark.filterwarnings("error::minicl.MiniclWarning")
PROMPTS = [prompt for name in ("pets", "farm") for prompt, _ in make_pairs(name, 2)]


class Sharing(RoutedLoRA):
    """Gives the other branches half a weight."""

    def gates(self, features, task):
        return super().gates(features, task).clamp(min=0.5)


@pytest.mark.parametrize("method", [RoutedLoRA, Sharing])
def test_an_answer_does_not_depend_on_the_other_prompts(llama, method):
    learner = trained(llama, method(), learn={"epochs": 3})
    assert learner.gates(PROMPTS).argmax(1).tolist() == [0, 0, 1, 1]
    assert learner.generate(PROMPTS) == [learner.generate([prompt])[0] for prompt in PROMPTS]


@pytest.mark.parametrize("earlier", [[], ["pets"]])
def test_a_callback_gets_answers_from_the_branch_that_is_being_trained(llama, earlier):
    learner, answers = trained(llama, "routed_lora", earlier), []

    def callback(event):
        if event["event"] == "step":
            answers.append(learner.generate(PROMPTS, task="auto"))

    learner.learn(make_task("farm"), callback, epochs=1, lr=1e-2, batch_size=5)
    assert answers[-1] == learner.generate(PROMPTS, task="auto")
    assert answers[-1] != answers[0]


class Further(Method):
    """Trains a task's branch further with `into`, and has no gates."""

    uses_one_branch = True


def test_a_method_without_gates_uses_its_branches_whatever_it_does_with_more_data(llama):
    answers = ["cat"] * len(PROMPTS)
    expected = trained(llama, "inclora").nll(PROMPTS, answers)
    assert trained(llama, Further()).nll(PROMPTS, answers) == pytest.approx(expected)
