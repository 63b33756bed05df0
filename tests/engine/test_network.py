"""What a network holds: added rows of the vocabulary, and a method's options."""

import json

import pytest
from tiny import make_model

from minicl import Learner, MiniclError, OLoRA, Task
from minicl.core import Network, NetworkSettings


@pytest.mark.filterwarnings("ignore:The tokenizer has 321 tokens")
def test_added_rows_are_loaded_and_not_drawn_again(llama, tmp_path):
    size = Learner(llama).network.tokenizer.size
    folder = make_model(tmp_path / "model", "llama", vocab_size=size)
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": size}))
    learner = Learner(folder, "olora", device="cpu")
    learner.learn(Task("a", [("a <pad>", "cat")]), epochs=1)
    learner.save(tmp_path / "run")
    loaded = Learner.load(tmp_path / "run", seed=1)  # which would draw other rows
    assert loaded.nll(["a <pad>"], ["cat"]) == learner.nll(["a <pad>"], ["cat"])


def test_a_method_object_keeps_its_own_options(t5):
    network = Network(t5, OLoRA(lambda1=0.1), NetworkSettings(lora_rank=2))
    assert network.adapters.method.lambda1 == 0.1
    with pytest.raises(MiniclError, match="contradicts the method object"):
        Network(t5, OLoRA(lambda1=0.1), NetworkSettings(lambda1=0.2))
