"""The control groups that enclose this process, in both versions of their files."""

import os
import re
from pathlib import Path, PurePosixPath

PROC = Path("/proc")


def read(path: Path) -> str:
    """Empty where the file is missing or forbidden, as most are on any one system."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def number(path: Path) -> int | None:
    """None also for the words and negative numbers that mean "no limit"."""
    text = read(path).strip()
    return int(text) if text.isdecimal() else None


def counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)\s*$", read(path), re.MULTILINE)}


def enclosing(controller: str) -> list[Path]:
    """The directories of our own group and of every visible one above it, innermost first."""
    if replacement := os.environ.get("FITSERVE_CGROUP_DIR"):
        groups = [Path(replacement).absolute()]
        while groups[-1].parent != groups[-1] and _is_group(groups[-1].parent, controller):
            groups.append(groups[-1].parent)
        return groups

    memberships = {
        name: path
        for names, path in re.findall(r"^\d+:([^:\n]*):(.*)$", read(PROC / "self/cgroup"), re.MULTILINE)
        for name in names.split(",")
    }
    # A controller that version 1 holds is absent from version 2, whose hierarchy has no name.
    hierarchy = controller if controller in memberships else ""
    if hierarchy not in memberships:
        return []
    own, mounts = PurePosixPath(memberships[hierarchy]), _mounts(hierarchy)
    for root, mount in mounts:
        if own.is_relative_to(root) and ".." not in (parts := own.relative_to(root).parts):
            groups = [mount.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]
            if os.path.isdir(groups[0]):  # noqa: PTH112 (Path.is_dir raises where access is denied)
                return groups
    # Some containers show the host's path, yet mount their own group as the root.
    return [mount for _, mount in mounts[:1]]


def _is_group(directory: Path, controller: str) -> bool:
    return any(directory.glob(f"{controller}.*")) or any(directory.glob("cgroup.*"))


def _mounts(hierarchy: str) -> list[tuple[PurePosixPath, Path]]:
    """Which group each mount shows, and where. The one that shows most comes first."""
    mounts = []
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .*? - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(pattern, read(PROC / "self/mountinfo"), re.MULTILINE):
        if hierarchy in options.split(",") if kind == "cgroup" else not hierarchy:
            mounts.append((PurePosixPath(_unescape(root)), Path(_unescape(mount))))
    return sorted(mounts, key=lambda each: len(each[0].parts))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
