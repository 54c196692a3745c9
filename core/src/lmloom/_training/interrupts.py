"""Ctrl-C and SIGTERM wait for the end of the step, where the run can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved what it could."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. The second is not deferred."""
    asked = threading.Event()

    def handle(number: int, frame: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    main = threading.current_thread() is threading.main_thread()  # Only it may set handlers.
    numbers = [signal.SIGINT, signal.SIGTERM] if main else []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
