"""The command line. It imports no torch until a command runs."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import lmloom
from lmloom import cli

_FLAGS = {"max_tokens", "stop", "seed", "decoder", "draft", "bos", "special_tokens"}


class Chat(lmloom.Command):
    """`lmloom chat MODEL [TEXT]` answers a message, or without one holds a conversation."""

    def run(
        self,
        model: cli.ModelArgument,
        text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="The message.")] = None,
        input_file: Annotated[
            str | None,
            typer.Option(
                "--input", metavar="FILE", help="A message on each line, or conversations."
            ),
        ] = None,
        system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
        max_tokens: cli.MaxTokens = 512,
        stop: cli.Stop = None,
        temperature: cli.Temperature = None,
        top_k: cli.TopK = None,
        top_p: cli.TopP = None,
        min_p: cli.MinP = None,
        repetition_penalty: cli.RepetitionPenalty = None,
        json_schema: cli.JsonSchema = None,
        regex: cli.Regex = None,
        seed: cli.Seed = None,
        decoder: cli.Decoder = "default",
        draft: cli.Draft = None,
        settings: Annotated[
            list[str] | None,
            typer.Option("--set", metavar="KEY=VALUE", help="A decoder's option, or a processor."),
        ] = None,
        device: cli.Device = "auto",
        weights: cli.Weights = "auto",
        as_json: cli.AsJson = False,
    ) -> None:
        """Talk to a model. With no TEXT or --input, it is a conversation in the terminal."""
        from lmloom_chat import terminal

        if text is not None and input_file:
            raise lmloom.LmloomError("give either TEXT or --input FILE")
        flags = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        flags |= {"repetition_penalty": repetition_penalty, "seed": seed, "max_tokens": max_tokens}
        options: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
        changes = cli.parse_overrides(settings or [])
        if own := changes.keys() & _FLAGS:
            raise lmloom.LmloomError(f'--set: the decoder has no option "{min(own)}"')
        ignore = changes.pop("data.ignore", [])
        if not isinstance(ignore, list):
            ignore = [ignore]
        options |= {"decoder": decoder, "stop": stop or ()} | cli.constraint(json_schema, regex)
        options |= changes
        start = [{"role": "system", "content": system}] if system is not None else []
        loaded = lmloom.load(model, device=device, weights=weights)
        assistant = terminal.Assistant(loaded, options, draft)

        unfinished: list[lmloom.Generation] = []

        def show(answer: lmloom.Generation, unwritten: str) -> None:
            if as_json:
                cli.write_json({"text": answer.text, "finish": answer.finish})
            else:
                cli.write(f"{unwritten}\n")
                if answer.unfinished:
                    typer.echo("(That answer was cut off before its end.)", err=True)
                    unfinished.append(answer)

        if input_file:
            for group in cli.in_groups(_conversations(input_file, start, ignore)):
                for answer in assistant.answers(group):
                    show(answer, f"{answer.text}\n{'-' * 8}")
        else:
            one: list[list[dict[str, Any]]] = [[*start, {"role": "user", "content": text}]]
            for messages in terminal.converse(assistant, start) if text is None else iter(one):
                answer = terminal.answer(assistant, messages, str if as_json else cli.write)
                messages.append({"role": "assistant", "content": answer.text})
                show(answer, "")
        cli.refuse_unfinished(len(unfinished))


def _conversations(
    file: str, start: list[dict[str, str]], ignore: list[str]
) -> Iterator[lmloom.Conversation]:
    """The conversations of a file, each without its last message if that is the assistant's."""
    source = lmloom.Source(str(cli.as_file(Path(file))))
    if lmloom.column_names(source) or source.suffix in (".csv", ".tsv"):
        reader = lmloom.get("data", "chat")(train={"text": []}, ignore=(*ignore,))
        found = ((talk.prompt, talk.tools, talk.variables) for talk in reader.examples([source]))
    else:
        found = (([{"role": "user", "content": line}], (), {}) for line in source.lines())
    for messages, tools, variables in found:
        kept = (m for m in messages if not (start and m["role"] == "system"))
        yield lmloom.Conversation.of([*start, *kept], tools=tools, variables=variables)


class Serve(lmloom.Command):
    """`lmloom serve MODEL` answers OpenAI's API for completions and chat."""

    def run(
        self,
        model: cli.ModelArgument,
        host: Annotated[str, typer.Option(help="Any but loopback needs a key.")] = "127.0.0.1",
        port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
        api_key: Annotated[
            str | None,
            typer.Option(metavar="KEY", envvar="LMLOOM_API_KEY", help="Clients must send it."),
        ] = None,
        special_tokens: Annotated[
            bool,
            typer.Option(
                "--special-tokens", help="Read a special token's name in a prompt as that token."
            ),
        ] = False,
        cache_mb: Annotated[
            int, typer.Option(min=0, help="Megabytes for the states of earlier conversations.")
        ] = 1024,
        draft: cli.Draft = None,
        settings: Annotated[
            list[str] | None,
            typer.Option("--set", metavar="KEY=VALUE", help="Only model_defaults=false."),
        ] = None,
        device: cli.Device = "auto",
        weights: cli.Weights = "auto",
    ) -> None:
        """Serve a model with OpenAI's API, until Ctrl-C."""
        if not all(map(importlib.util.find_spec, ("pydantic", "starlette", "uvicorn"))):
            raise lmloom.LmloomError(
                "this needs a web server: `pip install pydantic starlette uvicorn`"
            )
        changes = cli.parse_overrides(settings or [])
        defaults = changes.pop("model_defaults", True)
        if changes or not isinstance(defaults, bool):
            raise lmloom.LmloomError("--set: the server takes only model_defaults=false")
        from lmloom_chat.server.api import listen, serve
        from lmloom_chat.server.service import Batcher, Service

        with listen(host, port, api_key) as listener:
            loaded = lmloom.load(model, device=device, weights=weights)
            name = Path(model).name if Path(model).is_dir() else model
            batcher = Batcher(
                loaded, model_defaults=defaults, cache_bytes=cache_mb * 2**20, draft=draft
            )
            serve(Service(batcher, name, special_tokens=special_tokens), listener, host, api_key)
