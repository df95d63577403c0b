import pytest
from helpers import read_reference_counts


@pytest.fixture
def adata():
    return read_reference_counts().copy()
