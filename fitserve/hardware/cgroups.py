"""Find the control groups that enclose this process, in version 1 or 2, and read the kernel's small text files."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC = Path("/proc")
VERSION_2 = ""  # its one hierarchy has no name; those of version 1 are named for their controllers

MEMBERSHIP_LINE = re.compile(r"^\d+:([^:\n]*):(.*)$", re.MULTILINE)
MOUNT_LINE = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .*? - (cgroup2?) \S+ (\S+)$", re.MULTILINE)


class Mount(NamedTuple):
    group: PurePosixPath  # the group that it shows as its root
    folder: Path


def enclosing(controller: str) -> list[Path]:
    """The folders of our own group and of every visible one above it, innermost first."""
    if replacement := os.environ.get("FITSERVE_CGROUP_DIR"):
        return _with_groups_above(Path(replacement).absolute(), controller)

    memberships = _memberships()
    # A controller that version 1 holds is absent from version 2.
    hierarchy = controller if controller in memberships else VERSION_2
    if hierarchy not in memberships:
        return []
    own_group = memberships[hierarchy]
    mounts = _mounts(hierarchy)
    for mount in mounts:
        if not own_group.is_relative_to(mount.group):
            continue
        path = own_group.relative_to(mount.group)
        # Path.is_dir would raise where access is denied.
        if ".." not in path.parts and os.path.isdir(mount.folder / path):  # noqa: PTH112
            return [mount.folder / group for group in (path, *path.parents)]
    # Some containers show the host's path, yet mount their own group as the root.
    return [mounts[0].folder] if mounts else []


def _with_groups_above(folder: Path, controller: str) -> list[Path]:
    groups = [folder]
    for parent in folder.parents:
        is_group = any(parent.glob(f"{controller}.*")) or any(parent.glob("cgroup.*"))
        if not is_group:
            break
        groups.append(parent)
    return groups


def _memberships() -> dict[str, PurePosixPath]:
    """Our group in each hierarchy."""
    memberships = {}
    for controllers, group in MEMBERSHIP_LINE.findall(read(PROC / "self/cgroup")):
        for controller in controllers.split(","):
            memberships[controller] = PurePosixPath(group)
    return memberships


def _mounts(hierarchy: str) -> list[Mount]:
    """Where a hierarchy is mounted. The mount that shows the most groups comes first."""
    mounts = []
    for group, folder, filesystem, options in MOUNT_LINE.findall(read(PROC / "self/mountinfo")):
        hierarchies = options.split(",") if filesystem == "cgroup" else [VERSION_2]
        if hierarchy in hierarchies:
            mounts.append(Mount(PurePosixPath(_unescape(group)), Path(_unescape(folder))))
    return sorted(mounts, key=lambda mount: len(mount.group.parts))


def _unescape(field: str) -> str:
    """The kernel writes a space in a path as its octal code."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def read(path: Path) -> str:
    """A file's text. It is empty where the file is missing or forbidden, as most are on any one system."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """A file's one number. None also stands for the words and negative numbers that mean "no limit"."""
    text = read(path).strip()
    return int(text) if text.isdecimal() else None


def read_counters(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line."""
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)\s*$", read(path), re.MULTILINE)}
