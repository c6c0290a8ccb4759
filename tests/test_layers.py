import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune

from outlast.layers import run


class Keeps(nn.Module):
    def forward(self, x):
        self.kept = x
        return x


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def buffered():
    layer = nn.Linear(6, 6)
    weight = layer.weight.detach()
    del layer.weight
    layer.register_buffer("weight", weight)
    return layer


def negated():
    layer = nn.Linear(6, 6)
    layer.register_forward_hook(lambda _, __, output: -output)
    return layer


LAYERS = {
    "plain": lambda: nn.Linear(6, 6),
    "no bias": lambda: nn.Linear(6, 6, bias=False),
    "nested": lambda: nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)),
    "subclass": lambda: Doubled(6, 6),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5),
    "parametrised": lambda: parametrizations.weight_norm(nn.Linear(6, 6)),
    "buffer": buffered,
    "hooked": negated,
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("middle", LAYERS)
def test_a_chain_gives_what_calling_it_gives(middle, learns):
    model = nn.Sequential(nn.ReLU(), nn.Linear(4, 6), nn.ReLU(), LAYERS[middle](), nn.ReLU(), nn.Linear(6, 2))
    x = torch.randn(5, 3, 4)
    before = x.clone()
    with torch.set_grad_enabled(learns):
        outputs = run(model, x), model(x)
    assert torch.equal(*outputs)
    assert torch.equal(x, before)
    if learns:
        found, wanted = (torch.autograd.grad(each.square().sum(), model.parameters()) for each in outputs)
        assert all(map(torch.equal, found, wanted, strict=True))


@torch.no_grad()
def test_an_output_that_is_kept_is_not_overwritten():
    model, x = nn.Sequential(nn.Linear(4, 6), Keeps(), nn.ReLU()), torch.randn(20, 4)
    run(model, x)
    assert torch.equal(model[1].kept, model[0](x))


def test_hooks_on_the_chain_and_on_all_modules_run():
    model, seen = nn.Sequential(nn.Linear(4, 6), nn.ReLU()), []
    with register_module_forward_hook(lambda module, *_: seen.append(module)):
        run(model, torch.ones(1, 4))
    with model.register_forward_pre_hook(lambda *_: seen.append("own")):
        run(model, torch.ones(1, 4))
    assert seen == [*model, model, "own"]
