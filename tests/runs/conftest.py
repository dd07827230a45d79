import pytest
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
