"""A folder with the result of each finished task, so that a killed run resumes where it was."""

import json
import os
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from bayespe.errors import InputError
from bayespe.files import replacing
from bayespe.numbers import Array

_FORMAT = 2


class Checkpoint:
    def __init__(
        self, folder: str | os.PathLike[str], identity: dict[str, object], seed: int | None, fresh_seed: int
    ) -> None:
        """``identity`` is all that decides the results, but for the seed: with none given, the stored one goes on."""
        self.folder = Path(folder).expanduser()
        manifest = self.folder / "checkpoint.json"
        identity = {"format": _FORMAT, **identity}
        if not manifest.exists():
            if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.glob("task-*.npz"))):
                raise InputError(f"{self.folder} is not a checkpoint folder: it has no checkpoint.json.")
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot make the folder {self.folder}: {error.strerror}.") from None
            with replacing(manifest) as draft:
                draft.write_text(json.dumps(identity | {"seed": fresh_seed}))
        try:
            stored = json.loads(manifest.read_text())
            self.seed = int(stored["seed"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{manifest} is damaged. Delete the folder to start again.") from None
        if stored.get("format") != _FORMAT:
            raise InputError(
                f"The checkpoint in {self.folder} is from another version of bayespe, so its model cannot be "
                "confirmed. It is untouched: finish it with that version, or use another folder."
            )
        for key, value in (identity | ({} if seed is None else {"seed": seed})).items():
            if stored.get(key) != value:
                raise InputError(
                    f"The checkpoint in {self.folder} is from a run with other {key}. Use another folder, or delete "
                    "this one."
                )

    def _path(self, number: int) -> Path:
        return self.folder / f"task-{number:07d}.npz"

    def load(self, number: int) -> dict[str, Array] | None:
        """None for a task that is not done, or whose file is damaged."""
        try:
            with self._path(number).open("rb") as file, np.load(file) as arrays:
                return dict(arrays)
        except (OSError, ValueError, BadZipFile, EOFError):
            return None

    def store(self, number: int, arrays: dict[str, Array]) -> None:
        with replacing(self._path(number)) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
