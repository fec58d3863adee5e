"""Every task, each in an environment of its own. `./dev` lists them."""

import os
import re
import runpy
import shutil
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PINNED = ("--constraint", str(ROOT / "constraints.txt"))

QUANTISERS = ("torchao", "optimum-quanto", "bitsandbytes")
PARALLEL = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
# What musubi-tuner pins, with the peft of that time.
TRAINERS_PINS = (
    "accelerate==1.6.0",
    "transformers==4.57.6",
    "diffusers==0.32.1",
    "huggingface-hub==0.34.3",
    "peft==0.17.1",
)
CLOSE_TO_TORCH = (
    "tests/_torch",
    "tests/paging/guards",
    "tests/paging/test_attempts.py",
    "tests/planning/profile",
    "tests/runtime/checkpointing",
)
WITH_QUANTISERS = (
    "tests/integration/test_eight_bit.py",
    "tests/planning/profile/test_memory.py",
    "tests/paging/test_files.py",
)
CUDA_BUILD = ("torch==2.14.1", "torchvision==0.29.1")  # on Linux these are built for CUDA 13, as null cards need
NULL_CARDS = {"NULLCUDA_CARDS": "24,24", "NULLCUDA_VALUES": "1e12"}
NO_GPU = "torch finds no GPU. Set TORCH_INDEX to the index that pytorch.org gives for yours, and delete .nox/gpu."

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"  # pip's own settings say where a CPU build of torch is; uv ignores them


def pins_without_torch(session):
    path = Path(session.create_tmp(), "constraints.txt")
    path.write_text(re.sub(r"(?m)^torch==.*$", "", (ROOT / "constraints.txt").read_text("utf-8")))
    return str(path)


def first_snippet():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]


@nox.session
def example(session):
    """Train a LoRA on a toy FLUX.2."""
    session.install(*PINNED, "--editable", ".[examples]")
    session.run("python", "examples/flux2_lora.py", *session.posargs)


@nox.session
def tests(session):
    """Run the tests on simulated devices, or with `-m gpu` on CUDA."""
    if re.search(r"(?<!not )\bgpu\b", " ".join(session.posargs)):
        session.notify("gpu", session.posargs)
        return
    session.install(*PINNED, "--editable", ".[test]")
    session.run("pytest", *(session.posargs or PARALLEL))


@nox.session
def gpu(session):
    """Run the tests on CUDA. TORCH_INDEX names the package index of a build of torch that suits the driver."""
    index = os.environ.get("TORCH_INDEX")
    session.install("torch", *(["--index-url", index] if index else []))
    session.run("python", "-c", "import sys, torch; sys.exit(0 if torch.cuda.is_available() else sys.argv[1])", NO_GPU)
    session.install("--constraint", pins_without_torch(session), "--editable", ".[test]", *QUANTISERS)
    session.run("pytest", "-m", "gpu", *session.posargs)


def install_for_null_cards(session, *others):
    session.install("--constraint", pins_without_torch(session), *CUDA_BUILD, "--editable", ".[test]", *others)


@nox.session
def cuda(session):
    """Run the `gpu` tests on torch's CUDA build with null cards, and the example at its real size. No GPU is needed."""
    install_for_null_cards(session)
    arguments = session.posargs or PARALLEL
    session.run("python", "-m", "tests.nullcuda", "-m", "pytest", "-m", "gpu", *arguments, env=NULL_CARDS)


@nox.session
def pretrained(session):
    """Train pretrained models in half of their memory, and on two devices. This downloads 600 MB."""
    session.install(*PINNED, "--editable", ".[test]")
    session.run("pytest", "tests/pretrained", *session.posargs)


@nox.session
def eight_bit(session):
    """Run the tests that need torchao, optimum-quanto and bitsandbytes."""
    session.install(*PINNED, "--editable", ".[test]", *QUANTISERS)
    session.run("pytest", *WITH_QUANTISERS, *session.posargs)


@nox.session
def oldest_torch(session):
    """Run the tests on the oldest torch that autoplace accepts. This may download a CUDA build."""
    oldest = "torch==" + runpy.run_path(str(ROOT / "autoplace/_torch/__init__.py"))["OLDEST"]
    session.install("--constraint", pins_without_torch(session), oldest, "--editable", ".[test]")
    session.run("pytest", *(session.posargs or PARALLEL))


@nox.session(reuse_venv=False)
def newest(session):
    """Install as a user does, with no pins. Run the snippet, the example and the tests of torch's insides."""
    session.install(".")
    session.run("python", "-I", "-c", first_snippet())
    session.run("autoplace", "check")
    session.install(".[test]")
    session.run("python", "examples/flux2_lora.py", "--output", str(Path(session.create_tmp(), "lora")))
    session.run("pytest", *(session.posargs or [*CLOSE_TO_TORCH, *PARALLEL]))
    shutil.rmtree(session.virtualenv.location)


@nox.session
def oldest_libraries(session):
    """Install beside a trainer's pins, which must stay as they are, and run the runtime's tests there."""
    torch = re.search(r"(?m)^torch==.*$", (ROOT / "constraints.txt").read_text("utf-8"))[0]
    session.install(torch, *TRAINERS_PINS, "--editable", ".[transformers,diffusers,peft]", "hypothesis", "pytest-xdist")
    # These count repairs and copies, and the older models make host tensors of their own.
    expected = ["-k", "not (no_operator_is_watched and mixtral) and not modernbert_is_evaluated"]
    session.run("pytest", *(session.posargs or ["tests/runtime", *expected, *PARALLEL]))


@nox.session
def lint(session):
    """Run ruff on all code, and mypy on the package."""
    session.install(*PINNED, "--editable", ".", "ruff", "mypy", "types-PyYAML")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def benchmarks(session):
    """Run one module of `benchmarks/` with its arguments. By default, `real_size`: the steps on null cards."""
    name, *arguments = session.posargs or ["real_size"]
    install_for_null_cards(session, *QUANTISERS)
    session.run("python", "-m", f"benchmarks.{name}", *arguments)


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def install(session, source):
    """Install the committed code outside the checkout, then run the README's first snippet and the command."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        requirement = f"git+{ROOT.as_uri()}"
        if source == "wheel":
            session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", requirement)
            (requirement,) = map(str, Path(folder).glob("*.whl"))
        session.install(*PINNED, requirement)
        session.run("python", "-c", first_snippet())
        session.run("autoplace", "run", "python", str(ROOT / "examples/one_large_card.py"))
        session.install(*PINNED, "transformers")
        session.run("python", "-c", "import transformers; transformers.LlamaConfig().save_pretrained('llama')")
        session.run("autoplace", "plan", "llama", "--memory", "16GiB,16GiB", "-o", "plan.json")
        session.run("python", "-c", "import autoplace; assert autoplace.Plan.load('plan.json').device_map")
        session.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "autoplace")
        session.run(
            "python", "-c", "import sys, torch; assert '_autoplace_start' not in sys.modules", env={"AUTOPLACE": "1"}
        )
    shutil.rmtree(session.virtualenv.location)
