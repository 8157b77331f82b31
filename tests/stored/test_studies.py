"""A study's file and folders as the release wrote them."""

from frozen import TOLERANCE, assert_matches

import fedloom

MACHINE = {"threads": 1, "device": "cpu", "precision": "fp32", "kernel": "blas"}


def go_on(frozen, folder):
    return fedloom.study(frozen.unpack("studies/study.toml"), out=folder, jobs=1, quiet=True, **MACHINE)


def test_a_finished_study_gives_its_tables_and_trains_nothing(frozen, started):
    result = go_on(frozen, frozen.unpack("studies/finished"))
    assert started == []
    assert_matches(result, frozen.expected["studies/finished"], 1e-9)


def test_an_unfinished_study_keeps_its_finished_run_and_ends_as_the_uninterrupted_study(frozen, started):
    folder = frozen.unpack("studies/unfinished")
    runs = [fedloom.Run(path) for path in (folder / "runs").iterdir()]
    names = {run.summary()["status"]: run.path.name for run in runs}
    assert set(names) == {"finished", "interrupted"}

    result = go_on(frozen, folder)
    done_now = [job["name"] for job in started]
    assert len(done_now) == 2
    assert names["interrupted"] in done_now
    assert names["finished"] not in done_now
    assert_matches(result, frozen.expected["studies/finished"], TOLERANCE, ignored={"study"})
