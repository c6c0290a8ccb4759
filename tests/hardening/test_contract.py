"""What holds for every method, on every kind of model."""

import copy
import json
import pickle

import pytest
import torch
from hardening.shortcuts import hardened, logits, predict
from torch import nn

from outlast import BitFlip, Exactly, Wear, damage
from outlast.hardening.description import attach, describe
from outlast.hardening.learning import Resample, Retrain
from outlast.hardening.methods import METHODS
from outlast.modules import seeded

RECIPES = {name: [name] for name in METHODS} | {
    "resample": [Resample(2.0, epochs=1)],
    "retrain": [Retrain(epochs=1)],
    "scrub": ["secded", "scrub"],
}
EVERYTHING = ["guard-activations", "spare-bits", "guard-weights", "scrub", Resample(epochs=1)]
DEAD = Wear("dead", when=Exactly(fraction=0.1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 6), nn.LSTM(6, 6, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embed(tokens))[0][:, -1] @ self.embed.weight.T  # Used without being called.


def convolutional():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 3)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(24, 1, 5, 5)


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(32, 3)), torch.randn(24, 4, 8)


def language():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None
    )
    config.use_cache = False
    return transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(11, (24, 5))}


MODELS = {
    "convolutional": convolutional,
    "recurrent": lambda: (Recurrent(), torch.randint(9, (24, 5))),
    "attention": attention,
    "language": language,
}


def build(name):
    with seeded(0):
        model, x = MODELS[name]()
    return model.eval(), x


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("method", RECIPES)
@pytest.mark.parametrize("architecture", MODELS)
def test_a_method_gives_an_ordinary_copy(architecture, method):
    if (architecture, method) == ("recurrent", "check-products"):
        pytest.skip("it has no such layer, and is refused")
    model, x = build(architecture)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tough, again = (hardened(model, RECIPES[method], DEAD, x, horizon=1000) for _ in range(2))

    assert same_state(model.state_dict(), state)
    assert not describe(model)
    assert torch.equal(torch.get_rng_state(), random)
    assert type(tough) is type(model)
    assert not any(module.training for module in tough.modules())
    assert [name for name in tough.state_dict() if not name.endswith("_ecc")] == list(state)
    assert same_state(tough.state_dict(), again.state_dict())
    assert describe(tough) or not same_state(tough.state_dict(), state)

    outputs = predict(tough, x)
    if not METHODS[method].learns:
        torch.testing.assert_close(outputs, predict(model, x), atol=0.02, rtol=0)
    rebuilt = build(architecture)[0]
    attach(rebuilt, json.loads(json.dumps(describe(tough))))
    rebuilt.load_state_dict(tough.state_dict())
    flips = Wear(BitFlip(), "parameters", Exactly(fraction=0.003)).sample(tough)
    with damage(tough, flips):
        damaged = predict(tough, x)
    for twin in (rebuilt, copy.deepcopy(tough), pickle.loads(pickle.dumps(tough))):
        assert torch.equal(predict(twin, x), outputs)
        with damage(twin, flips):
            torch.testing.assert_close(predict(twin, x), damaged, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("method", RECIPES)
def test_a_method_keeps_to_the_chosen_layers(method):
    model, x = build("convolutional")
    tough = hardened(model, RECIPES[method], DEAD, x, horizon=1000, layers=("4",))
    assert same_state(tough[:4].state_dict(), model[:4].state_dict())
    assert not describe(tough[:4])
    assert all(parameter.requires_grad for parameter in tough[:4].parameters())
    assert describe(tough) or not torch.equal(tough[4].weight, model[4].weight)


@pytest.mark.parametrize("code", ["spare-bits", "secded"])
@pytest.mark.parametrize("architecture", MODELS)
def test_a_code_reaches_every_use_of_every_weight(architecture, code):
    model, x = build(architecture)
    tough = hardened(model, code, DEAD, x)
    healthy = predict(tough, x)
    for tensor in (*tough.parameters(), *tough.buffers()):
        if tensor.is_floating_point():
            tensor.data.view(torch.int32).bitwise_xor_(1 << 30)
    torch.testing.assert_close(predict(tough, x), healthy)
    model.load_state_dict(tough.state_dict(), strict=False)
    assert not torch.allclose(predict(model, x), healthy)


@pytest.mark.parametrize("architecture", MODELS)
def test_an_exported_program_still_corrects(architecture):
    model, x = build(architecture)
    tough = hardened(model, EVERYTHING, DEAD, x, horizon=1000)
    healthy = predict(tough, x)
    program = torch.export.export(tough, *(((), x) if isinstance(x, dict) else ((x,), {}))).module()
    for tensor in (*program.parameters(), *program.buffers()):
        if tensor.is_floating_point():
            tensor.data.view(torch.int32).bitwise_xor_(1 << 30 | 1 << 23)
    torch.testing.assert_close(logits(program, x), healthy)
    torch.testing.assert_close(predict(tough, x), healthy)


def test_a_language_model_stays_tied_and_generates():
    model, x = build("language")
    tough = hardened(model, "secded", DEAD, x)
    assert tough.lm_head.weight is tough.transformer.wte.weight
    assert tough.lm_head.weight_ecc is tough.transformer.wte.weight_ecc
    tough.lm_head.weight.data.view(torch.int32).bitwise_xor_(1 << 30)
    assert torch.equal(tough.generate(**x, max_new_tokens=4), model.generate(**x, max_new_tokens=4))


@pytest.mark.parametrize(
    "order", [EVERYTHING, [Resample(epochs=1), "guard-weights", "spare-bits", "guard-activations"]]
)
def test_methods_compose_in_either_order(order):
    model, x = build("attention")
    tough = hardened(model, order, DEAD, x, horizon=1000)
    healthy = predict(tough, x)
    with damage(tough, Wear("bitflip", "parameters", Exactly(fraction=0.005)).sample(tough)):
        torch.testing.assert_close(predict(tough, x), healthy, atol=0.2, rtol=0)
    model.load_state_dict(tough.state_dict())  # Sound words are the weights, and need no decoder.
    torch.testing.assert_close(predict(model, x), healthy, atol=0.2, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_hardened_model_corrects_on_a_gpu():
    model, x = build("convolutional")
    tough = hardened(model, EVERYTHING, DEAD, x, horizon=1000)
    healthy = predict(tough, x)
    tough.cuda()[4].weight.data.view(torch.int32).bitwise_xor_(1 << 30)
    torch.testing.assert_close(predict(tough, x.cuda()).cpu(), healthy, atol=0.01, rtol=0)
