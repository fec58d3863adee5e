import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def forget_accelerates_state():
    """accelerate keeps one device and one precision for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
