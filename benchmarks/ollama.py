"""Ollama as a peer. It runs GGUF files on llama.cpp's kernels for AVX2 and AVX-512."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


class Server:
    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
        self.environment = os.environ | own | {"OLLAMA_MAX_LOADED_MODELS": "4"}
        self.folder, self._calls = folder, itertools.count()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = body and json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.host}/api/{path}", data) as reply:
            return json.load(reply)

    def create(self, name: str, file: Path, *flags: str) -> None:
        (recipe := self.folder / f"{name}.Modelfile").write_text(f"FROM {file}\n")
        command = ["ollama", "create", name, "-f", str(recipe), *flags]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def seconds_per_token(self, name: str, prompt: str, tokens: int) -> float:
        """Its own figure for writing, or with one token for reading. It leaves out all else."""
        if tokens == 1:  # Another start each time keeps the prompt out of its cache.
            prompt = f"{chr(ord('A') + next(self._calls) % 26)} {prompt}"
        options = {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1}
        options |= {"num_thread": torch.get_num_threads(), "num_ctx": 1024}
        body = {"model": name, "prompt": prompt, "raw": True, "stream": False, "options": options}
        reply, phase = self.ask("generate", body), "prompt_eval" if tokens == 1 else "eval"
        return reply[f"{phase}_duration"] / 1e9 / reply[f"{phase}_count"]


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Server]:
    server, quiet = Server(folder), subprocess.DEVNULL
    process = subprocess.Popen(
        ["ollama", "serve"], env=server.environment, stdout=quiet, stderr=quiet
    )
    try:
        for _ in range(100):
            with contextlib.suppress(OSError):
                server.ask("version")
                break
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        process.wait()
