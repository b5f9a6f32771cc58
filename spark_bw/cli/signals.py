"""Converts SIGTERM and SIGINT into an exception, so that a command releases its resources before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_received_signals: list[int] = []


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    for ignored_signal in TERMINATION_SIGNALS:  # a second signal must not interrupt the cleanup
        signal.signal(ignored_signal, signal.SIG_IGN)
    _received_signals.append(signal_number)
    raise KeyboardInterrupt


def _list_replaceable_signals() -> list[signal.Signals]:
    """Only the main thread can set a handler, and Python cannot restore one that C code installed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return [number for number in TERMINATION_SIGNALS if is_main_thread and signal.getsignal(number) is not None]


@contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _list_replaceable_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    with preserve_signal_handlers():
        for number in _list_replaceable_signals():
            signal.signal(number, _raise_interrupt)
        try:
            yield
        finally:
            _received_signals.clear()


def get_received_signal() -> int | None:
    """Returns the signal that interrupted the command. Py4J can replace the interrupt with an error of its own."""
    return next(iter(_received_signals), None)
