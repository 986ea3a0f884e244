"""The `shardtune` command. It becomes the program, so no Python is left in the process."""

import os
import signal
import sys
from typing import NoReturn

from shardtune._program import PROGRAM, environment


def main() -> NoReturn:
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(PROGRAM, ["shardtune", *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()
