import pytest
import train


@pytest.fixture(scope="session", autouse=True)
def trained():
    if not train.MODEL.exists():
        train.main()
