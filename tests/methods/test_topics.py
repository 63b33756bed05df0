"""Routing conversations by the user's last turn."""

import random

import pytest
from chats import chat_model, turns
from routed_run import write
from tiny import assert_same_state

from minicl import Learner, MiniclError, MiniclWarning, Task, load_task

pytestmark = pytest.mark.filterwarnings("ignore:.*(vocabulary|tokenizer has)")
WORDS = {"pets": "the cat sat mat", "farm": "quick brown fox jumps", "yard": "over lazy dog"}
SYSTEM = "You answer for the shop, and you keep it short."
CALL = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}


def said(name, seed):
    return " ".join(random.Random(seed).choices(WORDS[name].split(), k=9))


def skill(words, system=SYSTEM, name=None, first=0):
    rows = [(turns(said(words, first + n), system=system), "a") for n in range(20)]
    return Task(name or words, rows)


def routes(learner, *chats):
    gates = learner.gates(chats, task="auto")
    return [learner.tasks[row.argmax()] if row.any() else None for row in gates]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    learner, folder = Learner(model, lora_rank=1), tmp_path_factory.mktemp("run")
    for name in ("pets", "farm"):
        learner.learn(skill(name), epochs=1)
    learner.save(folder)
    return folder


PETS, FARM, YARD = (said(name, 99) for name in WORDS)


@pytest.mark.parametrize("system", [SYSTEM, "Be brief.", None])
def test_the_last_turn_decides(run, system):
    expected = {
        (PETS,): "pets",
        (PETS.upper() + "?",): "pets",
        (YARD,): None,
        (PETS, "a", PETS, "a", FARM): "farm",
        (FARM, "a", YARD): None,
        (PETS, "a", FARM, "a", "ok", "a", "go"): "farm",
    }
    chats = [turns(*texts, system=system) for texts in expected]
    assert routes(Learner.load(run), *chats) == list(expected.values())


def test_a_tool_result_stays_with_its_topic(run):
    chat = [*turns(FARM, system=SYSTEM), CALL, {"role": "tool", "content": PETS}]
    assert routes(Learner.load(run, chat="off"), chat) == ["farm"]


def test_generation_uses_the_same_route(run):
    learner, chat = Learner.load(run), turns(PETS, "a", FARM, system="Be brief.")
    losses = {task: learner.nll([chat], ["a"], task=task) for task in (None, "pets", "farm")}
    assert losses[None] == losses["farm"] != losses["pets"]


def test_the_system_turn_decides_between_skills_with_the_same_turns(run):
    learner = Learner.load(run)
    systems = {"french": "Put this into French.", "german": "Put this into German."}
    for first, (name, system) in enumerate(systems.items()):
        learner.learn(skill("yard", system, name, 30 * first), epochs=1)
    for name, system in systems.items():
        chats = [turns(YARD, system=system), turns("1 2 3 4 5 6", system=system)]
        assert routes(learner, *chats, turns(YARD, system=f"{name}, please")) == [name] * 3
    assert routes(learner, turns(PETS, system="Be brief.")) == ["pets"]


def test_the_topics_follow_changes_to_the_run(run):
    learner, chats = Learner.load(run), [turns(x, system=SYSTEM) for x in (PETS, FARM, YARD)]
    before = learner.adapters.state_dict()
    learner.learn(skill("yard"), into="pets", epochs=1)
    assert routes(learner, *chats) == ["pets", "farm", "pets"]
    learner.undo()
    assert_same_state(learner.adapters.state_dict(), before)
    learner.forget("pets")
    assert routes(learner, *chats) == [None, "farm", None]
    assert None not in routes(Learner.load(run, reject_margin=0), *chats)


def test_prompts_to_keep_win_over_a_topic_that_accepts_them(run):
    learner = Learner.load(run, reject_margin=5)
    mixed = [f"{said('yard', n)} the cat sat cat" for n in range(30)]
    assert routes(learner, turns(mixed[0])) == ["pets"]
    learner.keep_base(mixed)
    assert routes(learner, turns(mixed[0]), turns(PETS)) == [None, "pets"]


def test_a_task_from_before_topics_routes_by_its_whole_prompt(run):
    learner = Learner.load(run)
    del learner.adapters.method.topics[0]
    chats = [turns(YARD, system=SYSTEM), turns(FARM, system=SYSTEM), turns(PETS)]
    assert routes(learner, *chats) == ["pets", "farm", None]


@pytest.mark.parametrize("words", [["pets"], ["pets", "farm", "yard"]])
def test_a_skill_with_its_own_system_turn_leaves_the_others_alone(run, words):
    learner, french = Learner.load(run), "Put this into French."
    rows = [(turns(said(x, 50 + n), system=french), "a") for x in words for n in range(12)]
    learner.learn(Task("french", rows), epochs=1)
    usual, translated = ([turns(x, system=y) for x in (PETS, FARM, YARD)] for y in (SYSTEM, french))
    assert routes(learner, *usual) == ["pets", "farm", None]
    assert routes(learner, *translated) == ["french"] * 3


def test_a_head_for_conversations_is_routed_by_the_last_turn(model):
    learner, task = Learner(model), skill("pets")
    rows = [(turns(x.messages[1][1], system=SYSTEM), "ab"[n % 2]) for n, x in enumerate(task.train)]
    learner.learn(Task("pets", rows), head=True)
    chats = turns(PETS, system="Be brief."), turns(YARD, system=SYSTEM)
    assert routes(learner, *chats) == ["pets", None]


def test_a_skill_with_the_same_turns_and_system_turn_must_be_named(run):
    learner = Learner.load(run)
    with pytest.warns(MiniclWarning, match="'again' from those of 'pets'"):
        learner.learn(skill("pets", name="again", first=30), epochs=1)
    with pytest.raises(MiniclError, match="--task"):
        routes(learner, turns(PETS, system=SYSTEM))
    assert routes(learner, turns(FARM, system=SYSTEM)) == ["farm"]


@pytest.mark.parametrize("head", [False, True])
def test_one_word_is_a_wording_under_a_chat_template(model, tmp_path, head):
    rows = [("text", "label"), *((said("pets", n), "ab"[n % 2]) for n in range(30))]
    learner = Learner(model, chat="on", max_target_length=4)
    learner.learn(load_task(write(tmp_path / "pets.csv", rows), template="dog: {text}"), head=head)
    assert routes(learner, f"dog: {FARM}", FARM) == ["pets", None]


def test_drift_is_measured_with_the_router_that_answers(model):
    learner = Learner(model, chat="on", max_target_length=4)
    learner.keep_base([said("yard", n) for n in range(20)])
    learner.adapters.method.kept = []  # so that only the topics can leave them to the base model
    for name in ("pets", "farm"):
        learner.learn(Task(name, [(said(name, n), "a") for n in range(20)]), epochs=1, base_kl=0)
    assert learner.drift() < 1e-6
    assert routes(learner, PETS) == ["pets"]


def test_forgetting_a_conversation_goes_by_its_question_and_not_a_tools_result(model):
    result = {"role": "tool", "content": "the result is a success"}
    chats = [[*turns(said("pets", n)), CALL, result] for n in range(4)]
    learner = Learner(model, "seqlora", chat="off")
    learner.learn(Task("pets", [(chat, "a") for chat in chats]), epochs=1, rehearse="all")
    assert learner.forget_rows(chats[:1])["stored examples"] == 1
