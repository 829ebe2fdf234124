"""The library's own compiled loops need no folder to write to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytensor
import pytest

import pymc_composite as pmc


@pytest.mark.slow
def test_a_read_only_install_with_no_writable_home(tmp_path):
    copy = tmp_path / "pymc_composite"
    shutil.copytree(Path(pmc.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # A file where each folder should be stops even root, as permissions would not.
    for path in [*(p.parent / "__pycache__" for p in copy.rglob("__init__.py")), tmp_path / "home"]:
        path.touch()
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    changed = {
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": str(tmp_path),
        "PYTENSOR_FLAGS": f"base_compiledir={pytensor.config.base_compiledir}",
    }
    code = (
        "import pymc_composite as pmc; print(pmc.__file__); "
        "print(pmc.learn_weights([[[0, -1]], [[-1, 0]]], [0, 1], unit_sum=True).item())"
    )
    options = {"env": kept | changed, "cwd": tmp_path, "capture_output": True, "text": True}
    run = subprocess.run([sys.executable, "-c", code], check=False, **options)
    assert run.stdout.split() == [str(copy / "__init__.py"), "1.0"], run.stderr
