"""One network's forward pass, backward pass and step, in `Lanes`. `plan.MemoryLayout` describes the memory.

Loops over units advance a vector at a time. Lanes past a layer's last unit have a slope of 0, so no
gradient comes from them.
"""

from typing import Any

import numpy as np

from outlast.kernel.lanes import (
    all_less,
    as_exponent,
    first_units,
    if_less,
    inlined,
    max_of_units,
    sqrt,
    sum_of_units,
)
from outlast.kernel.pointers import singly, span

_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23 + 127  # Adding it rounds, and leaves a biased exponent in the lowest bits.
_STEEPEST = 40.0  # Powers of two stop here, which keeps saturated units clear of slow subnormal numbers.
_TINY = 1e-30  # Keeps a velocity that is no longer fed from becoming subnormal.


@inlined
def _power_of_two(x: Any) -> Any:
    """2 ** x to within 3e-7. The polynomial is grouped in pairs, to shorten the chain of dependent steps."""
    x = if_less(x, -_STEEPEST, -_STEEPEST, x)
    x = if_less(_STEEPEST, x, _STEEPEST, x)
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    square = f * f
    high = (0.24022120 + 0.055507133 * f) + square * (0.0096755413 + 0.0013276472 * f)
    return ((1.0000001 + 0.69314697 * f) + square * high) * as_exponent(rounded)


@inlined
def softmax(logits: Any, count: int) -> None:
    """Turn logits into probabilities that sum to 1, or into NaNs if one is not finite."""
    top, total = -np.inf, 0.0
    for k in range(0, count, span(logits)):
        logit = first_units(logits[k], count - k, -np.inf)
        top = if_less(top, logit, logit, top)
    top = max_of_units(top)
    for k in range(0, count, span(logits)):
        power = _power_of_two((logits[k] - top) * _LOG2_E)
        total += first_units(power + logits[k] * 0.0, count - k, 0.0)
        logits[k] = power
    total = sum_of_units(total)
    for k in range(0, count, span(logits)):
        logits[k] /= total


@inlined
def logistic(logits: Any, count: int) -> None:
    """Turn each logit into a probability of its own, or into NaN if it is not finite."""
    for k in range(0, count, span(logits)):
        logits[k] = 1.0 / (1.0 + _power_of_two(logits[k] * -_LOG2_E)) + logits[k] * 0.0


@inlined
def _dot(a: Any, a_step: int, b: Any, b_step: int, count: int) -> Any:
    """The sum of `count` products, four at a time so that they need not wait for one another."""
    total = a[0] * b[0]
    while count > 4:
        first = a[a_step] * b[b_step] + a[2 * a_step] * b[2 * b_step]
        total += first + (a[3 * a_step] * b[3 * b_step] + a[4 * a_step] * b[4 * b_step])
        a, b, count = a + 4 * a_step, b + 4 * b_step, count - 4
    for k in range(1, count):
        total += a[k * a_step] * b[k * b_step]
    return total


@inlined
def _activate(total: Any, layer: Any) -> Any:
    """A unit's value, and its derivative by the unit's total input."""
    slope, low = layer.slope, layer.low
    if layer.squashes:
        falling = _power_of_two(total * (np.float32(-_LOG2_E) * slope))
        value = (1.0 + low * falling) / (1.0 + falling)
        return value, (value - low) * (slope / (np.float32(1) - low)) * (1.0 - value)
    return if_less(total, 0.0, slope * total if slope else 0.0, total), if_less(0.0, total, 1.0, slope)


@inlined
def _inputs(layers: Any, place: int, net: Any, pattern: Any) -> Any:
    """What a layer is fed, starting with the 1 that carries its biases."""
    return singly(net.values + (layers[place - 1].unit - 1) if place else pattern)


@inlined
def forward(layers: Any, net: Any, pattern: Any, nodes_fail: bool) -> None:
    """Fill in every unit's value and slope."""
    step = span(pattern)
    for place in range(len(layers)):
        layer, inputs = layers[place], _inputs(layers, place, net, pattern)
        links, units, fan, unit = net.weights + layer.cell, layer.units, layer.fan, layer.unit
        for k in range(0, units, step):
            value, slope = _activate(_dot(links + k * fan, step, inputs, 1, fan), layer)
            if nodes_fail:
                gain, offset = net.gains[layer.node + k], net.weights[layer.node + k]
                value, slope = if_less(0.0, gain, gain * value + offset, offset), gain * slope
            net.values[unit + k], net.slopes[unit + k] = value, first_units(slope, units - k, 0.0)


@inlined
def backward(layers: Any, net: Any, wanted: Any) -> None:
    """Fill in every unit's delta: the derivative of the loss by the unit's total input."""
    top, step = layers[len(layers) - 1], span(wanted)
    outputs, deltas, slopes = net.values + top.unit, net.deltas + top.unit, net.slopes + top.unit
    for k in range(0, top.units, step):
        deltas[k] = (outputs[k] - wanted[k]) * slopes[k]
    for place in range(len(layers) - 1, 0, -1):
        layer, below, above = layers[place], layers[place - 1], deltas
        links, fan, vectors, units = net.weights + layer.cell, layer.fan, layer.vectors, below.units
        deltas, slopes = net.deltas + below.unit, net.slopes + below.unit
        for k in range(0, units, step):
            blame = slopes[k]
            for lane in range(min(step, units - k)):
                total = _dot(links + (1 + k + lane) * step, fan * step, above, step, vectors)
                blame = first_units(blame, lane, sum_of_units(total))
            deltas[k] = blame * slopes[k]


@inlined
def limit_gradient(layers: Any, net: Any, pattern: Any, max_norm: float, through_gains: bool) -> None:
    """Cap the gradient's length. One that is infinite or NaN counts as zero."""
    squared, step = 0.0, span(pattern)
    for place in range(len(layers)):
        layer, inputs = layers[place], _inputs(layers, place, net, pattern)
        deltas, gains, fan = net.deltas + layer.unit, net.gains + layer.cell, layer.fan
        if through_gains:
            for k in range(0, layer.units, step):
                for source in range(fan):
                    element = gains[k * fan + source * step] * deltas[k] * inputs[source]
                    squared += element * element
        else:
            squared += _dot(deltas, step, deltas, step, layer.vectors) * _dot(inputs, 1, inputs, 1, fan)
    squared = sum_of_units(squared)
    if all_less(squared, max_norm * max_norm):
        return
    scale = if_less(squared, max_norm * max_norm, 1.0, max_norm / sqrt(squared))
    for place in range(len(layers)):
        for k in range(layers[place].unit, layers[place].unit + layers[place].units, step):
            net.deltas[k] = if_less(squared * 0.0, 1.0, net.deltas[k] * scale, 0.0)
            net.values[k] = if_less(squared * 0.0, 1.0, net.values[k], 0.0)


@inlined
def descend(layers: Any, net: Any, pattern: Any, rate: Any, settings: Any) -> None:
    """Take one step. A weight's gain scales its gradient, and its reach says how much of the step shows."""
    step, momentum, decay = span(pattern), np.float32(settings.momentum), np.float32(settings.weight_decay)
    for place in range(len(layers)):
        layer, inputs = layers[place], _inputs(layers, place, net, pattern)
        deltas, first, fan = net.deltas + layer.unit, layer.cell, layer.fan
        for k in range(0, layer.units, step):
            start, delta = first + k * fan, deltas[k]
            weights, velocity = net.weights + start, net.velocity + start
            if settings.weights_fail:
                gains, reach = net.gains + start, net.reach + start
                for i in range(fan):
                    weight, shown = weights[i * step], reach[i * step]
                    pull = if_less(0.0, shown, decay * weight, 0.0) + _TINY  # It may be stuck at infinity.
                    moving = gains[i * step] * inputs[i] * delta + (momentum * velocity[i * step] + pull)
                    velocity[i * step], weights[i * step] = moving, weight - rate * shown * moving
            elif momentum:
                for i in range(fan):
                    weight = weights[i * step]
                    moving = inputs[i] * delta + (momentum * velocity[i * step] + (decay * weight + _TINY))
                    velocity[i * step], weights[i * step] = moving, weight - rate * moving
            else:
                for i in range(fan):
                    weight = weights[i * step]
                    weights[i * step] = (weight - rate * decay * weight) - rate * delta * inputs[i]
