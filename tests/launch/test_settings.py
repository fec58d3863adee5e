"""The variable `AUTOPLACE`, and the torch that autoplace accepts."""

import shutil
import sys

import pytest

from autoplace import _torch
from autoplace.launch import command, run, settings


@pytest.mark.parametrize(("text", "is_on"), [("1", True), (" True ", True), ('"1"', True), ("0", False), ("", False)])
def test_it_is_a_switch(text, is_on, monkeypatch):
    monkeypatch.setenv(settings.VARIABLE, text)
    assert (settings.from_environment() is not None) == is_on


def test_flags_pass_through_it_as_they_were_typed(monkeypatch, tmp_path):
    monkeypatch.setenv(settings.VARIABLE, "")
    report = tmp_path / "it's #1 \\ $HOME.html"
    given = run.parser().parse_args(["--memory", "0=9 GiB,cpu=90%", "--repair", "--report", str(report), "train.py"])
    settings.to_environment(given)
    read = settings.from_environment()
    assert (read.memory, read.repair, read.report, read.speeds) == ("0=9 GiB,cpu=90%", True, report, None)


@pytest.mark.parametrize("text", ["yes please", "--memory 14", "--memory '"])
def test_other_text_is_explained(text, monkeypatch):
    monkeypatch.setenv(settings.VARIABLE, text)
    with pytest.raises(ValueError, match="Set it to 1"):
        settings.from_environment()


def test_a_torch_that_is_too_old_is_named():
    _torch.require_version("2.10.0a0+git1234")
    with pytest.raises(ImportError, match=r"needs torch 2\.10 or later, and this environment has 2\.9\.1\+cu128"):
        _torch.require_version("2.9.1+cu128")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such scripts")
def test_scripts_as_people_save_them(tmp_path, capsys):
    path = tmp_path / "start"
    for text, words in [("#!/bin/env it's a\n", ["/bin/env", "it's a"]), ("echo\n", [shutil.which("bash") or "sh"])]:
        path.write_text(text)
        path.chmod(0o755)
        assert not command.is_python(str(path)) and command.find(str(path)) == [*words, str(path)]
    path.write_bytes(b"#!/bin/sh\r\necho\r\n")
    with pytest.raises(SystemExit):
        run.main([str(path)])
    assert "line ends" in capsys.readouterr().err
