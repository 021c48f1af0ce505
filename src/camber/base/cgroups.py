"""The memory limits of Linux control groups, as Docker, Kubernetes and SLURM set them."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def headroom(proc: Path = Path("/proc/self")) -> int:
    """The bytes that can still be allocated before a limit of this process's groups is reached.

    A limit on a group holds for all the groups below it, and for all their processes together.

    Args:
        proc: The folder with the process's files `cgroup` and `mountinfo`.
    """
    return min(map(_headroom_of, _groups(proc)), default=sys.maxsize)


def _groups(proc: Path) -> Iterator[Path]:
    """The folders of the process's own memory group and of all visible groups above it."""
    own = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, options = source.split(" ")[0], source.split(" ")[-1].split(",")
        if kind not in own or (kind == "cgroup" and "memory" not in options):
            continue
        # A container mounts only its own part of the tree, which starts at `root`.
        root, folder = map(_unescaped, mount.split(" ")[3:5])
        inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
        yield from (Path(folder, part) for part in (inside, *inside.parents))


def _headroom_of(group: Path) -> int:
    stat = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
    limits = [_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
    limits.append(stat.get("hierarchical_memory_limit", ""))  # also that of an invisible parent
    numbers = [int(limit) for limit in limits if limit.isdigit()]
    if not numbers:
        return sys.maxsize
    used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
    # The kernel drops cached files before it kills a process, so they count as free.
    cached = sum(
        int(stat.get(f"total_{name}", stat.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )
    return max(min(numbers) - max(used - cached, 0), 0)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _read(path: Path) -> str:
    """A file's text, or nothing if it cannot be read: each system has only some of these files."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
