"""The exceptions, which carry the program's own messages."""


class Error(Exception):
    """The base of shardtune's exceptions."""

    __module__ = "shardtune"


class InputError(Error, ValueError):
    """Input that you must correct. The message names the place, the cause and the fix."""

    __module__ = "shardtune"


class RunError(Error, RuntimeError):
    """A failure that no change to the input is sure to mend, such as a full disk or a lost rank."""

    __module__ = "shardtune"


class Stopped(RunError):
    """A signal that did not reach this thread stopped the program. A run has saved, and the same call continues it."""

    __module__ = "shardtune"
