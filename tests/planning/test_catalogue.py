"""A seeded sample of `benchmarks/catalogue.py`."""

import random

import pytest

from benchmarks import catalogue
from benchmarks.catalogue_models import TRANSFORMERS, build

SAMPLE_SIZE = 8


@pytest.fixture(scope="module")
def sample():
    """Two that were once predicted far too low, and the first that build in a seeded order."""
    built = {}
    for name in ["clip", "bart", *random.Random(0).sample(TRANSFORMERS, 10 * SAMPLE_SIZE)]:
        if len(built) < SAMPLE_SIZE:
            try:
                built[name] = build(name)
            except LookupError:
                continue
    return list(built.items())


@pytest.mark.parametrize("index", range(SAMPLE_SIZE))
def test_scattered_streamed_and_planned(sim, sample, index):
    name, (model, inputs) = sample[index]
    assert catalogue.scattered(model, inputs) == "same", name
    assert catalogue.streamed(model, inputs) == "same", name
    assert all(0.98 <= ratio <= 1.3 for ratio in catalogue.planned(model, inputs)), name
