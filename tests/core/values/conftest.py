import pytest

from ortcore import SessionManager


@pytest.fixture(autouse=True)
def manager(monkeypatch):
    """A new default manager, so that statistics and registered allocators start afresh."""
    monkeypatch.setattr(SessionManager, "_default", None)
    return SessionManager.default()
