"""Replace a file in one step, so that a reader finds either the old one or the new one, whole."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, content: memoryview) -> None:
    """Write `content` beside `path`, wait until it is on the disk, and rename it."""
    target = path.resolve()  # a symbolic link stays, and leads to the new file
    _require_writable(target)
    partial = target.with_name(f"{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                with suppress(PermissionError):  # some drives have no permissions to set
                    shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and some network drives cannot sync a folder
        _sync_folder(target.parent)


def _require_writable(target: Path) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r}. Create it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"{str(target)!r} is a folder or a device. Give the path of a file.")
    # Renaming asks only for the folder's permission, and would replace a read-only file.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{str(target)!r} is read-only. Save under another name.")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
