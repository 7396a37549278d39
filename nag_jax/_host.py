"""How much memory the operating system will let this process take."""

import contextlib
import functools
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """The bytes left under the limits of the machine, a container and `ulimit`."""
    process = psutil.Process()
    used = process.memory_info()
    room = [x - used.rss for x in (psutil.virtual_memory().total, *_group_limits())]
    # psutil has these only on systems that enforce them.
    for name, taken in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, name):
            limit, _ = process.rlimit(getattr(psutil, name))
            if limit >= 0:  # Otherwise there is none.
                room.append(limit - getattr(used, taken))
    return max(min(room), 0)


@functools.cache
def _group_limits() -> list[int]:
    """The limits of Linux control groups, version 1 or 2: ours and all above it."""
    files, limits = [], []
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    files.append(_GROUPS / level / "memory.max")
                elif "memory" in controllers.split(","):
                    files.append(_GROUPS / "memory" / level / "memory.limit_in_bytes")
    for file in files:
        # A container hides the groups above its own, and "max" means no limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return limits
