import json

import pytest

from fedloom.config import ReadOptions
from fedloom.data.load import read_rows


@pytest.fixture
def save(tmp_path):
    """Write bytes, text, or a list of rows as JSONL."""

    def save(content, name="data"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def load(save):
    """Read what `save` takes, or a path or a frame, with the reading flags and the options of `read_rows` mixed."""

    def load(content, **options):
        flags = {key: options.pop(key) for key in list(options) if key in ReadOptions.model_fields}
        source = save(content) if isinstance(content, str | bytes | list) else content
        return read_rows(source, ReadOptions(**flags), **options)

    return load
