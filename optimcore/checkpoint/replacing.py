"""Replace a file atomically, and clear away what saves that were killed have left."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_PARTIALS = f".*.{'[0-9a-f]' * 8}.partial"
_HEADER = b'{"__metadata__":{"format":"optimcore"'
"""What follows the first eight bytes of a checkpoint."""


def check_file_name(path: str | os.PathLike[str]) -> None:
    """Refuse what can only name a directory. A `Path` made of it would no longer show that."""
    if os.path.basename(path) in ("", ".", ".."):
        raise ValueError(
            f"{os.fspath(path)!r} names a directory, which is not a regular file; add a file's name"
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` once it is whole and flushed."""
    path = Path(os.path.realpath(path))  # A link stays a link.
    _check_target(path)
    _clear_dead_partials(path.parent)
    with _partial_file(path) as file:
        if path.exists():
            os.chmod(file.name, stat.S_IMODE(path.stat().st_mode))
        yield file
        file.flush()
        os.fsync(file.fileno())
        if sys.platform == "win32":  # It renames no open file. Elsewhere the lock must last.
            file.close()
        os.replace(file.name, path)
    if os.name == "posix":
        _flush_directory(path.parent)


def _check_target(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file; give the name of one to save to")
    # A rename asks only the directory, and root may write anything, so the mode has to be read.
    if not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise ValueError(f"{path} is read-only; save under another name, or make it writable")


@contextlib.contextmanager
def _partial_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a hidden file beside `path`. Its lock, which dies with the process, marks it live."""
    while True:
        # Even in four-byte characters, this name is within the usual limit of 255 bytes.
        partial = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")
        try:
            with open(partial, "xb") as file:
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # Without locks, nothing is cleared either.
                        fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # Another save may have cleared it before it was locked.
                    yield file
                    return
        finally:
            partial.unlink(missing_ok=True)


def _clear_dead_partials(directory: Path) -> None:
    for partial in directory.glob(_PARTIALS):
        with contextlib.suppress(OSError):  # It is live, gone, or another user's.
            if not stat.S_ISREG(partial.lstat().st_mode):
                continue
            with open(partial, "rb") as file:
                if not _HEADER.startswith(file.read(8 + len(_HEADER))[8:]):
                    continue
                if sys.platform == "win32":  # It deletes no file that anyone has open.
                    file.close()
                else:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                partial.unlink()


def _flush_directory(path: Path) -> None:
    """The new name must reach the disk too, where the file system has a way to ask for that."""
    try:
        directory = os.open(path, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
