"""Gives the tests their devices: simulated ones by default, CUDA ones under `-m gpu`."""

import gc
import os
import re

import hypothesis
import pytest
import torch

from autoplace._torch import storage_api
from autoplace.auto import models as auto_models
from autoplace.auto import session
from autoplace.hardware import links
from autoplace.hardware.devices import accelerators
from autoplace.paging.pager import Pager
from autoplace.runtime.repair import everywhere
from autoplace.testing import simulate
from autoplace.testing._machine import machine

pytest.register_assert_rewrite("tests.rig")

from tests.rig import SIMULATED_DEVICES, CudaRig, SimulatedRig  # noqa: E402

hypothesis.settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # on a GPU, transformers would download binaries


def wants_gpu(config):
    return re.search(r"(?<!not )\bgpu\b", config.getoption("markexpr")) is not None


def pytest_configure(config):
    torch.set_num_threads(1)
    if not wants_gpu(config):  # simulated devices take the place of CUDA for the rest of the process
        simulate(SIMULATED_DEVICES)
    elif not torch.cuda.is_available():
        raise pytest.UsageError(
            f"-m gpu needs CUDA, which torch {torch.__version__} lacks here. Run `autoplace check`."
        )
    else:  # cuDNN rounds to 10 bits by default, and the reference runs on the CPU
        torch.backends.cudnn.allow_tf32 = False
    links.check_links(accelerators())  # or the first test that crosses a link would count the copies of its check


@pytest.fixture(autouse=True)
def fresh_start(request):
    """What earlier tests left behind is hidden from paging's searches, and takes no room on the simulated devices.

    The collector is spared all that the libraries hold, too, which it would otherwise walk at each `gc.collect()`.
    """
    gc.collect()
    gc.freeze()
    torch.manual_seed(0)
    if not wants_gpu(request.config):
        machine.cards.clear()
        simulate(SIMULATED_DEVICES)
    if torch.accelerator.is_available():
        torch.get_device_module(torch.accelerator.current_accelerator()).set_device(0)


def empty_what_is_out(ledger):
    """A tensor may outlive its test. It must not point at a host copy that is gone when a later test pages it."""
    for page in list(ledger.pages.values()):
        if page.shell is not None and not storage_api.size_of(page.shell) and (storage := page()) is not None:
            storage_api.swap_memory(storage, page.shell)


@pytest.fixture(autouse=True)
def no_paging_left_on():
    """Paging is for the whole process, and a test may end with more tensors than its devices hold."""
    yield
    if session.Session.current is not None:
        empty_what_is_out(session.Session.current._pager._ledger)
        session.Session.current._pager.switch_off()
        session.Session.current._close()
        for finalizer in auto_models._finalizers.values():
            finalizer.detach()
        auto_models._finalizers.clear()
        Pager._abandoned = None
    for user in [*everywhere._block.users, session.Session]:  # a split model may outlive its test
        everywhere.stop(user)


@pytest.fixture
def sim(request, fresh_start):
    """The `Simulation`, for tests that only simulated devices can run."""
    if wants_gpu(request.config):
        pytest.skip("a run on CUDA has no simulated devices")
    return simulate(SIMULATED_DEVICES)


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, fresh_start):
    """Devices of either kind behind one interface."""
    if request.param == "sim":
        return SimulatedRig(request.getfixturevalue("sim"))
    if not wants_gpu(request.config):
        pytest.skip("CUDA needs a process of its own: pytest -m gpu")
    return CudaRig()
