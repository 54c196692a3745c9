"""Copy the manual to build/docs for the site, with a page for each file that it links to."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
IMAGES = (".svg", ".png")


def stage(folder: Path) -> None:
    """A link to nothing is left as it is, for the builder to report."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(DOCS, folder, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    sources = sorted(DOCS.rglob("*.md"))

    def relinked(source: Path, link: re.Match[str]) -> str:
        base = source if source.is_dir() else source.parent
        if not (target := (base / link[0]).resolve()).exists():
            return link[0]
        target = target / "README.md" if (target / "README.md").is_file() else target
        if target not in sources:
            sources.append(target)
        return os.path.relpath(place(target), place(source).parent)

    for source in sources:  # It grows as links are found.
        (copy := folder / place(source)).parent.mkdir(parents=True, exist_ok=True)
        if source.suffix in IMAGES:
            shutil.copy(source, copy)
        else:
            copy.write_text(LINK.sub(partial(relinked, source), as_page(source)), encoding="utf-8")


def place(path: Path) -> Path:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS)
    name = "repository" / path.relative_to(DOCS.parent)
    return name if path.suffix in (".md", *IMAGES) else Path(f"{name}.md")


def as_page(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    if path.is_dir():
        sources = sorted(file for file in path.iterdir() if file.suffix in (".toml", ".py", ".sh"))
        body = "\n".join(f"- [{file.name}]({file.name})" for file in sources)
    else:
        body = f"````{path.suffix[1:] or 'text'}\n{path.read_text(encoding='utf-8')}````"
    return f"---\nsearch: {{exclude: true}}\n---\n# {path.relative_to(DOCS.parent)}\n\n{body}\n"


if __name__ == "__main__":
    stage(Path("build/docs"))
