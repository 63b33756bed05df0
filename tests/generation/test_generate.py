from collections import Counter

import pytest
import torch
from oracle import load_reference, reference_answers
from tiny import encode, make_pairs, tokenizer_of, trained

from minicl import Learner, MiniclError, MiniclWarning, Task
from minicl.core import Decoding
from minicl.core.generation.search import draw
from minicl.data.example import Example

PROMPTS = [prompt for name in ("pets", "farm") for prompt, _ in make_pairs(name, 3)] + [
    "",
    "the dog " * 30,
]


def frequent_tokens(learner):
    """Stop ids that a random model does produce, so that answers end at many lengths."""
    tokenizer, counts = learner.network.tokenizer, Counter()
    decode, tokenizer.decode = (
        tokenizer.decode,
        lambda ids: counts.update(set(ids[2:]) - set(ids[:2])) or "",
    )
    learner.generate(PROMPTS, max_new_tokens=8, repetition_penalty=1.5)
    tokenizer.decode = decode
    return [token for token, _ in counts.most_common(3)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"num_beams": 3},
        {"num_beams": 4, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_search_agrees_with_transformers(model, options):
    learner = Learner(model, device="cpu")
    options = options | {"max_new_tokens": 9, "stop_ids": frequent_tokens(learner)}
    learner.network.tokenizer.decode = lambda ids: " ".join(map(str, ids))
    answers = learner.generate(PROMPTS, **options)
    assert answers == reference_answers(
        load_reference(model), learner, encode(learner, PROMPTS), **options
    )
    assert min(len(answer.split()) for answer in answers) < 9


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9}], ids=str
)
@pytest.mark.parametrize("method", ["olora", "gainlora_olora", "routed_lora"])
def test_an_answer_depends_on_neither_batch_nor_order(model, method, options):
    learner = trained(model, method, learn={"lr": 1e-3}, token_budget=90)
    options = options | {"stop_ids": frequent_tokens(learner)}
    alone = [learner.generate([prompt], **options)[0] for prompt in PROMPTS]
    assert len(set(alone)) > 1
    assert learner.generate(PROMPTS, **options) == alone
    assert learner.generate(PROMPTS[::-1], batch_size=3, **options) == alone[::-1]
    assert learner.generate(PROMPTS[:3], **options) == alone[:3]  # these share a prefix


def test_sampling_is_seeded_and_leaves_the_global_state(model):
    learner, before = Learner(model), torch.get_rng_state()
    samples = [
        learner.generate(["a dog"] * 4, temperature=1.0, seed=seed, max_new_tokens=9)
        for seed in (0, 0, 1)
    ]
    assert samples[0] == samples[1] != samples[2]
    assert len(set(samples[0])) == 4
    assert learner.generate(PROMPTS, top_k=1, max_new_tokens=5) == learner.generate(
        PROMPTS, max_new_tokens=5
    )
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
    ],
)
def test_samples_have_the_right_distribution(options, weights):
    logits, uniforms = (
        torch.tensor([1.0, 4, 2, 3]).log().expand(2000, 4),
        (torch.arange(2000.0).double() + 0.5) / 2000,
    )
    shares = draw(logits, uniforms, Decoding(**options)).bincount(minlength=4) / 2000
    assert shares.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=1e-3)


def test_eos_is_trained_so_answers_stop(model):
    learner = Learner(model, "finetune", dropout=0)
    learner.learn(
        Task("stop", train=[("a cat", "dog"), ("the fox", "lazy mat")]), epochs=40, lr=1e-2
    )
    assert learner.generate(["a cat", "the fox"]) == ["dog", "lazy mat"]


def test_what_each_backbone_reads(t5, llama):
    for folder, before, after, eos in ((t5, [], [1], 1), (llama, [1], [], 2)):
        learner = Learner(folder)
        ids_of = learner.network.tokenizer.encode
        with (
            pytest.warns(MiniclWarning, match="1 of 1 examples spell")
            if folder == t5
            else torch.no_grad()
        ):
            ((prompt, answer),) = encode(learner, ["a {cat} </s> {0}"], ["dog"])
        assert (list(prompt), list(answer)) == (
            before + ids_of("a {cat} </s> {0}") + after,
            [*ids_of("dog"), eos],
        )
        assert eos not in prompt[:-1]
        assert eos in encode(Learner(folder, special_tokens=True), ["a </s> a"])[0].prompt[:-1]


def test_a_long_prompt_keeps_its_instruction_and_cue(model):
    learner = Learner(model, max_source_length=40, max_target_length=4)
    head, body, tail = "quick fox ", "the cat sat " * 30, " lazy dog"
    examples = [
        Example(head + body + tail, (body,), (len(head), len(head + body))),
        Example(f"{body}\nover", ("",)),
    ]
    with pytest.warns(MiniclWarning) as caught:
        pairs = tokenizer_of(learner).encode(examples, "Here")
    texts = [learner.network.tokenizer.decode(pair.prompt) for pair in pairs]
    assert [len(pair.prompt) for pair in pairs] == [40, 40]
    assert len(pairs[0].answer) == 4
    assert texts[0].startswith("quick fox the cat")
    assert texts[0].endswith("lazy dog")
    assert texts[1].endswith("over")
    assert [str(each.message)[:26] for each in caught] == [
        "Here: 2 of 2 prompts were ",
        "Here: 1 of 2 answers were ",
    ]


def test_an_overlong_instruction_does_not_crowd_out_the_input(model):
    learner, head = Learner(model, max_source_length=20), "the cat sat " * 30
    examples = [
        Example(f"{head}{word} .", ("",), (len(head), len(head) + 3)) for word in ("dog", "fox")
    ]
    with pytest.warns(MiniclWarning, match="instruction|were cut"):
        pairs = tokenizer_of(learner).encode(examples, "Here")
    assert pairs[0].prompt != pairs[1].prompt
    assert all(len(pair.prompt) <= 20 for pair in pairs)


def test_empty_and_wrong_input(model):
    learner = trained(model, "gainlora_olora")
    assert (learner.generate([]), learner.nll([], []), learner.gates([]).shape) == ([], [], (0, 2))
    for call, message in [
        (lambda: learner.generate("a cat"), "list of strings"),
        (lambda: learner.generate([None]), "example 1"),
        (lambda: learner.nll(["a"], []), "1 prompts but 0 answers"),
        (lambda: learner.generate(["a"], num_beams=2, top_p=0.5), "does not sample"),
        (lambda: learner.generate(["a"], max_new_token=2), "Did you mean max_new_tokens"),
        (lambda: learner.generate(["a"], top_p=1.5), "top_p"),
    ]:
        with pytest.raises(MiniclError, match=message):
            call()


def test_an_answer_goes_on_unchanged_when_its_cache_grows(model, monkeypatch):
    learner = trained(model, "gainlora_olora", learn={"lr": 1e-3})
    for options in ({"temperature": 1.0}, {"num_beams": 2}):
        expected = learner.generate(PROMPTS, **options)
        with monkeypatch.context() as patch:
            for module in ("steps", "generate"):
                patch.setattr(f"minicl.core.generation.{module}.ROOM", 2)
            assert learner.generate(PROMPTS, **options) == expected
