import itertools

import pytest

from tests.support.saving import save_as


@pytest.fixture
def save(tmp_path):
    """Save a value in the test's folder, as its name's ending says."""
    numbers = itertools.count()
    return lambda value, name=None: save_as(tmp_path / (name or f"in{next(numbers)}.npz"), value)
