import pytest

from jax_relax._attention import chunks


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Chunks of two or three queries, whatever the size."""
    monkeypatch.setattr(chunks, "_SCORES_PER_CHUNK_ON_CPU", 1)
    monkeypatch.setattr(chunks, "_SCORES_PER_CHUNK", 1)
    monkeypatch.setattr(chunks, "_FEWEST_QUERIES", 3)
    chunks.attend.clear_cache()
    yield
    chunks.attend.clear_cache()


@pytest.fixture(params=["whole", "chunked"])
def either_way(request):
    if request.param == "chunked":
        request.getfixturevalue("tiny_chunks")
