import pytest
from tiny_study import TinyStudy


@pytest.fixture
def study(tmp_path, request, monkeypatch):
    # Drawing the report would take most of each run's time.
    if "with_report" not in request.fixturenames:
        monkeypatch.setattr("medtta.runs.study.write_report", lambda *_, **__: None)
    return TinyStudy(tmp_path / "study").create()


@pytest.fixture
def with_report():
    """Asks `study` to write report.html as usual."""
