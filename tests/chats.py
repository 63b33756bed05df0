"""Conversations, and a tiny model with a chat template."""

import json

from tiny import make_model

TEMPLATE = """{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}
{% generation %}{{ m.content }}{% endgeneration %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def turns(*texts, system=None):
    said = [
        {"role": ("user", "assistant")[place % 2], "content": text}
        for place, text in enumerate(texts)
    ]
    return [{"role": "system", "content": system}, *said] if system else said


def chat_model(folder, template=TEMPLATE):
    make_model(folder, "llama", vocab_size=340)
    added = {
        str(id): {"content": text, "special": True}
        for id, text in ((330, "<|start|>"), (331, "<|end|>"))
    }
    settings = {
        "added_tokens_decoder": added,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
