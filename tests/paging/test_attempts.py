"""Running short: second tries, interrupts, and the errors when nothing helps."""

import sys

import pytest
import torch
from accelerate.utils import find_executable_batch_size
from torch import nn
from torch.nn import functional as F

import autoplace
from autoplace.paging import attempts, copier
from autoplace.paging.mode import MODE
from autoplace.paging.operators import Operator
from tests.paging.support import KIB, exactly, is_out, page_everything_out, paged_out, paging, small_devices, values

WANT = torch.arange(4096.0)


@pytest.fixture
def no_foresight(monkeypatch):
    """So that operators run out of memory, and are tried again."""
    monkeypatch.setattr(Operator, "guess_bytes", lambda *_: 0)


def with_a_full_device(function):
    """The function's result with room, and on a full device, where it must have been tried again."""
    results = []
    for nbytes in (1 << 30, 256 * KIB):
        sim = small_devices(nbytes)
        autoplace.enable()
        torch.manual_seed(0)
        x, ballast = values(16384).view(256, 64), [values() for _ in range(11)]
        results.append([each.cpu() for each in function(x)])
        del x, ballast
    assert sim.out_of_memory_errors
    return results


@pytest.mark.usefixtures("no_foresight")
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_second_try_draws_the_same_numbers(has_generator):
    def draw(x):
        generator = torch.Generator("sim").manual_seed(1) if has_generator else None
        return [torch.normal(x, 1.0, generator=generator), torch.rand(4, device=0, generator=generator)]

    exactly(*with_a_full_device(draw))


@pytest.mark.usefixtures("no_foresight")
def test_a_second_try_updates_batch_norm_once():
    def normalise(x):
        mean, variance = torch.zeros(64, device=0), torch.ones(64, device=0)
        return [F.batch_norm(x, mean, variance, training=True), mean, variance]

    exactly(*with_a_full_device(normalise))


def test_batch_norms_statistics_count_as_written():
    paging()
    mean, variance = (nn.Parameter(values(), requires_grad=False) for _ in range(2))
    page_everything_out()
    F.batch_norm(torch.zeros(2, 4096, device=0), mean, variance, training=True, momentum=1.0)
    assert not paged_out(mean).any()


def test_a_convolution_is_left_room_for_its_workspace():
    paging(1024 * KIB)
    ballast, image, kernel = [values() for _ in range(56)], values(8192).view(1, 2, 64, 64), torch.ones(1, 2, 1, 1)
    F.conv2d(image, kernel.to(0))
    assert torch.sim.memory_allocated(0) < (1024 - 3 * 32 - 16) * KIB and len(ballast) == 56


def test_a_librarys_own_complaint_about_memory_is_tried_again():
    def convolve():
        if torch.sim.memory_allocated(0) > 128 * KIB:
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return "done"

    paging()
    ballast, operator = [values() for _ in range(14)], Operator("convolution")
    operator.may_repeat = True
    assert attempts.run(MODE.ledger, operator, convolve, (), {}) == "done" and any(map(is_out, ballast))


def test_lists_run_in_pieces():
    paging()
    tensors, others = [values() for _ in range(20)], [values() for _ in range(20)]
    torch._foreach_addcmul_(tensors, others, others, torch.arange(20.0))
    exactly(torch._foreach_add(tensors, list(range(20))), [WANT.addcmul(WANT, WANT, value=x) + x for x in range(20)])


def test_a_loaders_warm_up_may_exceed_the_device():
    def caching_allocator_warmup():
        torch.empty(1 << 20, device=0)

    paging()
    caching_allocator_warmup()
    with pytest.raises(torch.OutOfMemoryError, match=r"empty\(\[1048576\]\)"):
        torch.empty(1 << 20, device=0)


def test_an_operator_that_cannot_fit_is_named():
    paging()
    tall, other = torch.ones(512, 8, device=0), values()
    with pytest.raises(autoplace.DoesNotFitError) as caught:
        tall @ tall.T
    message, line = str(caught.value), sys._getframe().f_lineno - 1
    assert "mm(float32[512, 8], float32[8, 512])" in message and f"{__file__}:{line}" in message
    assert "allocation of 1.00 MiB" in message and "batch size" in message and "plan" not in message
    exactly(other, WANT)


def test_a_scripts_own_retry_works():
    @find_executable_batch_size(starting_batch_size=1024)
    def largest(rows):
        return len(torch.ones(rows, 128, device=0) + 1)

    paging()
    assert 128 < largest() <= 256


def test_a_leak_reaches_the_hosts_limit_and_names_its_line():
    paging(memory={"cpu": 512 * KIB})
    kept, source = [], values()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        while True:
            source.neg()
            kept.append(source + len(kept))
    message, line = str(caught.value), sys._getframe().f_lineno - 1
    assert f"{__file__}:{line} (about" in message.splitlines()[2] and "detach" in message and "512.00 KiB" in message
    assert 40 < len(kept) <= 48 and MODE.ledger.host.used <= 512 * KIB
    del kept[8:]
    exactly(kept, [WANT + index for index in range(8)])


def test_fragments_are_joined_before_giving_up():
    small_devices(256 * KIB, caching_allocator=True)
    autoplace.enable()
    large = torch.empty(200 * KIB, dtype=torch.uint8, device=0)
    del large
    operand = values()  # it keeps that whole segment in use
    exactly(operand.repeat(13)[-4096:], WANT)


def test_pages_trade_places_with_their_own_size():
    paging()
    weights = [torch.nn.Parameter(values(count), requires_grad=False) for count in [1024, 1024, 4096, 2048] * 16]
    sizes = []
    for step in range(5):
        for weight in weights:
            weight[None] @ weight[:, None]
            if step == 4:
                sizes.append(sum(not is_out(x) and len(x) == 4096 for x in weights))
    assert len(set(sizes)) == 1


def test_an_upload_that_fails_gives_its_memory_back(monkeypatch):
    paging()
    tensor = paged_out(values())
    before = torch.accelerator.memory_allocated(0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(copier.Uploader, "start", lambda *_: 1 / 0)
        tensor.sum()
    assert torch.accelerator.memory_allocated(0) == before
    exactly(tensor, WANT)


def test_memory_that_the_device_does_not_have_to_spare_is_used_last():
    paging()
    assert torch.ones(255 * KIB, dtype=torch.uint8, device=0).numel() == 255 * KIB


class Interrupter:
    """Raises KeyboardInterrupt at the nth line that paging runs."""

    def __init__(self, count):
        self.count = count

    def __call__(self, frame, event, argument):
        if "paging" not in frame.f_code.co_filename or "tests" in frame.f_code.co_filename:
            return None
        # A signal cannot land in these: one is a weak reference's callback, and the rest are the clean-up itself.
        if frame.f_code.co_name in ("_on_death", "_dispatch"):
            return None
        self.count -= event == "line"
        if self.count == 0:
            self.count = -1
            raise KeyboardInterrupt
        return self


@pytest.mark.usefixtures("either_torch")
def test_ctrl_c_at_any_line_loses_nothing():
    sim = paging(128 * KIB)
    tensors = [nn.Parameter(values(start=index), requires_grad=index % 2 == 0) for index in range(10)]
    interrupts = 0
    for count in range(1, 10_000, 3):
        interrupter, before = Interrupter(count), sys.gettrace()
        tensor = next(filter(is_out, tensors))
        try:
            sys.settrace(interrupter)
            tensor.neg()
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(before)
        assert torch.sim.current_stream() == torch.sim.default_stream()
        assert all(torch.equal(x.cpu(), WANT + index) for index, x in enumerate(tensors)), count
        if interrupter.count > 0:
            break
    card = MODE.ledger.cards[0]
    assert (
        interrupts > 80
        and card.resident == sum(16 * KIB for x in tensors if not is_out(x)) <= sim.used_bytes[card.device]
    )


@pytest.mark.usefixtures("either_torch")
@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_copy_that_fails_loses_nothing(direction, monkeypatch):
    def fail(storage):
        raise RuntimeError("the link broke")

    paging()
    tensor = paged_out(values()) if direction == "in" else values()
    with monkeypatch.context() as patch:
        patch.setattr(copier, "row_of", fail)
        with pytest.raises(RuntimeError, match="the link broke"):
            tensor.sum() if direction == "in" else page_everything_out()
    exactly(tensor, WANT)
