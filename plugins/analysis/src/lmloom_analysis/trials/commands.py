"""The command, which imports no torch until it runs."""

from pathlib import Path
from typing import Annotated

import typer

import lmloom
from lmloom import cli
from lmloom_analysis.commands import ExecutorName, Jobs, Metric, Threads, resumable


class Trial(lmloom.Command):
    """`lmloom trial SPEC --try KEY=VALUE --budget TIME --out DIR` gives each idea a verdict."""

    def run(
        self,
        spec: Annotated[Path, typer.Argument(help="The baseline, a TOML file.")],
        candidates: Annotated[
            list[str],
            typer.Option("--try", metavar="KEY=VALUE|FILE", help="A candidate; repeatable."),
        ],
        budget: Annotated[
            str, typer.Option(metavar="TIME", help='For it all, as 30min or "1e14 FLOPs".')
        ],
        out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for runs and report.")],
        match: Annotated[
            str, typer.Option(metavar="flops|tokens|time", help="What the arms get equally.")
        ] = "flops",
        tune: Annotated[
            list[str] | None, typer.Option(metavar="KEY", help="Tune this too; repeatable.")
        ] = None,
        overrides: cli.Overrides = None,
        metric: Metric = None,
        test: Annotated[bool, typer.Option("--test", help="Measure on test data too.")] = False,
        jobs: Jobs = None,
        threads: Threads = None,
        executor: ExecutorName = None,
        as_json: cli.AsJson = False,
    ) -> None:
        """Find out whether an idea is better, with tuned rates, equal cost and paired seeds.

        Run it again to go on, to add a candidate, or to give it a larger budget.
        """
        from lmloom_analysis.trials import summaries
        from lmloom_analysis.trials.conducting import trial

        with resumable():
            result = trial(
                spec,
                out,
                candidates=candidates,
                budget=budget,
                match=match,
                tune=tune or (),
                overrides=cli.parse_overrides(overrides or []),
                metric=metric,
                test=test,
                jobs=jobs,
                threads=threads,
                executor=executor or "local",
            )
        if as_json:
            cli.write_json(result)
        else:
            cli.write("".join(f"{line}\n" for line in summaries.summary(result)))
        raise typer.Exit(int(any(each["failed"] for each in result["candidates"])))
