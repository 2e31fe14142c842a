"""The file behind a group's shared memory, or behind its mailbox."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import stat
from collections.abc import Callable

from ..._native import MISSING, extension

DIRECTORY = "/dev/shm"

_NAME = re.compile(r"syncbn-[0-9a-f]{32}")


def _bytes_for_hosts(size: int) -> int:
    if MISSING:
        raise OSError(f"shared memory needs the extension: {MISSING}")
    if not hasattr(os, "posix_fallocate"):
        raise OSError("shared memory needs posix_fallocate, which this platform lacks")
    return extension.segment_bytes(size)


def create_segment(size: int, bytes_for: Callable[[int], int] = _bytes_for_hosts) -> str:
    """Make a segment for `size` members and return its name. Raises OSError if that is not possible here."""
    length = bytes_for(size)
    name = f"syncbn-{secrets.token_hex(16)}"
    path = _path(name)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchmod(descriptor, 0o600)  # whatever the umask
        # A sparse file on a full file system would end the job with SIGBUS at the first write.
        os.posix_fallocate(descriptor, 0, length)
    except BaseException as error:
        os.unlink(path)
        if isinstance(error, OSError):
            raise OSError(error.errno, f"cannot reserve {length} bytes in {DIRECTORY}: {error.strerror}") from None
        raise
    finally:
        os.close(descriptor)
    return name


def unlink_segment(name: str) -> None:
    """Remove the segment's name, if it is still there. Attached members are not affected."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_path(name))


def open_segment(name: str, size: int, bytes_for: Callable[[int], int] = _bytes_for_hosts) -> int:
    """Return a descriptor of the segment, having checked that it is this user's alone and made for `size` members."""
    length = bytes_for(size)
    path = _path(name)
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise OSError(errno.EACCES, "the segment is not a file private to this user", path)
        if status.st_size != length:
            raise OSError(errno.EINVAL, f"the segment has {status.st_size} bytes; {size} members need {length}", path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _path(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise OSError(errno.EINVAL, f"{name!r} is not the name of a syncbn segment")
    return os.path.join(DIRECTORY, name)
