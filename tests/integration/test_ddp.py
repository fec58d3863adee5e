"""Two ranks under torchrun, each with a replica that is split over its own share of the devices, and streams."""

import socket
import subprocess
import sys

import pytest
import torch

from tests.integration import ddp_worker
from tests.rig import gradients, same

pytestmark = pytest.mark.slow


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def one_process_gradients():
    model, batches = ddp_worker.model_and_batches()
    optimizer = ddp_worker.optimizer_of(model)
    for batch in batches:
        optimizer.zero_grad()
        torch.stack([model(inputs).square().mean() for inputs in batch]).mean().backward()
        yield gradients(model)
        optimizer.step()


def test_replicas_take_their_own_devices_and_agree_with_one_process(rig, tmp_path, pytestconfig):
    if len(rig.devices) != 4 or (rig.kind == "cuda" and not torch.backends.cuda.is_built()):
        pytest.skip("needs four devices that gloo can read")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--master-port={free_port()}", "-m", ddp_worker.__name__, rig.kind, tmp_path]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    ranks, want = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], list(one_process_gradients())
    assert [rank["devices"] for rank in ranks] == [[0, 1], [2, 3]]
    assert rig.kind != "sim" or all(rank["streams"] for rank in ranks)
    same([rank["gradients"] for rank in ranks], [want, want])
