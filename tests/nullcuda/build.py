"""Builds the stand-in once for each torch, and gives the environment in which a process uses it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "src"
ROOT = SOURCES.parents[2]
ENTRY_POINT = "[torch.backends]\nnullcuda = tests.nullcuda.autoload:install\n"


def environment(**settings):
    """This process's environment, with null cards. `cards="24,24"` sets NULLCUDA_CARDS, and so on."""
    built = str(_build())
    defaults = {
        "OMP_NUM_THREADS": "1",  # the stand-in takes its own work off the clock, but only that of the calling thread
        "USE_HUB_KERNELS": "0",  # transformers would download GPU binaries
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's own Triton kernels would give no values
    }
    ours = {
        "LD_PRELOAD": f"{built}/libcuda.so.1",
        "LD_LIBRARY_PATH": _before(os.environ.get("LD_LIBRARY_PATH"), built),
        "PYTHONPATH": _before(os.environ.get("PYTHONPATH"), built, str(ROOT)),
        "NULLCUDA_BUILD": built,
        "TRITON_LIBCUDA_PATH": built,
    }
    named = {f"NULLCUDA_{name.upper()}": str(value) for name, value in settings.items()}
    return defaults | os.environ | ours | named


def _before(rest, *folders):
    return os.pathsep.join([*folders, rest] if rest else folders)


def _build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if platform.system() != "Linux" or not (torch.parent / "nvidia/cu13").exists() or not shutil.which("g++"):
        sys.exit("Null cards need Linux, g++ and a build of torch for CUDA 13. `./dev cuda` installs that torch.")
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    tag = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()[:12]
    built = Path(sys.prefix, "nullcuda", tag)
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            _compile(torch, Path(scratch, tag))
            Path(scratch, tag).rename(built)  # whole or absent, whenever the build is stopped
    return built


def _compile(torch, folder):
    folder.mkdir()
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-w"]
    cuda_headers = [f"-I{torch.parent}/nvidia/cu13/include", f"-I{torch.parent}/triton/backends/nvidia/include"]
    driver = [SOURCES / "driver.cpp", "-x", "c", SOURCES / "succeed.c", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, "-O2", *cuda_headers, *driver, "-o", folder / "libcuda.so.1"], check=True)
    torch_headers = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
    operators = [SOURCES / "operators.cpp", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*compiler, "-O1", *torch_headers, *operators, "-o", folder / "operators.so"], check=True)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to("libcuda.so.1")

    # An entry point reaches every child process that imports torch.
    metadata = folder / "nullcuda-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: nullcuda\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINT)
