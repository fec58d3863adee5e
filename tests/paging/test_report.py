"""What paging says about itself."""

import collections
import gc
import io
import linecache
import operator
import re
from html.parser import HTMLParser

import pytest
import torch
import tqdm

import autoplace
from autoplace.hardware.devices import CPU
from autoplace.paging.report import stopwatch
from autoplace.paging.report.census import Purpose
from tests.auto.support import Net, batch, mostly_frozen, size
from tests.paging.support import SPEEDS, page_everything_out, paging, small_devices, values

SIZE = size(Net(4))


def trained(share, model=None, rows=4, steps=6, keep=None):
    small_devices(share * SIZE)
    session = autoplace.enable(speeds=SPEEDS)
    model = (model or Net(4)).to(0)
    optimizer = torch.optim.AdamW(x for x in model.parameters() if x.requires_grad)
    for _ in range(steps):
        model(batch(rows)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if keep is not None:
            keep.append(model(batch(rows)).sum())
    return session, model, optimizer


def test_a_steady_step_is_described_once_by_kind(capsys):
    session, *_ = trained(2, steps=8)
    start, title, *rest = capsys.readouterr().err.splitlines()
    assert "sim:0 is full" in start and title == "autoplace: At the fullest moment of a step:"
    assert not any("autoplace" in line for line in rest) and "A step took" in rest[8] and "A step moves" in rest[9]
    amounts = session._observer._census.peak.amounts
    totals = amounts[CPU] + amounts[torch.device("sim:0")]
    for kind, share in ((Purpose.TRAINED, 1), (Purpose.GRADIENT, 1), (Purpose.STATE, 2), (Purpose.FROZEN, 0)):
        assert totals[kind] == pytest.approx(share * SIZE, abs=0.03 * SIZE)
    assert "Training a LoRA" in rest[10] and "8-bit optimizer" in rest[11] and len(rest) == 12


@pytest.mark.parametrize("steps", [1, 3])
def test_a_short_run_is_described_after_its_model_has_gone(steps):
    session = trained(2, steps=steps)[0]
    gc.collect()
    totals = sum(session._observer._latest().peak.amounts.values(), collections.Counter())
    assert [round(totals[kind] / SIZE) for kind in (Purpose.TRAINED, Purpose.STATE, Purpose.FROZEN)] == [1, 2, 0]


def test_a_failure_keeps_the_steady_step():
    session, *_ = trained(2)
    steady = repr(session)
    session._observer.note_end(KeyError("caption"))
    assert repr(session) == steady and "KeyError" in session._repr_html_()


def test_a_second_training_is_described_afresh():
    session = trained(2)[0]
    assert "Training a LoRA" in repr(session)
    trained(0.7, mostly_frozen(Net(4)))
    assert "Training a LoRA" not in repr(session)


def test_a_session_that_was_shown_follows_the_next_steps_and_skips_an_unusual_one():
    session, model, optimizer = trained(2)
    before = repr(session)
    for step in range(10):
        for _ in range(4 if step in (3, 5) else 1):
            model(batch(64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert repr(session) != before and session._observer._census.timing.uploaded < 8 * SIZE


def test_checkpointing_is_not_advised_when_the_logits_fill_the_device():
    small_devices(8 * SIZE)
    session = autoplace.enable(speeds=SPEEDS)
    model = torch.nn.Sequential(Net(4), torch.nn.Linear(8, 4096)).to(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        model(batch(64)).log_softmax(-1).mean().backward()
        optimizer.step()
    assert "Half the batch" in repr(session) and "checkpointing" not in repr(session)


def test_a_peak_that_lasts_for_one_operator_is_seen():
    small_devices(4 << 20)
    session = autoplace.enable(speeds=SPEEDS)
    weights = [torch.nn.Parameter(values(1024)) for _ in range(1024)]  # so many pages that samples are rare
    optimizer = torch.optim.SGD(weights[:1])
    for _ in range(6):
        weights[0].sum().backward()
        torch.zeros(1 << 18, device=0)
        optimizer.step()
    assert sum(x.total() for x in session._observer._census.peak.amounts.values()) >= 5 << 20


def test_the_bytes_and_the_waits_are_those_of_the_modelled_clock(sim, monkeypatch):
    with sim.timeline(**SPEEDS) as line:
        monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: line.seconds)
        session, model, optimizer = trained(2, rows=64)
        timing, before = session._observer._census.timing, (line.seconds, line.busy.total(), line.uploaded.total())
        model(batch(64)).square().mean().backward()
        optimizer.step()
    seconds, busy, uploaded = map(operator.sub, (line.seconds, line.busy.total(), line.uploaded.total()), before)
    assert (timing.seconds, timing.uploaded) == pytest.approx((seconds, uploaded), rel=0.15)
    assert timing.waiting == pytest.approx(seconds - busy, rel=0.2)


def test_a_step_is_found_although_the_optimizers_step_has_been_replaced(capsys):
    sim = small_devices(0.7 * SIZE)
    session, model = autoplace.enable(speeds=SPEEDS), mostly_frozen(Net(4)).to(0)
    optimizer = torch.optim.SGD(x for x in model.parameters() if x.requires_grad)
    for _ in range(7):
        sim.reset()
        model(batch()).sum().backward()
        optimizer.zero_grad()
        model.zero_grad()
    uploaded = sum(copy.nbytes for copy in sim.copies if copy.source == CPU)
    assert "A step took" in capsys.readouterr().err
    assert session._observer._census.timing.uploaded == pytest.approx(uploaded, rel=0.2)


def test_each_cards_share_of_the_work_is_shown():
    small_devices(2.4 * SIZE, 2)
    session, model = autoplace.enable(speeds=SPEEDS), Net(12).requires_grad_(False).to(0)
    for _ in range(12):
        model(batch())
    shares = re.search(r"Of the work, sim:0 did (\d+)% and sim:1 did (\d+)%", repr(session)).groups()
    assert all(30 < int(share) < 70 for share in shares)


def test_a_batch_of_one_is_not_to_be_halved():
    small_devices(2 * SIZE)
    session, model = autoplace.enable(speeds=SPEEDS), mostly_frozen(Net(4, reentrant=False)).to(0)
    for _ in range(6):
        model(batch(256)[None]).sum().backward()
        model.zero_grad()
    assert "Half the tokens" in repr(session) and "batch" not in repr(session)


def test_the_scripts_own_offloading_is_named():
    small_devices(0.7 * SIZE)
    session, model, other = autoplace.enable(speeds=SPEEDS), mostly_frozen(Net(4)).to(0), Net(1).requires_grad_(False)
    for _ in range(6):
        other.to(0)(batch())
        other.to("cpu")
        model(batch()).sum().backward()
        model.zero_grad()
    assert "own offloading" in repr(session) and "own offloading" not in repr(trained(0.7, mostly_frozen(Net(4)))[0])


def test_short_ram_is_named(tmp_path):
    torch.save(Net(8).state_dict(), tmp_path / "weights.pt")
    small_devices(0.7 * SIZE)
    session = autoplace.enable({"cpu": SIZE // 2}, SPEEDS)
    with torch.device("meta"):
        model = Net(8)
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    mostly_frozen(model).to(0)
    for _ in range(6):
        model(batch()).sum().backward()
        model.zero_grad()
    assert "RAM is short, so each step reads" in repr(session)


@pytest.mark.parametrize(
    ("reentrant", "rows", "share", "advice"),
    [(None, 4, 0.7, "Frozen weights in 8 bits"), (None, 256, 2, "Gradient checkpointing"), (False, 256, 2, "Half the")],
)
def test_the_first_advice_is_for_what_fills_the_device(reentrant, rows, share, advice):
    session, *_ = trained(share, mostly_frozen(Net(12 if "checkpointing" in advice else 4, reentrant)), rows)
    assert next(line for line in repr(session).splitlines() if "would free" in line).strip().startswith(advice)


def test_the_line_that_keeps_graphs_alive_is_named():
    session, *_ = trained(1.5, mostly_frozen(Net(4)), rows=64, keep=[])
    line = re.search(r"Each step keeps .* more, mostly made at .*test_report.py:(\d+)\. .*detach", repr(session))[1]
    assert "keep.append" in linecache.getline(__file__, int(line)) and "would end" not in repr(session)


def test_inference_needs_no_optimizer_to_be_described(capsys):
    paging(SIZE)
    model = Net().requires_grad_(False).to(0)
    for _ in range(12):
        model(batch())
    assert capsys.readouterr().err.count("fullest moment of a step") == 1


def test_inference_with_gradients_on_is_told_of_no_grad():
    small_devices(2 * SIZE)
    session, model = autoplace.enable(speeds=SPEEDS), Net(4).to(0)
    for _ in range(4):
        model(batch(256))
    assert "torch.no_grad()" in repr(session)


def test_loading_is_not_taken_for_steps(capsys):
    paging()
    first = values()
    page_everything_out()
    layers = [first + 1]
    for _ in range(64):
        narrow = values().sin().cos().tan().abs().sqrt().neg().exp().log().tanh().relu().square().sigmoid().erf()
        layers.append(narrow.floor().ceil().round().sign().half())
    assert "fullest" not in capsys.readouterr().err


def test_a_script_that_fits_is_told_so():
    session, *_ = trained(9)
    assert re.fullmatch(r"Nothing was paged, with a peak of .* on sim:0\. Plain python would do\.", repr(session))


def test_the_first_line_does_not_land_in_a_progress_bar(monkeypatch):
    monkeypatch.setattr("sys.stderr", output := io.StringIO())
    paging()
    for _ in tqdm.tqdm(range(1), file=output):
        tensor = values()
        page_everything_out()
    assert tensor is not None and re.search(r"\r *\rautoplace: sim:0 is full[^\r]*\n\r *0%", output.getvalue())


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append(tag)


def test_the_page_needs_no_network_and_keeps_names_as_text(monkeypatch):
    monkeypatch.setattr("sys.argv", ["<script>&.py"])
    session, *kept = trained(2)
    session._observer.note_end(ValueError("<img src=x>"))
    page = session._observer.page()
    tags = Tags(page).found
    assert tags.count("svg") == 4 and tags.count("polygon") == 12 and not {"script", "img", "link"} & set(tags)
    assert "&lt;script&gt;&amp;.py" in page and "ValueError: &lt;img" in page and "http" not in page
    assert session._repr_html_() in page and kept
    assert re.findall(r"<rect [^>]*><title>(\w+)", page) == ["forward", "backward", "optimizer"] and ">0 s<" in page
