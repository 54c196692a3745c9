"""Results that are ordinary dicts and lists, and that a notebook shows as tables."""

from typing import Any

from lmloom_analysis import tables


def html(**values: object) -> str:
    from lmloom_analysis import pages  # It imports matplotlib.

    return pages.render("notebook.html", **values)


class Ranking(dict[str, Any]):
    def _repr_html_(self) -> str:
        return html(tables=tables.tables(self), notes=[*tables.remarks(self)])


class RunList(list[dict[str, Any]]):
    def _repr_html_(self) -> str:
        return html(tables=[tables.of_runs(self)])


class Verdicts(dict[str, Any]):
    def _repr_html_(self) -> str:
        from lmloom_analysis.trials import page, summaries

        shown = {"tables": [summaries.table(self)], "plots": page.scaling_uris(self)}
        return html(verdicts=self["candidates"], notes=self["notes"], **shown)
