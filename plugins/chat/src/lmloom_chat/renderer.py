"""The process in which templates run: a line of JSON comes in, and one goes out.

Jinja's sandbox keeps a template from Python and from files. The process bounds its time and memory.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import os
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

SECONDS, MEGABYTES = 5, 1024


class Generation(jinja2.ext.Extension):
    """transformers has this tag to mark the assistant's words. It writes what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """With the settings and the names that transformers gives a template."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)


def _answer(line: str) -> dict[str, str]:
    source, variables = json.loads(line)
    try:
        text = _compiled(source).render(variables)
    except MemoryError:
        return {"error": f"it needs more than {MEGABYTES:,} MB"}
    except Exception as error:
        return {"error": str(error)[:300] or type(error).__name__}
    too_long = len(text) > 2**20 + 8 * len(line)
    return {"error": f"it writes {len(text):,} characters"} if too_long else {"text": text}


def main() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # Only Linux has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEGABYTES * 2**20,) * 2)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            faulthandler.dump_traceback_later(SECONDS, exit=True, file=nowhere)
            answer = _answer(line)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
