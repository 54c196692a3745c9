"""The entry point, which turns a user's mistake into a short message and exit status 2."""

import sys
import warnings

import typer

from lmloom._cli import parts, specs, use
from lmloom._cli.options import RegistryFile
from lmloom._cli.process import tune_process
from lmloom._errors import LmloomError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command("init")(specs.init)
app.command("check")(specs.check)
app.command("train")(specs.train)
app.command("eval")(use.evaluate)
app.command("score")(use.score)
app.command("generate")(use.generate)
app.command("tokenize")(use.tokenize)
app.command("list")(parts.list_parts)
app.command("describe")(parts.describe)


@app.callback()
def lmloom(registry: RegistryFile = None) -> None:
    """Assemble a language model from plugins, train it and put it to use."""


def run(arguments: list[str]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(
                f"warning: {message}", err=True
            )
            app(arguments, prog_name="lmloom", obj=arguments)
    except LmloomError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)


def main() -> None:
    tune_process()
    run(sys.argv[1:])
