"""Chat for lmloom: templates, a conversation in the terminal, and a server with OpenAI's API."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "chat_template",
        "jinja",
        "lmloom_chat.template:Jinja",
        "The model's own template, or else a plain one",
        default=True,
    )
    registry.add("command", "chat", "lmloom_chat.commands:Chat", "Talk to a model")
    registry.add(
        "command", "serve", "lmloom_chat.commands:Serve", "Serve a model with OpenAI's API"
    )
