"""What the worst faults did, for tasks that can show it."""

from contextlib import suppress

import numpy as np
import pandas as pd

from outlast import batches
from outlast.campaigns.sampler import WorstFaults
from outlast.campaigns.workload import Workload, predicted
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.damage import Damage
from outlast.faults.targets import locate
from outlast.modules import evaluating, seeded
from outlast.report.result import Example
from outlast.tasks.task import Task

_SHOWN = 4


@evaluating()
def worst_examples(workload: Workload, worst: WorstFaults) -> list[Example]:
    """Each on an input that it changed. Faults that leave no answer all look alike, so one is shown."""
    task, has_answer = workload.task, ~worst.witnesses["non_finite"]
    if type(task).shown is Task.shown or not worst.faults:
        return []
    places = np.union1d(np.flatnonzero(has_answer), np.flatnonzero(~has_answer)[:1])[:_SHOWN]
    examples, table = [], worst.faults.firsts.to_frame()
    with seeded(0):
        model_copy = ModelCopy(workload.model, workload.inputs, task.outline)
        model_copy.set_apart()
        model, sites = model_copy.model, model_copy.sites
        for place, row in zip(places.tolist(), worst.witnesses["row"][places].tolist(), strict=True):
            inputs, fault = batches.take(workload.inputs, slice(row, row + 1)), table.iloc[place]
            healthy, cells = (
                predicted(model_copy, task, inputs),
                {"With the fault": "The model raised an error."},
            )
            with Damage(model, locate(model, worst.faults.take(np.array([place])), sites), sites) as damaged:
                damaged.advance()
                faulty = None
                with suppress(Exception):  # The campaign has counted that as a change.
                    faulty = predicted(model_copy, task, inputs)
            bit = f", bit {fault['bit']}" if pd.notna(fault["bit"]) else ""
            title = f"{fault['tensor']}, number {fault['index']:,}{bit}, on input {row}"
            examples.append(Example(title, cells if faulty is None else task.shown(inputs, healthy, faulty)))
    return [example for example in examples if example.cells]
