import pytest
import torch

from autoplace.transfer import speeds
from autoplace.transfer.speeds import Product

LARGE = Product(torch.float16, 4096, 4096, 4096)


@pytest.mark.parametrize(
    ("flops", "room", "last_side"),
    [(1e8, 32 << 20, 128), (1e10, 32 << 20, 512), (1e14, 32 << 20, 2048), (1e14, 8192, 32)],
)
def test_the_sample_grows_until_it_takes_long_enough_or_fills_its_room(monkeypatch, flops, room, last_side):
    sides = []
    monkeypatch.setattr(
        speeds, "_time_product", lambda _, part, room: sides.append(part.rows) or 2 * part.rows**3 / flops
    )
    assert speeds.flops_per_second(torch.device("cpu"), LARGE, room) == pytest.approx(flops)
    assert sides[-1] == last_side


def test_a_slow_first_call_does_not_count(monkeypatch):
    now, lengths = [0.0], iter([5.0, *[0.001] * 100])

    def work(number):
        now[0] += next(lengths)

    monkeypatch.setattr(speeds.time, "perf_counter", lambda: now[0])
    assert speeds._seconds_each(work) == pytest.approx(0.001)
