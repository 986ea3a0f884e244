"""Shows the program's messages and progress where Python's own output goes: a terminal, a notebook or a file."""

import fcntl
import html
import json
import os
import shutil
import struct
import sys
import termios
import tty
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

# On a terminal, the program starts each redrawing of its bar with this.
_ERASE = "\r\x1b[K"
_ERROR = "error: "


def _write(stream: TextIO | None, text: str) -> None:
    # A run must outlive the reader of its messages, which the same Ctrl-C may have ended.
    with suppress(OSError, ValueError):
        if stream is not None:
            stream.write(text)
            stream.flush()


class Display:
    """Passes lines on to standard error, among which the program then puts its progress now and then."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.variables: dict[str, str] = {}
        self.last_messages: deque[str] = deque(maxlen=5)
        self._error_lines: list[str] = []
        self._unfinished = b""

    def open(self) -> tuple[int, int]:
        """The ends for reading and for writing of the program's standard error."""
        return os.pipe()

    def feed(self, written: bytes) -> None:
        # A signal's note starts a new line, which would keep the bar before it as a message.
        written = written.replace(b"\nstopping; ", f"{_ERASE}stopping; ".encode())
        *lines, rest = (self._unfinished + written).split(b"\n")
        self._unfinished = rest[max(rest.rfind(_ERASE.encode()), 0) :]
        for raw in lines:
            line = raw.decode(errors="replace").rpartition(_ERASE)[2]
            if line.startswith(_ERROR):
                self.release_error()
            # The last error, with all that follows it, is for an exception.
            if line.startswith(_ERROR) or self._error_lines:
                self._error_lines.append(line)
            elif line:
                self._show(line)

    @property
    def error(self) -> str:
        return "\n".join(self._error_lines).removeprefix(_ERROR)

    def release_error(self) -> None:
        """Shows the error, as no exception is to have it."""
        lines, self._error_lines = self._error_lines, []
        for line in lines:
            self._show(line)

    def draw_bar(self) -> None:
        """Brings the bar up to date."""

    def make_way(self) -> None:
        """Comes before anything else is printed."""

    def close(self) -> None:
        self.make_way()

    @property
    def _bar(self) -> str:
        return self._unfinished.decode(errors="ignore").rpartition(_ERASE)[2]

    def _show(self, line: str) -> None:
        # A long message goes on in indented lines.
        if line.startswith("  ") and self.last_messages:
            self.last_messages[-1] += " " + line.lstrip()
        else:
            self.last_messages.append(line)
        is_warning = self.last_messages[-1].startswith(("warning: ", _ERROR))
        if is_warning or not self.quiet:
            self.make_way()
            _write(self._stream_for(is_warning), line + "\n")

    def _stream_for(self, is_warning: bool) -> TextIO | None:
        return sys.stderr


def _open_terminal(columns: int) -> tuple[int, int]:
    """Only on a terminal does the program keep its progress apart from its lines."""
    reading, writing = os.openpty()
    tty.setraw(writing)
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 0, columns, 0, 0))
    return reading, writing


class _Terminal(Display):
    """Draws the program's own bar."""

    _drawn = ""

    def open(self) -> tuple[int, int]:
        return _open_terminal(shutil.get_terminal_size().columns)

    def draw_bar(self) -> None:
        self._draw(self._bar)

    def make_way(self) -> None:
        self._draw("")

    def _draw(self, bar: str) -> None:
        if bar != self._drawn:
            _write(sys.stderr, _ERASE + bar)
        self._drawn = bar


class _Notebook(Display):
    """Updates one piece of HTML in the cell's output, which needs no widgets."""

    def __init__(self, progress_file: Path) -> None:
        super().__init__(quiet=False)
        self.variables["SHARDTUNE_PROGRESS_FILE"] = str(progress_file)
        self._progress_file = progress_file
        self._handle: Any = None
        self._drawn: object = None

    def open(self) -> tuple[int, int]:
        return _open_terminal(columns=200)

    def draw_bar(self) -> None:
        try:
            progress = json.loads(self._progress_file.read_bytes())
        except (OSError, ValueError):
            return
        if progress == self._drawn:
            return
        self._drawn = progress
        # The program's bar has the time left too, after its brackets.
        label, _, rest = self._bar.partition(" [")
        detail = rest.partition("] ")[2] if label == progress["label"] else progress["detail"]
        bar = f'<progress value="{progress["fraction"]:.4f}" style="vertical-align: middle"></progress>'
        content = {
            "text/html": f"<div>{html.escape(progress['label'])} {bar} {html.escape(detail)}</div>",
            "text/plain": f"{progress['label']}: {detail}",
        }
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def close(self) -> None:
        # Each bar ends with a line of its own.
        if self._handle is not None:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)

    def _stream_for(self, is_warning: bool) -> TextIO | None:
        # Notebooks show standard error in red.
        return sys.stderr if is_warning else sys.stdout


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def choose_display(quiet: bool, scratch: Path) -> Display:
    """With `quiet`, it shows only warnings. `scratch` is a folder that outlives it."""
    if quiet:
        return Display(quiet)
    if is_in_notebook():
        return _Notebook(scratch / "progress.json")
    return _Terminal(quiet) if sys.stderr is not None and sys.stderr.isatty() else Display(quiet)
