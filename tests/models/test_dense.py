import pytest
import torch

from embertier.models.dense import Rectified


@pytest.mark.parametrize("rows", [3, 1025, 2048])
def test_a_layer_equals_linear_and_relu_with_its_gradients(rows):
    torch.manual_seed(0)
    layer, given = Rectified(131, 77), torch.randn(131, rows).T.requires_grad_()
    gradient, wanted = torch.randn(rows, 77), (given, layer.weight, layer.bias)
    ours, plain = layer(given), torch.nn.functional.linear(*wanted).relu()
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(out, wanted, gradient) for out in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
