"""Renders a template, which may be a stranger's code, in a process of its own."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

import lmloom
from lmloom_chat import renderer

_LOCK = threading.Lock()
_RENDERERS: dict[int, subprocess.Popen[str]] = {}  # by our own process id, which a fork changes


def render(source: str, variables: Mapping[str, Any]) -> str:
    question = json.dumps([source, variables], default=str)
    with _LOCK:
        line = ""
        try:
            with contextlib.suppress(OSError):
                line = _ask(question)
        finally:
            if not line:  # After Ctrl-C too, or the next question would get this one's answer.
                _stop()
    answer = json.loads(line) if line else {"error": f"it takes more than {renderer.SECONDS} s"}
    if "error" in answer:
        raise lmloom.LmloomError(f"the model's chat template fails: {answer['error']}")
    return str(answer["text"])


def _ask(question: str) -> str:
    if os.getpid() not in _RENDERERS:
        _RENDERERS[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", renderer.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is not meant for it.
        )
    process = _RENDERERS[os.getpid()]
    print(question, file=process.stdin, flush=True)
    return process.stdout.readline() if process.stdout else ""


@atexit.register
def _stop() -> None:
    if process := _RENDERERS.pop(os.getpid(), None):
        with contextlib.suppress(OSError), process:
            process.kill()
