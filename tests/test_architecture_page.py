import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "fedloom"
PAGE = (ROOT / "docs" / "reference" / "architecture.md").read_text(encoding="utf-8")


def test_every_file_that_the_page_names_exists():
    paths = re.findall(r"`([\w/]+\.(?:py|tsx))`", PAGE)
    assert len(paths) > 20
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_the_page_lists_every_package():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/` \|", PAGE, re.MULTILINE)) == packages
