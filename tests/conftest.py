import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real scans, models and format samples."""
    if not os.environ.get("MEDTTA_DATA"):
        pytest.skip("MEDTTA_DATA does not name the folder of real scans and models")
    return Path(os.environ["MEDTTA_DATA"])
