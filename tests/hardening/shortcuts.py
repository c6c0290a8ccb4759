"""Hardening and running a model with no scoring around it."""

import torch

from outlast import Classification
from outlast.hardening.method import Context
from outlast.hardening.methods import applied, as_methods, checked_context
from outlast.modules import forward, in_mode


def hardened(model, methods, wear, inputs, *, horizon=0, layers=()):
    context = Context(wear, horizon, inputs, None, Classification(), layers)
    return applied(model, as_methods(methods), checked_context(model, context))


def logits(model, inputs):
    output = forward(model, inputs)
    return getattr(output, "logits", output)


def predict(model, inputs):
    with in_mode(model, training=False), torch.no_grad():
        return logits(model, inputs)
