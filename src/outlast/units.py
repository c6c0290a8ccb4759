"""What a regression's errors are measured against, so that no output's unit matters.

Each output has its own variance. That alone would give most weight to an output that hardly varies, so
`least_variances` tells one in a small unit, which the weights move little, from one that is merely flat.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from outlast import calling
from outlast.answers import are_probabilities, class_axis, is_known, real_positions, without_padding
from outlast.calling import Inputs
from outlast.copying import copied
from outlast.errors import InputError

FEW_OUTPUTS = 24  # More are taken for pixels or samples of one quantity.
_ROWS, _ROWS_FOR_GRADIENTS = 256, 16
_PACES = 101, 173, 239, 313  # Each gives another set of signs.
_FLAT = 0.1  # Of the largest variance: the floor for an output that responds as much to the weights.
_UNPREDICTED = 2  # The healthy model's squared error, in variances.


def variances(targets: Tensor, least: Tensor | None = None) -> Tensor:
    """One for each output, or for each channel of a sequence or an image. `least` also shows their axis."""
    values = targets.double() if targets.ndim > 1 else targets.double()[:, None]
    own, sizes = _moments(values, class_axis(values) if least is None else -least.ndim)
    varies = own > sizes * torch.finfo(torch.promote_types(targets.dtype, torch.float32)).eps ** 2
    if not len(varying := own[varies]):
        raise InputError("The targets are all the same, so there is nothing to score.")
    if len(own) > FEW_OUTPUTS or (least is not None and len(least) != len(own)):  # Positions, then.
        return varying.mean()
    # A constant has no variance, but must not be free to go wrong.
    own = own.where(varies, sizes.clamp(min=varying.mean()))
    return own if least is None else own.maximum(least.to(own))


def least_variances(
    model: nn.Module,
    inputs: Inputs,
    labels: Tensor | None,
    healthy: Tensor | None,
    networks: Sequence[int] | None = None,
) -> Tensor | None:
    """The least variance that each output is to be given, unless all share one.

    Weights are taken to move in proportion to themselves. Given the leading axes that stack a healer's
    `networks`, they move in proportion to their tensor, as its steps do. The model is only run for
    its `healthy` outputs if they are not given.
    """
    rows = calling.spread(calling.count(inputs), _ROWS)
    inputs = calling.take(inputs, rows)
    outputs = calling.predict(model, inputs) if healthy is None else healthy[rows]
    axis = _axis_of_channels(inputs, outputs)
    if outputs.ndim < 2 or not 1 < outputs.shape[axis] <= FEW_OUTPUTS:
        return None
    if labels is not None and labels[0].numel() != outputs[0].numel():
        return None  # The scorer says what is wrong.
    targets = outputs if labels is None else labels[rows].reshape(outputs.shape)
    targets = without_padding(targets.double(), inputs, outputs)
    own, sizes = _moments(targets, axis)
    errors = _mean_squares(outputs - targets, axis)
    is_predicted = errors <= _UNPREDICTED * own
    widest = own.where(is_predicted, 0).argmax()
    least = (_FLAT * own.flatten()[widest]).expand_as(own)
    if (own < least)[is_predicted].any() and not are_probabilities(outputs):  # Those share a unit.
        signs = _signs(outputs / own.sqrt(), is_known(targets), axis)
        responses = _responses(model, calling.take(inputs, slice(_ROWS_FOR_GRADIENTS)), signs, axis, networks)
        shares = own * 0 if responses is None else (responses / responses[widest]).view_as(own)
        least = least * shares.nan_to_num(0).clamp(max=1)
    return least.where(is_predicted, sizes.clamp(min=own[is_predicted].mean()).nan_to_num(0))


def _signs(answers: Tensor, known: Tensor, axis: int) -> Tensor:
    """Scattered signs with which to add up answers, whose responses would otherwise cancel.

    As they come from the answers themselves, they are the same under any padding and in each run of a stack.
    """
    phases = answers.nan_to_num(0, 0, 0).sum(axis)
    signs = torch.stack([(pace * phases).cos().where(known.all(axis), 0) for pace in _PACES])
    return signs[:, :_ROWS_FOR_GRADIENTS]


def _axis_of_channels(inputs: Inputs, outputs: Tensor) -> int:
    """That of classes, unless the outputs look like `[rows, channels, time]`."""
    is_signal = outputs.ndim == 3 and outputs.shape[2] > FEW_OUTPUTS
    return 1 if is_signal and real_positions(inputs, outputs) is None else class_axis(outputs)


def _moments(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Each channel's mean variance and mean squared mean."""
    means = values.nanmean(0, keepdim=True)
    return _mean_squares(values - means, axis), _mean_squares(means, axis)


def _mean_squares(values: Tensor, axis: int) -> Tensor:
    """One for each channel, in a shape that broadcasts against the values."""
    later_axes = values.ndim - 1 - axis % values.ndim
    return values.square().movedim(axis, 0).flatten(1).nanmean(1).view(-1, *[1] * later_axes)


@calling.learning()
def _responses(
    model: nn.Module, inputs: Inputs, signs: Tensor, axis: int, networks: Sequence[int] | None
) -> Tensor | None:
    """How much each channel varies under noise in the weights, if the model gives gradients."""
    model = calling.set_mode(copied(model), training=False)
    weights = [each.requires_grad_() for each in model.parameters() if each.is_floating_point()]

    def respond(channel: Tensor, own: Tensor) -> Tensor:
        found = torch.autograd.grad(
            channel, weights, own.to(channel), retain_graph=True, materialize_grads=True
        )
        return torch.stack([_response(*pair, networks) for pair in zip(weights, found, strict=True)]).sum()

    try:
        channels = calling.call(model, calling.each(torch.clone, inputs)).unbind(axis)
        return torch.stack([torch.stack([respond(each, own) for own in signs]).sum() for each in channels])
    except RuntimeError, ValueError:
        return None


def _response(weight: Tensor, gradient: Tensor, networks: Sequence[int] | None) -> Tensor:
    weight, gradient = weight.detach().double(), gradient.to_dense().double()
    if networks is None:
        return (weight * gradient).square_().sum()
    sizes, slopes = (each.reshape(*networks, -1).square() for each in (weight, gradient))
    return (sizes.mean(-1) * slopes.sum(-1)).sum()
