"""A hook for MkDocs, which gives a page to each linked file outside docs/, such as an example."""

import os
import re
from functools import partial
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """A link to nothing is left as it is, for MkDocs to report."""
    waiting = [(DOCS / file.src_uri, file) for file in files.documentation_pages()]

    def relinked(source: Path, page: File, link: re.Match[str]) -> str:
        if not (target := (source.parent / link[0]).resolve()).exists():
            return link[0]
        target = target / "README.md" if (target / "README.md").is_file() else target
        if (place := uri(target)) not in files.src_uris:
            files.append(file := File.generated(config, place, content=as_page(target)))
            waiting.append((target / "index" if target.is_dir() else target, file))
        return os.path.relpath(place, os.path.dirname(page.src_uri) or ".")

    for source, page in waiting:  # It grows as pages are added.
        page.content_string = LINK.sub(partial(relinked, source, page), page.content_string)
    return files


def uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(DOCS.parent).as_posix()
    return f"repository/{name.removesuffix('.md')}.md"


def as_page(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    if path.is_dir():
        sources = sorted(each for each in path.iterdir() if each.suffix in (".toml", ".py", ".sh"))
        body = "\n".join(f"- [{each.name}]({each.name})" for each in sources)
    else:
        body = f"````{path.suffix[1:] or 'text'}\n{path.read_text(encoding='utf-8')}````"
    return f"---\nsearch: {{exclude: true}}\n---\n# {path.relative_to(DOCS.parent)}\n\n{body}\n"
