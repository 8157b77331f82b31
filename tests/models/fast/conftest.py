import pytest


@pytest.fixture
def bench(bench):
    """Train the embeddings too wherever they can train, so that the comparisons cover their gradient."""

    def with_embeddings(**options):
        if options.get("tune", "full") == "full":
            options.setdefault("embeddings", "trained")
        return bench(**options)

    return with_embeddings
