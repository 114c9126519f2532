import pytest
import torch

from torchstick._kernels import reference, streaming

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["tuned", "tuned in blocks", "reference", "reference in blocks"])
def kernel(request, monkeypatch):
    """Send the fused loss down each of its paths, whole or a few rows at a time."""
    if request.param.startswith("reference"):
        monkeypatch.setattr("torchstick._kernels.is_eager_cpu", lambda _: False)
    if request.param.endswith("in blocks"):
        monkeypatch.setattr(reference, "CPU_BLOCK_VALUES", 16)
        monkeypatch.setattr(streaming, "BLOCK_VALUES", 40)
        monkeypatch.setattr(streaming, "TILE_VALUES", 8)
