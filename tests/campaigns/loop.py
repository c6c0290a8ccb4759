"""The plain loop that campaigns are held to, and the faults to try on both."""

import numpy as np
import torch

import outlast
from outlast import batches
from outlast.campaigns.population import Population
from outlast.campaigns.workload import transient_outputs
from outlast.modules import forward, in_mode

SERIAL = outlast.Jobs(workers=1)


def faulty_outputs(model, x, schedule):
    """The healthy outputs, and those under each injection alone, by `damage` and the model's own forward."""

    def outputs():
        with in_mode(model, training=False), torch.no_grad():
            output = forward(model, batches.each(torch.clone, x))
        return output if isinstance(output, torch.Tensor) else next(iter(output.values()))

    healthy, faulty = outputs(), []
    injections = {}
    for row, number in enumerate(schedule.failures["injection"].tolist()):
        injections.setdefault(number if number >= 0 else -1 - row, []).append(row)
    for rows in injections.values():
        with outlast.damage(model, schedule[rows]) as damaged:
            damaged.advance()
            faulty.append(outputs())
    return healthy, torch.stack(faulty)


def assert_as_in_the_loop(model, x, schedule, route="graph", tie=1e-5, **options):
    """Replay must agree with the loop wherever the two highest scores are more than rounding apart."""
    healthy, faulty = faulty_outputs(model, x, schedule)

    def any_in_row(mask):
        return mask.reshape(len(faulty), len(healthy), -1).any(-1).cpu().numpy()

    def ties(scores):
        first, second = scores.double().topk(2).values.unbind(-1)
        return (first - second <= tie * scores.abs().amax(-1)) & scores.isfinite().all(-1)

    non_finite = any_in_row(~faulty.isfinite())
    changed = any_in_row(faulty.argmax(-1) != healthy.argmax(-1)) | non_finite
    decided = ~any_in_row(ties(faulty) | ties(healthy))
    result = outlast.replay(model, x, schedule, jobs=SERIAL, **options)
    assert result.route.startswith(route), result.route
    np.testing.assert_array_equal(result.non_finite, non_finite)
    np.testing.assert_array_equal(result.changed & decided, changed & decided)
    return result


def some_faults(model, x, fault, on="parameters", count=40, seed=0, match=()):
    """Faults spread evenly over tensors, so that the small ones are struck too."""
    if on == "activations":
        groups = transient_outputs(model, x, outlast.Classification(), outlast.Wear(fault, on)).layers
    else:
        groups = outlast.Wear(fault, on, match=match).groups(model)
    population, rng = Population(outlast.Wear(fault), groups), np.random.default_rng(seed)
    return population.draw(rng.integers(len(population.sizes), size=count), rng)
