"""Pages that work offline, with no scripts. Whatever they are given stays text."""

from pathlib import Path

import jinja2

from lmloom_analysis.plots import write_file

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lmloom_analysis"), autoescape=True, trim_blocks=True
)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def write(template: str, out: Path, **values: object) -> Path:
    write_file(out, render(template, **values).encode(errors="backslashreplace"))
    return out
