import pytest
from fleet import Fleet


@pytest.fixture
def fleet(lab, server):
    return Fleet(lab, server)
