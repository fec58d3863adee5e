import pytest
import torch
import torch.nn.functional as F

from tests.rig import same


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_narrow_and_reductions_widen(rig, dtype):
    x = torch.randn(4, 4, device=rig.b)
    with torch.autocast(rig.kind, dtype):
        product = x @ x
        wide = [product.softmax(-1), product.sum(), F.layer_norm(product, (4,)), torch.addcmul(product, x, product)]
        assert product.relu().dtype == product.sum(dtype=dtype).dtype == dtype
    same(product, x.to(dtype) @ x.to(dtype))
    assert {result.dtype for result in wide} == {torch.float32}


def test_it_leaves_the_host_and_doubles_alone(rig):
    host, double = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.float64, device=rig.b)
    with torch.autocast(rig.kind, torch.bfloat16):
        assert ((host @ host).dtype, (double @ double).dtype) == (torch.float32, torch.float64)


def test_the_hosts_autocast_leaves_devices_alone(rig):
    x = torch.ones(2, 2, device=rig.b)
    with torch.autocast("cpu", torch.bfloat16):
        assert (x @ x).dtype == torch.float32


def test_gradients_keep_the_weights_type(rig):
    weight = torch.ones(2, 2, device=rig.b, requires_grad=True)
    with torch.autocast(rig.kind, torch.bfloat16):
        loss = F.linear(torch.ones(3, 2, device=rig.b), weight).sum()
    loss.backward()
    same(weight.grad, torch.full((2, 2), 3.0))


def test_binary_cross_entropy_is_refused(rig):
    x = torch.rand(2, device=rig.b)
    with torch.autocast(rig.kind, torch.bfloat16), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)
