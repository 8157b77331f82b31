"""A pytest plug-in that samples costly grids of cases, and refuses a test that would have no case left to run.

Of a test marked `grid(every=n)`, the first case and every nth after it run. `--all` runs every case.
"""

from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the tests that are marked `grid`")


def pytest_collection_modifyitems(config, items):
    cases_by_test = defaultdict(list)
    for item in items:
        cases_by_test[f"{item.parent.nodeid}::{item.originalname}"].append(item)

    sampled = set()
    for test, cases in cases_by_test.items():
        sample = cases[:: _step(test, cases[0])]
        # pytest marks a test `skip` when its list of cases is empty. `skipif` is for what a machine lacks.
        if all(case.get_closest_marker("skip") for case in sample):
            raise pytest.UsageError(f"{test} has no case in the default run. Give it one, or delete it.")
        sampled.update(sample)

    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item not in sampled])
        items[:] = [item for item in items if item in sampled]


def _step(test, case):
    marker = case.get_closest_marker("grid")
    if marker is None:
        return 1
    every = marker.kwargs.get("every")
    if not isinstance(every, int) or every < 1:
        raise pytest.UsageError(f"{test} has no case in the default run. Give `grid` an `every` of at least 1.")
    return every
