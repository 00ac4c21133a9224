"""Writing a file by the runtime's rules: whole or not at all, and for the same readers as the file that it replaces."""

import errno
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_ACL = "system.posix_acl_access"


class WriteFailed(OSError):
    """The name was good, and the disk was not."""


def check_output(path: str, source: str) -> None:
    """Refuses, before any work, an output that would replace the source or that cannot be written."""
    try:
        target = Path(os.path.realpath(path))
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            if target.samefile(source):
                raise ValueError(f"{path} is the file to convert. Give the calibration another name.")
            os.close(os.open(target, os.O_WRONLY))  # a rename would pass over the file's own protection
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}.") from error


def write_whole(path: str, content: bytes) -> None:
    target = Path(os.path.realpath(path))
    try:
        # Nobody else can enter that folder, so the draft is private until it has its name.
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                file.write(content)
                if target.exists():
                    _copy_access(target, draft)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise WriteFailed(f"cannot write {path}: {error.strerror}.") from error


def _copy_access(old: Path, new: Path) -> None:
    """A step that is not allowed leaves the new file more private than the old, never less."""
    status = old.stat()
    mode = status.st_mode & 0o777
    with suppress(OSError):
        os.removexattr(new, _ACL)  # the folder's default
    acl = None
    with suppress(OSError):  # it has none
        acl = os.getxattr(old, _ACL)
    try:
        os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        if acl:
            os.setxattr(new, _ACL, acl)
    except OSError:
        mode = mode & 0o707 | (mode & 0o007) << 3  # its group may do what everyone could
    new.chmod(mode)
