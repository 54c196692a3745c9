"""Tiny chat models and conversations. The templates are ours, each in the manner of a family's."""

import tokenizers

from hub import edit_json, load, save_random
from support import write_records

CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "<s>system\nBe kind.</s>\n{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ '\\n' }}{% endif %}"
)
FORGETFUL = (  # Only the last answer keeps its thinking.
    "{% for m in messages %}<s>{{ m.role }}{{ '\\n' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}"
    "</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ '\\n' }}{% endif %}"
)
BRACKETS = (  # The system message moves to the last question, and no token marks a role.
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[Q] {{ messages[0].content ~ ' ' if loop.revindex <= 2 and messages[0].role == 'system' }}"
    "{{ m.content | trim }} [A]{% else %}{% generation %} {{ m.content | trim }}{{ eos_token }}"
    "{% endgeneration %}{% endif %}{% endfor %}"
)
OTHER_END = CHATML.replace("</s>", "<mask>")


def said(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def save_chat_model(template=CHATML, folder="hub", family="llama", **settings):
    theirs = save_random(
        family,
        folder,
        **{"n_positions" if family == "gpt2" else "max_position_embeddings": 256} | settings,
    )
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    edit_json(
        f"{folder}/tokenizer_config.json",
        chat_template=template,
        tokenizer_class="PreTrainedTokenizerFast",
        **ends,
    )
    return theirs


def chat_model(template=CHATML, *, prefixed=False):
    """A `prefixed` tokenizer puts a space before the first text, as SentencePiece does."""
    save_chat_model(template)
    if prefixed:
        engine = tokenizers.Tokenizer.from_file("hub/tokenizer.json")
        first = tokenizers.pre_tokenizers.Metaspace(" ", "first", split=False)
        engine.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([first, engine.pre_tokenizer])
        engine.save("hub/tokenizer.json")
    return load()


SOUNDS = {"dog": "barks", "cat": "purrs", "owl": "hoots", "bee": "hums"}


def sounds(name="chats.jsonl", times=6):
    pairs = [*SOUNDS.items()] * times
    return write_records(name, ({"messages": said(f"the {a}?", b), "sound": b} for a, b in pairs))


def tuning(start="hf:hub", **tables):
    spec = {
        "model": {"from": start},
        "data": {"type": "chat", "train": "chats.jsonl", "validation": 0.2},
        "train": {"steps": 6, "batch_size": 4, "device": "cpu"},
    }
    return spec | {k: spec.get(k, {}) | v if isinstance(v, dict) else v for k, v in tables.items()}
