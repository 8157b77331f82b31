import csv
import shutil

import fedloom

QUOTING = """
def mean(*arguments):
    raise ValueError(f"cannot use 'Jane Roe was admitted' in {__file__}")
"""


def test_a_report_holds_no_absolute_path_and_no_error_message(design, started, topics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quoting.py").write_text(QUOTING)
    files = []
    for name in ("north", "south"):
        (tmp_path / name).mkdir()
        files.append(str(shutil.copy(topics, tmp_path / name / f"{name[0]}.csv")))
    files.append(str(shutil.copy(topics, tmp_path / "south" / "n.csv")))
    grids = f"[[table.grid]]\ndata = {files}\n[[table.grid]]\ndata = {files[1:2]}\naggregate = 'quoting:mean'"
    found = fedloom.study(design(f"[[table]]\n{grids}"), out=tmp_path / "out", quiet=True, limit=60)
    assert "Jane Roe" in found["failed"][0]["error"]
    assert found["tables"][0]["rows"][0]["labels"]["data"] == files[0]

    for name in ("report.md", "table-1.csv", "table-1.svg"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8").replace("\\", "")
        assert "north/n.csv" in text
        assert tmp_path.name not in text
        assert "Jane Roe" not in text
    with (tmp_path / "out" / "table-1.csv").open(encoding="utf-8-sig") as file:
        assert [row["data"] for row in csv.DictReader(file)] == ["north/n.csv", "s.csv", "south/n.csv", "s.csv"]
    assert "- data s.csv, aggregate quoting:mean, seed 0\n" in (tmp_path / "out" / "report.md").read_text()
