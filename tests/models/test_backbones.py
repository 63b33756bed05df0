"""The backbones against `transformers`, and strict loading."""

import json

import pytest
import torch
from oracle import assert_agrees, load_reference, reference_nll
from tiny import (
    CONFIGS,
    add_tokenizer,
    edit_weights,
    encode,
    make_model,
    make_pairs,
    make_task,
    trained,
)

from minicl import Learner, MiniclError
from minicl.core.generation.choices import choice_scores

LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "t5 original": ("t5", {"feed_forward_proj": "relu", "tie_word_embeddings": True}),
    "t5 v1.1": ("t5", {}),
    "t5 uneven depths": ("t5", {"num_decoder_layers": 1, "relative_attention_max_distance": 20}),
    "t5 wide": ("t5", {"d_model": 128, "d_kv": 32, "d_ff": 160, "vocab_size": 2500}),
    "llama 1": ("llama", {"num_key_value_heads": 4}),
    "llama grouped": ("llama", {"rope_theta": 500000.0}),
    "llama tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama head_dim": ("llama", {"head_dim": 12}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 old": (
        "llama",
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
    ),
    "llama3 new": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}},
    ),
    "t5 early flan": ("t5", {"feed_forward_proj": "gelu", "is_gated_act": True}),
    "mistral": ("llama", {"model_type": "mistral", "sliding_window": 5}),
    "mistral without a window": ("llama", {"model_type": "mistral", "sliding_window": None}),
    "qwen2": ("llama", {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1}),
    "qwen2 windows": (
        "llama",
        {
            "model_type": "qwen2",
            "sliding_window": 5,
            "max_window_layers": 1,
            "use_sliding_window": True,
        },
    ),
    "qwen3": ("llama", {"model_type": "qwen3", "head_dim": 12, "tie_word_embeddings": True}),
    "linear old": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "linear new": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}},
    ),
}
EXAMPLES = [*make_pairs("pets", 4), ("the dog " * 40, "a quick brown fox"), ("a", "")]


@pytest.mark.parametrize("variant", VARIANTS)
def test_agrees_with_transformers(tmp_path, variant):
    folder = make_model(tmp_path, VARIANTS[variant][0], **VARIANTS[variant][1])
    learner, reference = Learner(folder, device="cpu"), load_reference(folder)
    assert_agrees(learner, reference, EXAMPLES)
    assert_agrees(learner, reference, make_pairs("farm", 3), new_tokens=2)  # these share a prefix
    prompts, choices = (
        [prompt for prompt, _ in EXAMPLES],
        ["the cat sat on the mat", "the cat", "the dog", "a", ""],
    )
    pairs = [encode(learner, [prompt] * 5, choices) for prompt in prompts]
    totals = [
        [-loss * len(pair.answer) for pair, loss in zip(row, reference_nll(reference, row))]
        for row in pairs
    ]
    found = choice_scores(
        learner.network, [row[0].prompt for row in pairs], [x.answer for x in pairs[0]], None
    )
    assert found.allclose(torch.tensor(totals), atol=1e-3)
    assert learner.classify(prompts, choices).equal(found.softmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_reads_shards_that_transformers_wrote(tmp_path, family, dtype):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )
    kind.from_config(transformers.AutoConfig.for_model(**CONFIGS[family])).to(
        dtype
    ).save_pretrained(tmp_path, max_shard_size="20KB")
    add_tokenizer(tmp_path, family)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_agrees(Learner(tmp_path, device="cpu"), load_reference(tmp_path), EXAMPLES[:3])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("lm_head.weight"), "lm_head.weight is missing"),
        (
            lambda weights: weights.update({"lm_head.weight": torch.zeros(3, 32)}),
            r"lm_head.weight.*\[3, 32\]",
        ),
        (lambda weights: weights.update({"extra.weight": torch.zeros(1)}), "extra.weight"),
        (
            lambda weights: weights.update({"lm_head.weight": weights["lm_head.weight"].char()}),
            "quantised",
        ),
    ],
)
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_wrong_tensor_is_named(tmp_path, family, edit, message):
    edit_weights(make_model(tmp_path, family), edit)
    with pytest.raises(MiniclError, match=message):
        Learner(tmp_path)


def test_known_leftovers_are_ignored(tmp_path, t5):
    leftover = {
        "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": torch.ones(32, 4)
    }
    edit_weights(make_model(tmp_path, "t5"), lambda weights: weights.update(leftover))
    assert Learner(tmp_path).nll(["a"], ["dog"]) == Learner(t5).nll(["a"], ["dog"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant"),
        ({"hidden_act": "relu"}, "relu"),
        ({"num_attention_heads": 0}, "num_attention_heads as 0"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ({"eos_token_id": "2"}, "eos_token_id"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, change, message):
    config = make_model(tmp_path, "llama") / "config.json"
    config.write_text(json.dumps(CONFIGS["llama"] | change))
    with pytest.raises(MiniclError, match=message):
        Learner(tmp_path)


def test_absent_or_cut_weights_are_named(tmp_path):
    weights = make_model(tmp_path, "llama") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(MiniclError, match=r"model\.safetensors is missing or damaged"):
        Learner(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(MiniclError, match="safetensors"):
        Learner(tmp_path)


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_small_table_grows_and_is_saved(tmp_path, family):
    folder = make_model(tmp_path / "model", family, vocab_size=20)
    learner = trained(folder, "olora", ["pets"])
    learner.save(tmp_path / "run")
    loaded = Learner.load(tmp_path / "run", seed=5, device="cpu")
    other_seed = Learner(folder, seed=5, device="cpu")
    tables = [each.network.backbone.embedding.weight for each in (learner, loaded, other_seed)]
    assert len(tables[0]) == learner.network.tokenizer.size
    assert torch.equal(tables[0], tables[1])
    assert not torch.equal(tables[0], tables[2])


def test_spare_rows_decode_to_nothing(model):
    network = Learner(model).network
    spare = range(network.tokenizer.size, len(network.backbone.head))
    assert spare
    assert network.tokenizer.decode(spare) == ""


def test_long_prompts_work_on_t5(t5):
    learner = Learner(t5)
    (pair,) = encode(learner, ["the dog " * 150], ["a"])
    assert len(pair.prompt) > 512
    assert learner.nll(["the dog " * 150], ["a"])[0] > 0


def test_past_the_context_of_llama_is_refused(tmp_path, llama):
    with pytest.raises(MiniclError, match="context length of 640"):
        Learner(llama, max_source_length=1024)
    learner = Learner(make_model(tmp_path, "llama", max_position_embeddings=40), "olora")
    with pytest.raises(MiniclError, match="context length of 40"):
        learner.generate(["a"], max_new_tokens=50)
    with pytest.raises(MiniclError, match="can read 40 tokens"):
        learner.nll(["the dog " * 40], ["a"])
    learner.learn(make_task(train=1), epochs=1)


@pytest.mark.parametrize("variant", ["mistral", "qwen2 windows", "qwen3", "t5 v1.1"])
@pytest.mark.parametrize("method", ["gainlora_inflora", "olora"])
def test_every_projection_of_every_family_trains(tmp_path, variant, method):
    folder = make_model(tmp_path / "base", VARIANTS[variant][0], **VARIANTS[variant][1])
    learner = trained(folder, method, targets="all-linear", memory_eps=0.8, grad_checkpointing=True)
    assert len(learner.adapters.lora.projections) == (36 if "t5" in variant else 14)
    assert all(branches.B.any() for branches in learner.adapters.lora)
    if method == "olora":
        learner.merge(tmp_path / "merged")
        assert_agrees(learner, load_reference(tmp_path / "merged"), EXAMPLES, new_tokens=2)


def test_linear_rope_scaling_extends_the_context(tmp_path):
    scaling = {"type": "linear", "factor": 4.0}
    folder = make_model(tmp_path, "llama", max_position_embeddings=40, rope_scaling=scaling)
    assert Learner(folder).network.backbone.context_length == 160
