import pytest

from fedloom.reporting.format import format_duration


@pytest.mark.parametrize(("seconds", "words"), [(89, "89 s"), (90, "2 min"), (5400, "1.5 h"), (864e3, "10 days")])
def test_a_duration_is_in_a_unit_that_can_be_pictured(seconds, words):
    assert format_duration(seconds) == words
