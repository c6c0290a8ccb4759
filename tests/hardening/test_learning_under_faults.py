import pytest
import torch
from torch import nn

import outlast
from outlast import Exactly, Wear


def coded(method):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)), torch.randn(256, 8)
    data, flips = (x, x[:, :3].argmax(1)), Wear("bitflip", when=Exactly(1))
    return outlast.harden(model, data, flips, method, runs=2, jobs=outlast.Jobs(1)).model, data


@pytest.mark.parametrize("fault", ["bitflip", "stuckbit"])
@pytest.mark.parametrize("method", ["secded", "spare-bits"])
def test_every_word_is_sound_after_training_under_faults(method, fault):
    model, data = coded(method)
    before = model[0].weight.clone()
    outlast.train(model, data, Wear(fault, "parameters", Exactly(fraction=0.005)), epochs=3)
    assert outlast.scrub(model) == 0
    assert (model[0].weight != before).float().mean() > 0.5


@pytest.mark.parametrize("method", ["secded", "spare-bits"])
def test_an_interruption_gives_back_the_check_bits_too(method):
    model, data = coded(method)
    before, steps = {name: each.clone() for name, each in model.state_dict().items()}, iter(range(5))

    def loss(outputs, targets):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(outputs, targets)

    with pytest.raises(KeyboardInterrupt):
        outlast.train(model, data, rule=outlast.Adam(0.01, loss=loss))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
