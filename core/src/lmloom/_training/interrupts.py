"""Ctrl-C, SIGTERM and a hang-up wait for the end of the step, where the run can be saved whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. The second is not deferred."""
    asked = threading.Event()

    def handle(number: int, frame: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    main = threading.current_thread() is threading.main_thread()  # Only it may set handlers.
    wanted = (number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP"))
    numbers = [number for number in wanted if main and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
