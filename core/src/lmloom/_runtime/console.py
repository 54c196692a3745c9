"""What a person sees while waiting: bars on a terminal, and plain lines anywhere else."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich import progress
from rich.console import Console as RichConsole

from lmloom._errors import inert

LINE_EVERY = 30  # seconds, where there is no bar to move

Update = Callable[..., None]
"""Moves a bar to the amount that is done, and may set the words beside it."""


class _Console(RichConsole):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, but the work matters more than the word of it.


class Console:
    """Writes to standard error, or nowhere if it is not `shown`."""

    def __init__(self, shown: bool) -> None:
        self.shown = shown
        self._console = _Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("left  {task.fields[words]}", markup=False),
            console=self._console,
            disable=not (shown and (self._console.is_interactive or self._console.is_jupyter)),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._last_line = time.monotonic()

    def say(self, line: str) -> None:
        """Print a line of progress."""
        self._last_line = time.monotonic()
        with contextlib.suppress(OSError):  # The terminal may have hung up.
            self._console.print(inert(line), soft_wrap=True, emoji=False)

    @contextlib.contextmanager
    def bar(self, name: str, total: int, done: int = 0) -> Iterator[Update]:
        """Show a progress bar. The block gets a function to call with the count that is done."""
        task = self._bars.add_task(name, total=total, completed=done, words="")
        self._bars.start()
        first, started = done, time.monotonic()
        rate = 0.0  # as of the previous update, so that the start of a burst does not distort it

        def update(done: int, words: str = "") -> None:
            nonlocal rate
            self._bars.update(task, completed=done, words=inert(words))
            now = time.monotonic()
            if self._bars.disable and now - self._last_line >= LINE_EVERY and rate:
                left = timedelta(seconds=round((total - done) / rate))
                self.say(f"{name} {done:,} of {total:,}  {left} left  {words}".rstrip())
            rate = (done - first) / max(now - started, 1e-9)

        try:
            yield update
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks and not self._bars.disable:
                self._bars.stop()
