import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import outlast
from outlast.calling import predict
from outlast.products import fast_products, linear, stacked_linear


@pytest.mark.parametrize("shape", [(200, 150), (8, 25, 150), (3, 150)])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(
    "layout",
    [torch.clone, lambda each: each.mT.contiguous().mT, lambda each: each.repeat_interleave(2, -1)[..., ::2]],
)
def test_values_and_gradients_match_double_precision(shape, has_bias, layout):
    torch.manual_seed(0)
    operands = [layout(torch.randn(shape)), layout(torch.randn(120, 150)), torch.randn(120)][: 2 + has_bias]
    results = []
    for function, dtype in ((linear, torch.float32), (F.linear, torch.float64)):
        leaves = [each.to(dtype).detach().requires_grad_() for each in operands]
        output = function(*leaves).div_(10)
        results.append([output, *torch.autograd.grad(output.sin().sum(), leaves)])
    for found, wanted in zip(*results, strict=True):
        torch.testing.assert_close(found.double(), wanted, atol=1e-4, rtol=1e-4)


def test_nan_and_infinity_reach_the_same_outputs():
    x, weight = torch.randn(200, 150).relu(), torch.randn(120, 150)
    weight[3, 4], weight[7, 9] = torch.nan, torch.inf
    torch.testing.assert_close(linear(x, weight), F.linear(x, weight), equal_nan=True, atol=1e-4, rtol=1e-4)


def test_a_model_keeps_its_answers_its_errors_and_autocast():
    model, x = (
        nn.Sequential(nn.Linear(150, 120), nn.ReLU(inplace=True), nn.Linear(120, 3)),
        torch.randn(200, 150),
    )
    wanted = model(x)
    with fast_products(model):
        torch.testing.assert_close(model(x), wanted)
        torch.testing.assert_close(torch.vmap(model)(x[None])[0], wanted)
        checkpoint(model, x, use_reentrant=False).sum().backward()
        with torch.autocast("cpu"):
            assert model[0](x).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(x[:, 1:])


@pytest.mark.parametrize("layers", [1, 5])
@pytest.mark.parametrize("rows_outermost", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_stack_equals_its_layers(layers, rows_outermost, has_bias):
    x = torch.randn(300, layers, 100).transpose(0, 1) if rows_outermost else torch.randn(layers, 300, 100)
    weight, bias = torch.randn(layers, 90, 100), torch.randn(layers, 90) * has_bias
    with torch.no_grad():
        found = stacked_linear(x, weight, bias if has_bias else None)
    torch.testing.assert_close(
        found, torch.stack(list(map(F.linear, x, weight, bias, strict=True))), atol=1e-4, rtol=1e-4
    )


def test_attention_keeps_its_gradients():
    model, x = nn.TransformerEncoderLayer(64, 4, 96, 0, batch_first=True), torch.randn(40, 16, 64)
    wanted = torch.autograd.grad(model(x).sin().mean(), model.parameters())
    with fast_products(model):
        found = torch.autograd.grad(model(x).sin().mean(), model.parameters())
    torch.testing.assert_close(found, wanted)


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_a_padded_encoder_answers_as_it_does_in_service():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=x[..., 0] == 0).sum(1)

    model, x = Pooled().eval(), torch.randn(20, 6, 16)
    x[1:, 3:] = 0
    with torch.no_grad():
        torch.testing.assert_close(predict(model, x), model(x))
    with pytest.raises(outlast.InputError, match="when gradients are on"):
        outlast.Healer(model, x, task="regression")
