"""Compiled code on disk: a folder for each structure, in which Numba keeps its own cache.

A folder's name is a hash of all that decides the code, and no data are ever in it. Numba writes its files atomically,
so processes can share the folders.
"""

import hashlib
import os
import shutil
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytensor

MOST_ENTRIES = 500
_COMPILED_IN = (
    "compile/structure.py",
    "compile/by_pytensor.py",
    "compile/sealed.py",
    "layers/integral.py",
    "numerics/elimination.py",
)


def directory() -> Path:
    return Path(os.environ.get("BAYESPE_CACHE") or Path(pytensor.config.base_compiledir) / "bayespe")


def source_file(description: str, source: str) -> Path:
    """The file that holds this source for this structure."""
    own = [(Path(__file__).parents[1] / name).read_text() for name in _COMPILED_IN]
    setting = [version(package) for package in ("pytensor", "numba", "numpy")], pytensor.config.numba__fastmath
    folder = directory() / hashlib.sha256(repr((description, source, own, setting)).encode()).hexdigest()[:40]
    path = folder / "density.py"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write(source)
        os.utime(file.name, (1e9, 1e9))  # Numba would take a rewritten file for a changed one.
        os.replace(file.name, path)
        _evict()
    os.utime(folder)
    return path


def _evict() -> None:
    entries = sorted(directory().glob("[0-9a-f]" * 40), key=lambda folder: folder.stat().st_mtime)
    for folder in entries[:-MOST_ENTRIES]:
        shutil.rmtree(folder, ignore_errors=True)


def discard(path: Path | None) -> None:
    if path is not None:
        shutil.rmtree(path.parent, ignore_errors=True)
