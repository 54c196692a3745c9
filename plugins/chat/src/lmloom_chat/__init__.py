"""Chat for lmloom: templates, a conversation in the terminal, and a server with OpenAI's API."""

import lmloom

_PARTS = [
    ("chat_template", "jinja", "template:Jinja", "The model's own template, or else a plain one"),
    ("command", "chat", "commands:Chat", "Talk to a model"),
    ("command", "serve", "commands:Serve", "Serve a model with OpenAI's API"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_chat.{place}", summary, default=name == "jinja")
