"""The same questions, put to `transformers`, one example at a time."""

import pytest
import torch
from tiny import encode


def load_reference(folder):
    transformers = pytest.importorskip("transformers")
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def reference_nll(reference, pairs):
    losses = []
    for prompt, answer in pairs:
        ids, labels = [*prompt], [*answer]
        if not reference.config.is_encoder_decoder:
            ids, labels = ids + labels, [-100] * len(ids) + labels
        losses.append(
            reference(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        )
    return losses


def reference_answers(reference, learner, pairs, **options):
    answers, stop_ids = (
        [],
        list(dict.fromkeys(learner.network.vocabulary.stop_ids + options.pop("stop_ids", []))),
    )
    for prompt, _ in pairs:
        ids = torch.tensor([[*prompt]])
        new = reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            eos_token_id=stop_ids,
            pad_token_id=0,
            **options,
        )[0, 1 if reference.config.is_encoder_decoder else len(prompt) :].tolist()
        answers.append(
            learner.network.tokenizer.decode(token for token in new if token not in stop_ids)
        )
    return answers


def assert_agrees(learner, reference, examples, new_tokens=8):
    prompts, answers = zip(*examples)
    pairs = encode(learner, prompts, answers)
    ours, theirs = learner.nll(prompts, answers), reference_nll(reference, pairs)
    print(f"largest difference of losses: {max(abs(a - b) for a, b in zip(ours, theirs)):.1e}")
    assert ours == pytest.approx(theirs, abs=1e-4, rel=0)
    expected = reference_answers(reference, learner, pairs, max_new_tokens=new_tokens)
    assert learner.generate(prompts, max_new_tokens=new_tokens) == expected
