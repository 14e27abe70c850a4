import json
import os

os.environ.setdefault("MPLBACKEND", "agg")

import pytest
from hypothesis import HealthCheck, settings

from bayespe.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, after writing files: ``d_csv`` is d.csv."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0, **files):
        for name, content in files.items():
            (tmp_path / name.replace("_", ".")).write_bytes(content if isinstance(content, bytes) else content.encode())
        capsys.readouterr()
        assert main(command.split()) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        assert status != 2 or (not out and len(err.splitlines()) == 1)
        return err if status == 2 else json.loads(out) if "--json" in command else out

    return run
