import gzip

import pytest

from tests.cli.conftest import command  # noqa: F401
from tests.tiny import ROOT


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real(tmp_path):
    """Unpacks what TRL 1.20 wrote. `ruined` is of benchmarks/watch/trl_side.py. `resumed` was evaluated, logged every
    3 steps through a buffer, and taken up again from step 90 after it had finished at step 120."""

    def unpack(name, to=None):
        path = tmp_path / (to or name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.decompress((ROOT / f"tests/data/trl/{name}.gz").read_bytes()))
        return path

    return unpack
