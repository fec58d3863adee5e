import random

import pytest

from autoplace.transfer.extents import Extent, Extents


@pytest.mark.parametrize("seed", range(5))
def test_extents_never_overlap_and_join_again(seed):
    draw, free, taken = random.Random(seed), Extents(), []
    free.give(Extent(1000, 0, 0))
    for _ in range(300):
        if taken and draw.random() < 0.45:
            free.give(taken.pop(draw.randrange(len(taken))))
        elif extent := free.take(draw.randint(1, 90)):
            taken.append(extent)
        used = [byte for each in taken for byte in range(each.offset, each.offset + each.nbytes)]
        assert len(used) == len(set(used))
    for extent in taken:
        free.give(extent)
    assert free.largest() == 1000
