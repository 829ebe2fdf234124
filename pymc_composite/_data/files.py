"""Write netCDF files atomically and with a checksum, and detect damage before reading them.

HDF5 can hang or crash on a damaged file, and verifies neither arrays nor text. So the SHA-256 of
the file is appended as a last line. It lies past the end of the HDF5 data, where other readers do
not look.

A truncated file loses that line, and must not be mistaken for a file that never had one. So a mark
near the start records that a checksum is expected. The mark is part of ``_NCProperties``, netCDF's
record of the writing software, which programs do not carry over when they copy the contents to a
new file.
"""

import hashlib
import io
import mmap
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np
import xarray as xr

# These must never change, or a file of a newer format would be reported as damaged.
_MARK = b",pymc_composite=sha256"
_LINE_PREFIX = b"\npymc_composite sha256 "
_LINE_LENGTH = len(_LINE_PREFIX) + 64 + 1


def netcdf_with_checksum(tree: xr.DataTree) -> memoryview:
    """Serialise `tree` as netCDF, followed by its checksum.

    The file is built in memory, because HDF5 crashes the process if it writes to a full disk.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", track_order=True) as file:
        software = f"version=2,hdf5={h5py.version.hdf5_version}"
        file.attrs["_NCProperties"] = np.bytes_(software.encode() + _MARK)
    tree.to_netcdf(buffer, mode="a", engine="h5netcdf")
    line = _checksum_line(buffer.getbuffer())
    buffer.seek(0, os.SEEK_END)
    buffer.write(line)
    return buffer.getbuffer()


def find_damage(file: BinaryIO) -> str | None:
    """Describe what is wrong with a file's bytes, or return None if nothing is found.

    A file that was written without a checksum cannot be verified, and passes.
    """
    if not os.fstat(file.fileno()).st_size:
        return "it is empty"
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        line = content[-_LINE_LENGTH:]
        if line.startswith(_LINE_PREFIX):
            with memoryview(content) as view:
                is_whole = line == _checksum_line(view[:-_LINE_LENGTH])
            return None if is_whole else "its checksum does not match"
        if content.find(_MARK) >= 0:
            return "it was cut short or altered, and no longer ends with its checksum"
    return None


def replace_file(path: Path, content: memoryview) -> None:
    """Write `content` to `path`, so that a reader finds either the whole old file or the new.

    The bytes go to a temporary file in the same folder, which is synced to disk and then renamed.
    """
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


def _checksum_line(content: memoryview) -> bytes:
    return _LINE_PREFIX + hashlib.sha256(content).hexdigest().encode() + b"\n"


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
