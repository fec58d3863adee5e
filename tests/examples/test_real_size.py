"""The example on a FLUX.2 pipeline of the real size, with two null cards of 24 GiB and 32 GiB of RAM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from tests import nullcuda

EXAMPLE = Path(__file__).parents[2] / "examples/flux2_lora.py"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not nullcuda.is_on(), reason="only null cards can take weights that are holes in files"),
]


@pytest.mark.parametrize("encoder", ["streamed", "on the CPU"])
def test_a_lora_trains_at_1024_pixels(encoder, tmp_path):
    from tests.nullcuda import full_size

    full_size.write_pipeline(tmp_path, full_size.MISTRAL if encoder == "streamed" else full_size.SMALL_MISTRAL)
    full_size.write_pictures(tmp_path / "pictures")
    flags = ["--model", tmp_path, "--data", tmp_path / "pictures", "--output", tmp_path / "lora", "--fp8"]
    flags += ["--resolution=1024", "--steps=2", *([] if encoder == "streamed" else ["--cpu-encoder", "--tokens=8"])]
    machine = os.environ | {"NULLCUDA_CARDS": "24,24", "NULLCUDA_RAM": "32", "NULLCUDA_VALUES": str(1 << 20)}
    done = subprocess.run([sys.executable, EXAMPLE, *flags], env=machine, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Blocks alternate" in done.stdout and "Streamed" not in done.stdout, done.stdout
    with safe_open(tmp_path / "lora/pytorch_lora_weights.safetensors", "pt") as adapter:
        name = "transformer.single_transformer_blocks.47.attn.to_qkv_mlp_proj.lora_A.weight"
        assert adapter.get_slice(name).get_shape() == [16, 6144]
