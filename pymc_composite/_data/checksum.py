"""A checksum of every byte of a netCDF file, which is verified before HDF5 reads any of them.

HDF5 can hang or crash on a damaged file, and it checks neither arrays nor text. So the SHA-256 of
the file is appended to it as a last line, past the end that HDF5 knows of, where other readers do
not look. A file that has lost that line must not pass for one that never had it, so a mark near
its start says that the line is due. The mark is in netCDF's record of the writing software, which
a program that copies the contents to a new file does not carry over.
"""

import hashlib
import io
import mmap
import os
from typing import BinaryIO

import h5py
import numpy as np
import xarray as xr

# Every format version keeps these, so that a newer file is not taken for a damaged one.
_MARK = b",pymc_composite=sha256"
_OPENING = b"\npymc_composite sha256 "
_LINE_LENGTH = len(_OPENING) + 64 + 1


def sealed(tree: xr.DataTree) -> memoryview:
    """Build the bytes of the file in memory, for HDF5 crashes the process on a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", track_order=True) as file:
        software = f"version=2,hdf5={h5py.version.hdf5_version}"
        file.attrs["_NCProperties"] = np.bytes_(software.encode() + _MARK)
    tree.to_netcdf(buffer, mode="a", engine="h5netcdf")
    line = _last_line(buffer.getbuffer())
    buffer.seek(0, os.SEEK_END)
    buffer.write(line)
    return buffer.getbuffer()


def find_damage(file: BinaryIO) -> str | None:
    """Say what is wrong with the bytes. A file that never had a checksum cannot be judged."""
    if not os.fstat(file.fileno()).st_size:
        return "it is empty"
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        line = content[-_LINE_LENGTH:]
        if line.startswith(_OPENING):
            with memoryview(content) as view:
                is_whole = line == _last_line(view[:-_LINE_LENGTH])
            return None if is_whole else "its checksum does not match"
        if content.find(_MARK) >= 0:
            return "it was cut short or altered, and no longer ends with its checksum"
    return None


def _last_line(content: memoryview) -> bytes:
    return _OPENING + hashlib.sha256(content).hexdigest().encode() + b"\n"
