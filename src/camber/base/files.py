"""Replaces a file atomically, and leaves nothing behind if the process is killed."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

_PARTIAL = re.compile(r"\.camber-([0-9a-f]{8})-(\d+)-[0-9a-f]{32}\.partial")
_ABANDONED_SECONDS = 24 * 3600  # for a file of another host, whose processes cannot be seen


def replace_file(
    path: Path, write: Callable[[BinaryIO], None], check: Callable[[Path], object]
) -> None:
    """Write a new file, and put it in the place of `path` once it is complete.

    Args:
        write: Writes the content.
        check: Raises if the finished file is not good. `path` then stays as it was.
    """
    _remove_abandoned(path.parent)
    partial = path.parent / f".camber-{_host()}-{os.getpid()}-{uuid.uuid4().hex}.partial"
    try:
        nameless = _open_nameless(path.parent)
        with nameless or open(partial, "xb") as file:
            write(file)
            _flush(file)
            if nameless:
                _give_name(file, partial)
        check(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that the system removes when this process ends, on file systems that offer one."""
    if not hasattr(os, "O_TMPFILE"):
        return None
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    except OSError:  # as on NFS; if the folder is at fault, opening a named file will say so
        return None


def _give_name(file: BinaryIO, path: Path) -> None:
    try:
        # Python follows the link in /proc only if it is given some descriptor as well.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # there is no /proc, or the file system has no hard links
        with open(path, "xb") as named:
            file.seek(0)
            shutil.copyfileobj(file, named)
            _flush(named)


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _remove_abandoned(folder: Path) -> None:
    """Removes the unfinished files of writers that were killed."""
    for path in folder.glob(".camber-*.partial"):
        if not (owner := _PARTIAL.fullmatch(path.name)):
            continue
        # Another process may remove it first, and in a shared folder it may not be ours to remove.
        with suppress(FileNotFoundError, PermissionError):
            has_ended = owner[1] == _host() and not psutil.pid_exists(int(owner[2]))
            if has_ended or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
