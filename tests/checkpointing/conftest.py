import pytest

from jaxshard.checkpointing import locks
from tests.support import buckets, wide


@pytest.fixture(scope="session")
def servers():
    with buckets.serving() as gcs:
        yield gcs


@pytest.fixture(params=["folder", wide("gs"), wide("s3")])
def place(request, tmp_path, monkeypatch):
    """An empty place for checkpoints, of each kind. Tests of buckets ask for theirs by name."""
    monkeypatch.setattr(locks, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.5)
    if request.param == "folder":
        return tmp_path / "steps"
    request.getfixturevalue("servers")
    return f"{request.param}://bucket/{tmp_path.name}/lr=[1e-4] 5%"
