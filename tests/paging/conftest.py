import pytest

from autoplace._torch import storage_api


@pytest.fixture(params=["mirrored", "empty"])
def either_torch(request, monkeypatch):
    """With and without `_swap_data_ptr_`. Without it, a page that is out has no memory, and a missed guard shows."""
    if request.param == "mirrored" and not storage_api.CAN_MIRROR:
        pytest.skip("this torch cannot point a storage at its copy")
    monkeypatch.setattr(storage_api, "CAN_MIRROR", request.param == "mirrored")


@pytest.fixture
def no_mirror(monkeypatch):
    monkeypatch.setattr(storage_api, "CAN_MIRROR", False)
