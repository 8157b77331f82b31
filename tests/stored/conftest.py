import pytest
from frozen import Samples


@pytest.fixture
def frozen(tmp_path):
    """A copy of the release's samples, which the test may change."""
    return Samples(tmp_path / "frozen")
