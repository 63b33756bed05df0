import pytest
import sentencepiece
from tokenizer_samples import (
    added,
    assert_equals_sentencepiece,
    random_texts,
    sentencepiece_model,
    write_json,
)

from minicl import load_tokenizer


@pytest.fixture
def t5(tmp_path):
    (tmp_path / "spiece.model").write_bytes(sentencepiece_model("t5"))
    return tmp_path


@pytest.fixture
def llama2(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model("llama"))
    return tmp_path


@pytest.mark.parametrize("family", ["t5", "llama2"])
def test_sentencepiece_ids_are_its_own(request, family):
    assert_equals_sentencepiece(request.getfixturevalue(family), random_texts(300))


def test_t5_sentinels_and_special_tokens(t5):
    tokenizer = load_tokenizer(t5)
    pieces = sentencepiece.SentencePieceProcessor(
        model_proto=sentencepiece_model("t5")
    ).get_piece_size()
    assert (tokenizer.size, tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id) == (
        pieces + 100,
        None,
        1,
        2,
    )
    text = "the <extra_id_0> cat<extra_id_10></s>"
    ids = tokenizer.encode(text, special=True)
    assert ids == [*tokenizer.encode("the"), pieces + 99, *tokenizer.encode("cat"), pieces + 89, 1]
    assert tokenizer.decode([0, *ids, 2, pieces + 100, -100]) == "the cat"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode("the cat .")) == "the cat ."
    assert (tokenizer.count_unknown("the cat"), tokenizer.count_unknown("я cat 猫")) == (0, 2)
    write_json(t5 / "tokenizer_config.json", {"extra_ids": 0})
    assert load_tokenizer(t5).size == pieces


def test_llama2_round_trip_and_bos(llama2):
    tokenizer = load_tokenizer(llama2)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.unk_id) == (1, 2, 0)
    for text in random_texts(300):
        assert tokenizer.decode([1, *tokenizer.encode(text), 2]) == text.replace("▁", " ")
        assert tokenizer.count_unknown(text) == 0
    assert tokenizer.decode(tokenizer.encode("🙂")[:-1]) == "\ufffd" * 3
    write_json(llama2 / "tokenizer_config.json", {"add_bos_token": False})
    assert load_tokenizer(llama2).bos_id is None


@pytest.mark.parametrize(
    ("settings", "spaces"),
    [({}, (1, 1)), ({"legacy": False}, (1, 0)), ({"add_prefix_space": False}, (0, 0))],
)
def test_llama2_leading_spaces(llama2, settings, spaces):
    write_json(llama2 / "tokenizer_config.json", settings)
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model("llama"))
    ids = load_tokenizer(llama2).encode("the</s>the", special=True)
    assert "".join(map(model.id_to_piece, ids)) == f"{'▁' * spaces[0]}the</s>{'▁' * spaces[1]}the"


@pytest.mark.parametrize("source", ["added_tokens.json", "tokenizer_config.json", "tokenizer.json"])
def test_added_tokens_extend_a_sentencepiece_model(llama2, source):
    pad = load_tokenizer(llama2).size
    entries = [added(pad, "[PAD]", special=True), added(pad + 2, "[word]")]
    contents = {
        "added_tokens.json": {entry["content"]: entry["id"] for entry in entries},
        "tokenizer_config.json": {
            "added_tokens_decoder": {entry["id"]: entry for entry in entries}
        },
        "tokenizer.json": {
            "added_tokens": entries,
            "model": {"type": "BPE", "byte_fallback": True},
        },
    }
    write_json(llama2 / source, contents[source])
    if source == "added_tokens.json":
        write_json(llama2 / "special_tokens_map.json", {"pad_token": "[PAD]"})
    tokenizer = load_tokenizer(llama2)
    assert tokenizer.size == pad + 3
    assert tokenizer.encode("[word]") == [pad + 2]
    assert pad not in tokenizer.encode("[PAD]")
    assert tokenizer.encode("[PAD]", special=True) == [pad]
    assert tokenizer.decode([*tokenizer.encode("the"), pad, pad + 1, pad + 2]) == "the[word]"
