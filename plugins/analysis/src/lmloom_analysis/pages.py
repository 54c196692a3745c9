"""Pages that work offline, with no scripts. Whatever they are given stays text."""

from pathlib import Path

import jinja2

from lmloom_analysis.plots import write_file

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lmloom_analysis"), autoescape=True, trim_blocks=True
)


def write(template: str, out: Path, **values: object) -> Path:
    page = _TEMPLATES.get_template(template).render(values)
    write_file(out, page.encode(errors="backslashreplace"))
    return out
