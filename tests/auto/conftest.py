import gc

import pytest

from autoplace.auto import sharing


@pytest.fixture(autouse=True)
def no_earlier_models(sim):
    """A model of an earlier test would share this one's devices."""
    if sharing.others(None) or any(sim.used_bytes.values()):
        gc.collect()
