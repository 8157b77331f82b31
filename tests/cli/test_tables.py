"""Tables in the terminal."""

from fedloom.cli.tables import print_columns


def test_alignment_goes_by_what_the_caller_asks_and_not_by_a_title(capsys):
    print_columns({"True": ["a"], "trail mix": [7], "Remark": ["b"]}, left_aligned=["Remark"])
    assert capsys.readouterr().out.splitlines()[-1] == "a             7  b     "
