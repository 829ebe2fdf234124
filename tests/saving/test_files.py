"""A save is whole or does not happen, and a file that has changed is refused."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pymc_composite as pmc
from pymc_composite._data import memory
from pymc_composite.saving import results

SAVED = Path(__file__).parents[1] / "saved"
OLD = xr.DataTree.from_dict({"posterior": xr.Dataset({"mu": ("draw", [1.0, 2.0])})})
NEW = xr.DataTree.from_dict({"posterior": xr.Dataset({"mu": ("draw", np.arange(1e5))})})
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


@pytest.fixture
def path(tmp_path):
    pmc.save(OLD, tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


@pytest.mark.parametrize("step", ["xarray.DataTree.to_netcdf", "os.fsync", "os.replace"])
def test_an_interrupted_save_leaves_the_older_file(step, path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        pmc.save(NEW, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@posix
@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_so_does_a_full_disk_or_a_process_that_is_killed_while_writing(killed, path):
    script = f"""
import resource, signal, sys
from tests.saving.test_files import NEW, pmc
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    pmc.save(NEW, sys.argv[1])
except OSError:
    sys.exit(3)
"""
    run = subprocess.run([sys.executable, "-c", script, path], cwd=SAVED.parents[1])
    assert run.returncode == (-signal.SIGXFSZ if killed else 3)
    assert pmc.load(path).identical(OLD)
    assert len(list(path.parent.iterdir())) == 1 + killed


def test_a_flipped_bit_in_any_byte_is_refused_before_hdf5_reads_it(path, monkeypatch):
    monkeypatch.delattr(xr, "open_datatree")
    with path.open("r+b", buffering=0) as file:
        for at, byte in enumerate(path.read_bytes()):
            file.seek(at)
            file.write(bytes([byte ^ 1 << at % 8]))
            with pytest.raises(ValueError, match=r"fit\.nc' is damaged: .*checksum"):
                pmc.load(path)
            file.seek(at)
            file.write(bytes([byte]))


def test_a_file_that_is_cut_short_padded_or_partly_wiped_is_refused(path, monkeypatch):
    whole = path.read_bytes()
    ends = [*range(0, len(whole), 97), *range(len(whole) - 100, len(whole))]
    wiped = [whole[:end].ljust(len(whole), b"\0") for end in ends[5::5]]
    as_text = whole.replace(b"\n", b"\r\n")
    for content in [*(whole[:end] for end in ends), *wiped, whole + b"\0", as_text]:
        path.write_bytes(content)
        if len(content) > 400:  # a shorter stump lacks the mark, and HDF5 sees that it is short
            monkeypatch.setattr(xr, "open_datatree", None)
        with pytest.raises(ValueError, match="damaged"):
            pmc.load(path)


def test_an_older_file_that_is_cut_short_is_refused(path):
    path.write_bytes((SAVED / "v1" / "pool.nc").read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        pmc.load(path)


def test_a_newer_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(results, "FORMAT_VERSION", results.FORMAT_VERSION + 1)
        pmc.save(OLD, path)
    with pytest.raises(ValueError, match=r"format version \d+, .*Upgrade"):
        pmc.load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_refused_and_not_run(path):
    made = path.with_name("made")
    for protocol, message in (0, "not a netCDF"), (4, "is a pickle.*`pickle.load`"):
        path.write_bytes(pickle.dumps(Trap(made), protocol))
        with pytest.raises(ValueError, match=message):
            pmc.load(path)
    assert not made.exists()


def test_what_is_loaded_needs_the_file_no_more(path):
    loaded = pmc.load(path)
    NEW.to_netcdf(path)  # HDF5 refuses this while the file is open
    assert loaded.identical(OLD)


@posix
def test_a_file_that_xarray_holds_open_can_be_saved_over(path):
    with xr.open_datatree(path) as tree:
        tree["posterior"]["twice"] = 2 * tree["posterior"]["mu"]
        pmc.save(tree, path)
        assert pmc.load(path)["posterior"]["twice"].values.tolist() == [2, 4]
        assert tree["posterior"]["mu"].values.tolist() == [1, 2]


def test_a_copy_that_xarray_wrote_is_not_taken_for_a_damaged_file(path):
    xr.load_datatree(path).to_netcdf(path.with_name("copy.nc"))
    assert pmc.load(path.with_name("copy.nc")).identical(OLD)


@posix
def test_links_and_permissions_stay(path):
    link = path.with_name("latest é.nc")
    link.symlink_to(path)
    path.chmod(0o600)
    pmc.save(NEW, str(link))
    assert link.is_symlink()
    assert pmc.load(path).identical(NEW)
    assert path.stat().st_mode & 0o777 == 0o600


def test_bad_arguments_are_named_and_change_nothing(path, monkeypatch):
    with pytest.raises(TypeError, match=r"save\(result, path\)"):
        pmc.save(path, NEW)
    with pytest.raises(TypeError, match="DataFrame has no stored format"):
        pmc.save(pd.DataFrame(), path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        pmc.save(NEW, path.parent / "absent" / "fit.nc")
    with pytest.raises(OSError, match="is a folder"):
        pmc.save(NEW, path.parent)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # the superuser may write to any file
        with pytest.raises(PermissionError, match="read-only"):
            pmc.save(NEW, path)
    assert pmc.load(path).identical(OLD)


def test_a_file_too_large_for_memory_is_refused(path, monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 8)
    with pytest.raises(MemoryError, match="open_datatree"):
        pmc.load(path)
