"""A study's file and folders as the release wrote them."""

from frozen import TRAINING_TOLERANCE, assert_matches

import fedloom

MACHINE = {"threads": 1, "device": "cpu", "precision": "fp32", "kernel": "blas"}


def go_on(frozen, name):
    studies = frozen.root / "studies"
    return fedloom.study(studies / "study.toml", out=studies / name, jobs=1, quiet=True, **MACHINE)


def test_a_finished_study_gives_its_tables_and_trains_nothing(frozen, started):
    result = go_on(frozen, "finished")
    assert started == []
    assert_matches(result, frozen.expected["studies/finished"], 1e-9)


def test_an_unfinished_study_keeps_its_finished_run_and_ends_as_the_uninterrupted_study(frozen, started):
    runs = [fedloom.Run(path) for path in (frozen.root / "studies/unfinished/runs").iterdir()]
    names = {run.summary()["status"]: run.path.name for run in runs}
    assert set(names) == {"finished", "interrupted"}

    result = go_on(frozen, "unfinished")
    done_now = [job["name"] for job in started]
    assert len(done_now) == 2
    assert names["interrupted"] in done_now
    assert names["finished"] not in done_now
    assert_matches(result, frozen.expected["studies/finished"], TRAINING_TOLERANCE, ignored={"study"})
