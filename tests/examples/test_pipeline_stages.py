import importlib
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.rig import gradients, same

pytestmark = pytest.mark.slow

STEPS = 3


def test_two_stages_train_as_one_process_does(tmp_path, monkeypatch, pytestconfig):
    examples = pytestconfig.rootpath / "examples"
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    command = [*launch, examples / "pipeline_stages.py", f"--steps={STEPS}", f"--save-gradients={tmp_path}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"AUTOPLACE_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": interface}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr

    monkeypatch.syspath_prepend(examples)
    example = importlib.import_module("pipeline_stages")
    model, losses = example.Denoiser(), []
    inputs, target = example.make_batch(example.MICRO_BATCHES * example.MICRO_BATCH_SIZE)
    optimizer = example.make_optimizer(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(*inputs), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert first
    assert second
    assert not first.keys() & second.keys()
    same(first | second, gradients(model), atol=1e-7)
    same([float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)], losses)
