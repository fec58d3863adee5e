"""`trace()` lists each copy, and says what to change."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoplace
from tests import tiny
from tests.bodies import Pair, placed, rows, split
from tests.rig import CPU, on


def traced(model, *inputs, calls=1):
    with autoplace.trace() as result:
        for _ in range(calls):
            model(*inputs)
    return result


def line_at(location):
    file, _, number = location.rpartition(":")
    return linecache.getline(file, int(number)).strip()


def advice(result):
    return [line[2:] for line in str(result).partition("What to change:\n")[2].splitlines()]


def test_rows_for_an_input_an_operator_and_an_output(rig):
    def residual(m, x):
        return x + m.b(m.a(x))

    first, second = rig.accelerators(2)
    result = traced(placed(Pair(residual), split(rig)), rows().to(first), calls=2)
    assert [(c.module, c.kind, c.name, c.source, c.target, c.bytes, c.count) for c in result] == [
        ("b", "input", "input", first, second, 96, 2),
        ("", "operand", "add", first, second, 96, 2),
        ("", "output", "output", second, first, 96, 2),
    ]
    assert line_at(result.copies[1].location) == "return x + m.b(m.a(x))"
    assert str(result).splitlines()[1].split() == ["b", "input", "input", str(first), str(second), "96", "B", "2"]


def test_it_agrees_with_the_devices_on_a_checkpointed_training_step(rig):
    model = placed(tiny.flux2(), rig.split(tiny.FLUX2_SPLIT))
    model.enable_gradient_checkpointing()
    batch = on(rig.a, tiny.flux2_inputs())
    with rig.watch() as seen, autoplace.trace() as result:
        model(**batch).sample.sum().backward()
    assert sum(copy.count for copy in result) == len(seen.copies)
    assert sum(copy.bytes for copy in result) == sum(copy.nbytes for copy in seen.copies)
    assert "image_rotary_emb[0]" in {copy.name for copy in result}
    assert str(result).endswith("Nothing to change.")


def test_copies_made_in_recomputation_are_listed(rig):
    def body(m, x):
        return checkpoint(lambda h: m.b(h.tanh()).tanh(), m.a(x), use_reentrant=False)

    model = placed(Pair(body), split(rig))
    with autoplace.trace() as result:
        model(rows().to(rig.a)).sum().backward()
    assert [copy.count for copy in result if copy.kind == "input"] == [2]


def test_it_points_at_the_line_that_makes_a_host_tensor(rig):
    def body(m, x):
        positions = torch.arange(4.0)
        scaled = positions / 4
        return m.a(x) + scaled

    (line,) = advice(traced(placed(Pair(body), rig.b), rows().to(rig.b), calls=2))
    assert "makes a host tensor on every call" in line
    assert line_at(line.split()[0]) == "positions = torch.arange(4.0)"


def test_it_blames_no_line_for_what_comes_from_the_callers_host_input(rig):
    model = Pair(lambda m, x: m.b(torch.cat([x, x])))
    assert advice(traced(placed(model, {"a": "cpu", "b": rig.b}), rows())) == []


def test_it_names_a_table_that_should_be_a_buffer(rig):
    model = Pair(lambda m, x: m.a(x) + m.table[:3])
    model.table = torch.ones(9, 4)
    (line,) = advice(traced(placed(nn.Sequential(model), rig.b), rows().to(rig.b)))
    assert line.startswith("0.table is a plain attribute on cpu") and "buffer" in line


def test_it_names_a_weight_that_is_copied_every_step(rig):
    model = Pair(lambda m, x: F.linear(x, m.a.weight, m.b.bias))
    (line,) = advice(traced(placed(model, split(rig)), rows().to(rig.a)))
    assert line.startswith(f"The weight b.bias is copied from {rig.b} on every step") and line.endswith(f"{rig.a}.")


def test_it_names_both_ends_of_a_bounce(rig):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    (line,) = advice(traced(placed(model, {"": rig.a, "1": rig.b}), rows().to(rig.a), calls=2))
    assert f"bounces: it goes to {rig.b} at 1 and comes back to {rig.a} at 2" in line


def test_it_records_only_inside_its_block(rig):
    model = placed(Pair(), split(rig))
    with pytest.raises(KeyError), autoplace.trace() as outer:
        inner = traced(model, rows().to(rig.a))
        loss = model(rows().to(rig.a)).sum()
        raise KeyError
    loss.backward()
    model(rows())
    assert [copy.count for copy in inner] == [1, 1] and [copy.count for copy in outer] == [2, 2]
    assert str(traced(placed(Pair(), CPU), rows())) == "No copies."
