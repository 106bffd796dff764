from itertools import count, islice

import pytest

from batchmill.inputs import bursts
from batchmill.inputs.bursts import in_bursts


@pytest.fixture(autouse=True)
def _an_item_takes_a_third_of_a_burst(monkeypatch):
    monkeypatch.setattr(bursts, "monotonic", count(step=bursts._SECONDS / 2.5).__next__)


@pytest.mark.parametrize("length", range(8))
def test_every_item_comes_once_and_in_order(length):
    assert list(in_bursts(range(length))) == list(range(length))


def test_it_reads_no_further_ahead_than_one_burst():
    source = count()
    assert list(islice(in_bursts(source), 4)) == [0, 1, 2, 3]
    assert next(source) == 6


@pytest.mark.parametrize("length", range(8))
def test_an_error_comes_after_the_items_before_it(length):
    def failing():
        yield from range(length)
        raise ValueError("unclosed quote")

    items = in_bursts(failing())
    assert list(islice(items, length)) == list(range(length))
    with pytest.raises(ValueError, match="unclosed quote"):
        next(items)
