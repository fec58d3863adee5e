"""`autoplace run` beside `python`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autoplace.cli import main
from tests.integration.test_ddp import free_port
from tests.launch import replica_script
from tests.rig import same

pytestmark = pytest.mark.slow

SCRIPT = """
import atexit, sys
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return index

def fail():
    raise {ending}

if __name__ == "__main__":
    atexit.register(lambda: print(hasattr(sys.modules["__main__"], "Rows")))
    print(sys.argv, sys.path[0], __file__, __spec__ and __spec__.name)
    print(list(torch.utils.data.DataLoader(Rows(), num_workers={workers}, multiprocessing_context={context})))
    fail()
"""


def python(*words, folder, root):
    result = subprocess.run(
        [sys.executable, *words], cwd=folder, env=os.environ | {"PYTHONPATH": str(root)}, capture_output=True, text=True
    )
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("target", "ending", "workers"),
    [(["inner/train.py"], "KeyboardInterrupt", 1), (["-m", "inner.train"], "SystemExit(7)", 0)],
)
def test_it_behaves_as_python(target, ending, workers, tmp_path, pytestconfig):
    (tmp_path / "inner").mkdir()
    text = SCRIPT.format(ending=ending, workers=workers, context="'spawn'" if workers else None)
    (tmp_path / "inner/train.py").write_text(text)
    words, where = [*target, "--memory", "-m", "--", "-h"], {"folder": tmp_path, "root": pytestconfig.rootpath}
    want = python(*words, **where)
    assert want[0] != 0 and "'--memory', '-m', '--', '-h']" in want[1]
    assert python("-m", "autoplace", "run", "--memory", "cpu=1GiB", *words, **where) == want


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: SCRIPT"),
        (["absent.py"], "no file 'absent.py', and no such command"),
        (["--memory", "lots", __file__], "not an amount"),
        (["-m", "absent"], "no module 'absent'"),
        (["--memory", "24", __file__], "has no unit"),
        (["--memory", "0", __file__], "A limit of 0"),
        (["--memory", "9=1GiB", __file__], "no device sim:9"),
        (["--report", __file__, __file__], "would replace"),
        (["--report", str(Path(__file__).parents[2] / "LICENSE"), __file__], "would replace"),
        (["--report", "absent/run.html", __file__], "cannot be written"),
    ],
)
def test_bad_arguments(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert message in capsys.readouterr().err


PAGED = """
import atexit, threading, torch
from autoplace.testing import simulate

simulate(1, "256KiB")
tensors = [torch.full((4096,), 1.0, device=0) for _ in range(32)]
atexit.register(lambda: print("exit", sum(x.sum().item() for x in tensors)))
threading.Timer(0.2, lambda: print("thread", sum(x.sum().item() for x in tensors))).start()
torch.cat(tensors)
"""


def test_it_pages_until_the_process_ends_and_reports_a_failure(tmp_path, pytestconfig):
    (tmp_path / "train.py").write_text(PAGED)
    words = ["-m", "autoplace", "run", "--report", "run.html", "train.py"]
    code, output, errors = python(*words, folder=tmp_path, root=pytestconfig.rootpath)
    assert (code, output) == (1, "thread 131072.0\nexit 131072.0\n") and "Operator: cat(" in errors
    page = (tmp_path / "run.html").read_text("utf-8")
    assert "Operator: cat(" in page and "<svg" in page


def test_an_accelerator_script_as_two_paged_replicas(tmp_path, pytestconfig):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [*launch, f"--master-port={free_port()}", "-m", "autoplace", "run", "-m", replica_script.__name__]
    code, _, errors = python(*words, tmp_path, folder=pytestconfig.rootpath, root=pytestconfig.rootpath)
    assert code == 0, errors
    model, optimizer = replica_script.model_and_optimizer()
    for _ in range(2):
        optimizer.zero_grad()
        (sum(replica_script.loss(model, rank, "cpu") for rank in range(2)) / 2).backward()
        optimizer.step()
    for rank in range(2):
        places, trained = torch.load(tmp_path / f"{rank}.pt")
        assert places == [f"sim:{rank}"] and f"sim:{rank} is full" in errors
        same(trained, [weight for weight in model.parameters() if weight.requires_grad])


SMALL_CARD = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1" if os.cpu_count() > 1 else "2"
import html, torch
from autoplace.testing import simulate

simulate(1, "1GiB")
tensors = [torch.full((4096,), 1.0, device=0) for _ in range(32)]
is_limited = torch.sim.max_memory_allocated(0) <= 256 << 10
print(sys.argv[1:], is_limited, torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"]), html.OWN)
sys.exit(7)
"""
FRONT = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'train.py', *sys.argv[1:]]))"


@pytest.mark.parametrize(
    "way",
    [["train.py"], ["front.py"], pytest.param(["start.sh"], marks=pytest.mark.skipif(os.name != "posix", reason="sh"))],
)
def test_any_command_pages_and_keeps_its_own_settings_and_modules(way, tmp_path, pytestconfig):
    files = {"train.py": SMALL_CARD, "front.py": FRONT, "html.py": "OWN = True"}
    for name, text in (files | {"start.sh": f'"{sys.executable}" train.py "$@"'}).items():
        (tmp_path / name).write_text(text)
    words = ["-m", "autoplace", "run", "--memory", "256KiB", "--report", "a run.html", *way, "a b", "$HOME"]
    code, output, errors = python(*words, folder=tmp_path, root=pytestconfig.rootpath)
    assert (code, output) == (7, "['a b', '$HOME'] True True True\n"), errors
    assert "sim:0 is full" in errors and "No process" not in errors
    assert "<svg" in (tmp_path / "a run.html").read_text("utf-8")


def test_a_scripts_own_module_has_the_name_of_one_that_the_launcher_uses(tmp_path, pytestconfig):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/argparse.py").write_text("OWN = True")
    (tmp_path / "work/train.py").write_text("import argparse; print(argparse.OWN)")
    words = ["-m", "autoplace", "run", "work/train.py"]
    assert python(*words, folder=tmp_path, root=pytestconfig.rootpath)[1] == "True\n"


@pytest.mark.skipif(os.name != "posix", reason="sh")
def test_a_command_that_never_pages_is_told_and_keeps_its_signal(tmp_path, pytestconfig):
    words = ["-m", "autoplace", "run", "sh", "-c", "kill -TERM $$"]
    code, _, errors = python(*words, folder=tmp_path, root=pytestconfig.rootpath)
    assert code == -signal.SIGTERM and "install autoplace into that one too" in errors


def test_without_the_variable_torch_imports_nothing_of_the_package(tmp_path, pytestconfig):
    source = (
        "import sys, torch; print([name for name in sys.modules if 'autoplace' in name and 'editable' not in name])"
    )
    assert python("-c", source, folder=tmp_path, root=pytestconfig.rootpath)[1] == "['_autoplace_start']\n"
