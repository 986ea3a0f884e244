"""Runs the program, answers its requests, and turns its ending into a result or an exception."""

import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ._callbacks import Responder
from ._display import Display, choose_display, is_in_notebook
from ._errors import Error, InputError, RunError, Stopped
from ._program import PROGRAM, environment
from ._withdrawal import Withdrawn, unless_withdrawn

_POLL_MS = 100
# As the program has it: an interrupt that comes sooner after the first is an echo, and a later one gives up the save.
_ECHO_SECONDS = 1


def call(arguments: Sequence[str], *, quiet: bool, responder: Responder | None = None) -> str:
    """Returns the program's standard output. It has always ended by the time that this returns or raises."""
    responder = responder or Responder()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardtune-")))
        printed = stack.enter_context(open(scratch / "printed", "w+b"))
        display = choose_display(quiet, scratch)
        stack.callback(display.close)
        channel, its_channel = (stack.enter_context(end) for end in socket.socketpair())
        for end in (channel, its_channel):
            end.setblocking(True)  # Whatever socket.setdefaulttimeout() was given.
        messages, its_messages = display.open()
        stack.callback(os.close, messages)
        caller = json.dumps({"socket": its_channel.fileno(), **responder.describe()})
        try:
            process = subprocess.Popen(
                [PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=its_messages,
                pass_fds=[its_channel.fileno()],
                env={**environment(), **display.variables, "SHARDTUNE_CALLER": caller},
                # In this process group, Ctrl-Z suspends it too. But Jupyter kills the group of a kernel that has died,
                # which would cut the save short.
                start_new_session=is_in_notebook(),
            )
        except OSError as error:
            raise RunError(f"cannot start {PROGRAM}: {error.strerror}") from None
        finally:
            os.close(its_messages)
            its_channel.close()
        _Conversation(process, messages, channel, display, responder).run()
        if process.returncode != 0:
            raise _failure(process.returncode, display) from responder.reward_failure
        display.release_error()
        printed.seek(0)
        return printed.read().decode(errors="surrogateescape")


def _failure(status: int, display: Display) -> Error:
    if display.error:
        return InputError(display.error) if status == 2 else RunError(display.error)
    if status < 0:
        kind = Stopped if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) else RunError
        return kind(f"shardtune was ended by signal {-status} ({signal.strsignal(-status)})")
    if display.last_messages and display.last_messages[-1].startswith("stopped"):
        return Stopped(display.last_messages[-1])
    return RunError("\n".join([f"shardtune exited with the status {status}", *display.last_messages]))


class _Conversation:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        messages: int,
        channel: socket.socket,
        display: Display,
        responder: Responder,
    ) -> None:
        self._process = process
        self._messages = messages
        self._channel = channel
        self._display = display
        self._responder = responder
        self._received = bytearray()
        self._is_listening = True
        self._has_messages = True
        os.set_blocking(messages, False)

    def run(self) -> None:
        """Until the program has ended. An interrupt, or a callback's exception, is raised only once it has saved."""
        try:
            self._follow()
        except BaseException:
            self._wait_for_save()
            raise

    def _wait_for_save(self) -> None:
        asked_at = time.monotonic()
        self._is_listening = self._display.quiet = False
        while True:
            try:
                # Unlike a second SIGINT, this never makes it give up. The channel's end reaches a rank that waits.
                self._process.terminate()
                with suppress(OSError):
                    self._channel.shutdown(socket.SHUT_RDWR)
                self._follow()
                return self._display.release_error()
            except KeyboardInterrupt:
                if time.monotonic() - asked_at >= _ECHO_SECONDS:
                    self._process.kill()

    def _follow(self) -> None:
        while self._has_messages and self._process.poll() is None:
            waiting = select.poll()
            waiting.register(self._messages, select.POLLIN)
            if self._is_listening:
                waiting.register(self._channel, select.POLLIN)
            ready = dict(waiting.poll(_POLL_MS))
            self._read_messages()
            self._display.draw_bar()
            if self._channel.fileno() in ready:
                self._read_requests()
        self._process.wait()
        self._read_messages()

    def _read_messages(self) -> None:
        while self._has_messages:
            try:
                written = os.read(self._messages, 1 << 16)
            except BlockingIOError:
                return
            except OSError:  # How a terminal says that its last writer has gone.
                written = b""
            self._has_messages = bool(written)
            self._display.feed(written)

    def _reply(self, request: dict[str, Any]) -> dict[str, Any]:
        self._display.make_way()
        if request["kind"] != "reward":
            return self._responder.reply(request)
        return unless_withdrawn(self._channel, lambda: self._responder.reply(request))

    def _read_requests(self) -> None:
        try:
            written = self._channel.recv(1 << 20)
        except ConnectionError:
            written = b""
        self._is_listening = bool(written)
        self._received += written
        if b"\n" not in written:
            return
        *lines, self._received = self._received.split(b"\n")
        for line in lines:
            try:
                request = json.loads(line)
            except ValueError:
                continue
            try:
                reply = json.dumps(self._reply(request))
            except Withdrawn:
                continue
            with suppress(ConnectionError):
                self._channel.sendall(f"\n{reply}\n".encode(), socket.MSG_NOSIGNAL)
        self._display.draw_bar()
