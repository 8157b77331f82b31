import pytest
from frozen import Samples


@pytest.fixture
def frozen(tmp_path):
    """The release's samples. A test may change what it unpacks."""
    return Samples(tmp_path / "frozen")
