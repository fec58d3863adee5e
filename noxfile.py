"""Every task, each in an environment of its own. `./dev` lists them."""

import re
import shutil
import tempfile
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PINNED = ("--constraint", str(ROOT / "constraints.txt"))

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"  # pip's own settings say where a CPU build of torch is; uv ignores them


@nox.session
def example(session):
    """Train a LoRA on a FLUX.2 that is split over two devices."""
    session.install(*PINNED, "--editable", ".[examples]")
    session.run("python", "examples/flux2_lora.py", *session.posargs)


@nox.session
def tests(session):
    """Run the tests on simulated devices, or with `-m gpu` on CUDA."""
    session.install(*PINNED, "--editable", ".[test]")
    session.run("pytest", *(session.posargs or ["--numprocesses=auto", "--maxprocesses=4"]))


@nox.session
def eight_bit(session):
    """Run the tests that need torchao, optimum-quanto and bitsandbytes."""
    session.install(*PINNED, "--editable", ".[test]", "torchao", "optimum-quanto", "bitsandbytes")
    session.run("pytest", "tests/integration/test_eight_bit.py", "tests/planning/test_memory.py", *session.posargs)


@nox.session
def oldest_torch(session):
    """Run the tests on the oldest torch that pyproject.toml allows. This may download a CUDA build."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (oldest,) = [each.replace(">=", "==") for each in requirements if each.startswith("torch>=")]
    others = Path(session.create_tmp(), "constraints.txt")
    others.write_text(re.sub(r"(?m)^torch==.*$", oldest, (ROOT / "constraints.txt").read_text()))
    session.install("--constraint", str(others), "--editable", ".[test]")
    session.run("pytest", *(session.posargs or ["--numprocesses=auto", "--maxprocesses=4"]))


@nox.session
def lint(session):
    """Run ruff on all code, and mypy on the package."""
    session.install(*PINNED, "--editable", ".", "ruff", "mypy", "types-PyYAML")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session
def benchmarks(session):
    """Measure against the targets: `overhead` or `planner` with their arguments, or both."""
    session.install(*PINNED, "--editable", ".[test]")
    for name, *arguments in [session.posargs] if session.posargs else [["planner"], ["overhead"]]:
        session.run("python", "-m", f"benchmarks.{name}", *arguments)


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def install(session, source):
    """Install the committed code outside the checkout, then run the README's first snippet and the command."""
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        requirement = f"git+{ROOT.as_uri()}"
        if source == "wheel":
            session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", requirement)
            (requirement,) = map(str, Path(folder).glob("*.whl"))
        session.install(*PINNED, requirement)
        session.run("python", "-c", snippet)
        session.install(*PINNED, "transformers")
        session.run("python", "-c", "import transformers; transformers.LlamaConfig().save_pretrained('llama')")
        session.run("autoplace", "plan", "llama", "--memory", "16GiB,16GiB", "-o", "plan.json")
        session.run("python", "-c", "import autoplace; assert autoplace.Plan.load('plan.json').device_map")
    shutil.rmtree(session.virtualenv.location)
