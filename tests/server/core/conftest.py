import pytest

from llamita.server.engine import Engine
from llamita.server.settings import Settings


@pytest.fixture(scope="session")
def real_engine(model_folder):
    return Engine.load(Settings(device="cpu"))
