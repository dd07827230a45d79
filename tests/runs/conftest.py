import pytest
import torch
from tiny_study import TinyStudy


@pytest.fixture
def study(tmp_path, request, monkeypatch):
    # The statistics and the report would take most of each run's time.
    if "with_report" not in request.fixturenames:
        monkeypatch.setattr("medtta.runs.study._write_comparison", lambda *_: None)
    return TinyStudy(tmp_path / "study").create()


@pytest.fixture
def with_report():
    """Asks `study` to write summary.csv and report.html as usual."""


@pytest.fixture
def one_thread():
    """As in the workers, since the order in which threads add up can change the last bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
