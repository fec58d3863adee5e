import gc

import pytest

from autoplace.auto import sharing


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Planning collects garbage, and would walk all that the libraries hold each time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_earlier_models(sim):
    """A model of an earlier test would share this one's devices."""
    if sharing.others(None) or any(sim.used_bytes.values()):
        gc.collect()
