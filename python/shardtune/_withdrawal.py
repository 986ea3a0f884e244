"""Gets out of a user's function once the program has stopped waiting for it, so that one that hangs ends the call."""

import select
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_POLL_SECONDS = 0.1
Result = TypeVar("Result")


class Withdrawn(BaseException):
    """Like KeyboardInterrupt, it passes the function's own `except Exception`."""


def unless_withdrawn(channel: socket.socket, work: Callable[[], Result]) -> Result:
    """Raises Withdrawn if the program writes to `channel` or closes it, which it does not while it waits."""
    run = _interrupted if threading.current_thread() is threading.main_thread() else _left_behind
    return run(channel, work)


def _is_withdrawn(channel: socket.socket) -> bool:
    waiting = select.poll()
    waiting.register(channel, select.POLLIN)
    return bool(waiting.poll(0))


def _interrupted(channel: socket.socket, work: Callable[[], Result]) -> Result:
    """The work stays on the main thread, where alone it may use `signal.alarm`, as graders of mathematics do."""
    done = threading.Event()
    is_working = True

    def watch(main: int) -> None:
        while not done.wait(_POLL_SECONDS):
            if _is_withdrawn(channel):
                signal.pthread_kill(main, signal.SIGURG)

    def interrupt(*_: object) -> None:
        if is_working:
            raise Withdrawn

    # Hardly anything else uses this signal, and one that comes too late is ignored. It is repeated, since a function
    # may catch everything.
    before = signal.signal(signal.SIGURG, interrupt)
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    try:
        watcher.start()
        return work()
    finally:
        is_working = False
        done.set()
        signal.signal(signal.SIGURG, signal.SIG_DFL if before is None else before)


def _left_behind(channel: socket.socket, work: Callable[[], Result]) -> Result:
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], _POLL_SECONDS).done:
        if _is_withdrawn(channel):
            raise Withdrawn
    return outcome.result()
