import pytest
import torch

from llamita.kernels.device import probe


@pytest.fixture
def hopper(monkeypatch):
    """The GPU if there is one, and otherwise an absent H100, whose kernels run in the interpreter."""
    if not torch.cuda.is_available():
        from absent_gpu import AbsentGpu, stand_in

        stand_in(monkeypatch)
        return AbsentGpu("sm_90")
    if (device := probe(threads=2)).arch != "sm_90":
        pytest.skip("it needs sm_90")
    return device
