"""Whether a process that lives through a soak takes more and more."""

import statistics
from collections.abc import Sequence
from pathlib import Path

type Resources = tuple[int, int, int, float]


def resources_of(process: int) -> Resources:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    descriptors = len(list(Path(f"/proc/{process}/fd").iterdir()))
    mappings = Path(f"/proc/{process}/maps").read_text().count("memfd:shardtune-")
    return int(fields["Threads"]), descriptors, mappings, int(fields["RssAnon"].split()[0]) / 1024


def what_grew(names: Sequence[str], usage: Sequence[Sequence[Resources]]) -> list[str]:
    """`usage` has each of the named processes after each fault. The first quarter fills caches and thread pools."""
    quarter = len(usage) // 4
    grown = []
    for place, name in enumerate(names):
        for kind, (unit, slack) in enumerate([("threads", 1), ("descriptors", 1), ("outboxes", 1), ("MiB", 1.05)]):
            values = [one[place][kind] for one in usage]
            early, late = values[quarter : 2 * quarter], statistics.median(values[-quarter:])
            print(f"{name}: {statistics.median(early):.1f} {unit} in the second quarter, {late:.1f} in the last")
            grown += [f"the {unit} of {name} grew"] if late > slack * max(early) else []
    return grown
