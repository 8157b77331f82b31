"""What a site says of the texts that it cuts, and to whom."""

import tiny


def test_a_site_tells_its_operator_and_its_report_what_it_cut_and_the_server_nothing(threads, tmp_path, capsys):
    rows = [*tiny.make_rows(60), *[(f"word{number} " + "fruit1 " * 600, "fruit") for number in range(3)]]
    threads.files["a"] = tiny.write_csv(tmp_path / "long.csv", rows)
    served = threads.serve(max_length=64)
    reports = {name: threads.report(name).summary()["notes"] for name in "abc"}

    note = "3 texts are cut at 8 windows of 64 tokens; --windows 10 would cut none."
    assert note in reports["a"]
    assert not any("are cut" in other for other in reports["b"] + reports["c"])
    assert capsys.readouterr().err.count(note) == 1
    assert not any(b"are cut" in data for _, _, data in threads.calls)
    server_notes = " ".join(served.summary()["notes"])
    assert "A site reads up to 8 windows of 64 tokens of each text" in server_notes
    assert "are cut" not in server_notes
