import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def model_folder():
    from llamita.model.sources.hub import locate

    return locate(MODEL)


@pytest.fixture(scope="session")
def server(model_folder):
    """The default model with default settings, shared by every test that needs nothing special."""
    from servers import serving

    with serving() as running:
        yield running
