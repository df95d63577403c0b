import pytest
from helpers import simulate_cell_types

import scanpy_sam as sam


@pytest.fixture(scope="session")
def _fitted():
    return sam.tl.sam(simulate_cell_types(), copy=True)


@pytest.fixture
def fitted(_fitted):
    return _fitted.copy()
