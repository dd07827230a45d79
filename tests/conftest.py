import logging
import os
import sys
from pathlib import Path

import pytest

from medtta.cli.main import main


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real scans, models and format samples."""
    if not os.environ.get("MEDTTA_DATA"):
        pytest.skip("MEDTTA_DATA does not name the folder of real scans and models")
    return Path(os.environ["MEDTTA_DATA"])


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(logging.getLogger("medtta"), "handlers", [])
        monkeypatch.setattr(sys, "argv", ["medtta", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    yield command
    logging.getLogger("medtta").setLevel(logging.NOTSET)
