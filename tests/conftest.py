import gc
import os

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests already run side by side

import pytest
from hypothesis import settings
from typer.testing import CliRunner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through PyTorch and all the tests


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command line in this process, in an empty folder, and check its exit status."""
    import shlex

    from perfsim._cli.app import app

    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
