"""Give me the version that lasts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from outlast.capacity import require_memory
from outlast.errors import InputError, require_count
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.faults.wear import Wear
from outlast.hardening.choosing import choose
from outlast.hardening.description import storage_bytes
from outlast.hardening.learning import Retrain
from outlast.hardening.methods import Methods, applied, as_methods, candidates, mission_for
from outlast.hardening.result import Hardening, Standing
from outlast.hardening.rows import Roles, Rows
from outlast.hardening.scoring import Exam, Outcome
from outlast.jobs.jobs import Jobs

_FEWEST_ROWS, _ROWS_TO_FIND_A_CLASS = 20, 2000
_BYTES_PER_RUN = 10_000


def harden(
    model: nn.Module,
    data: Any,
    wear: Wear | Schedule,
    methods: Methods | None = None,
    *,
    task: str | None = None,
    test: Any = None,
    layers: str | Sequence[str] = (),
    horizon: float = 0,
    runs: int = 16,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Hardening:
    """A hardened copy of a model, with its scores before and after, clean and after `wear` up to `horizon`.

    `data` is a pair `(x, y)`, a DataLoader, or inputs alone, for which the model's own answers are the
    targets. `task` is "classification", "multilabel" or "regression", unless the targets show which.
    Scores come from `test`, or else from rows of `data` that are held out. `methods` apply in order, to the
    `layers` whose names fit (by default all). With none given, those that suit the wear are tried on further
    held-out rows, and the best is kept only if it beats the model as it is.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(20, 3), torch.randn(500, 20)
    >>> wear = outlast.Wear("bitflip", on="parameters", when=outlast.Exactly(fraction=0.01))
    >>> result = outlast.harden(model, x, wear, "spare-bits", task="classification")
    >>> result.before.damaged.value < 0.9 < result.after.damaged.value
    True
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module; got {type(model).__name__}.")
    require_count("runs", runs, low=2)
    require_memory(f"the results of {runs:,} runs", runs * _BYTES_PER_RUN)
    jobs = jobs or Jobs()
    given = Rows.read(data, model, task)
    if len(given) < _FEWEST_ROWS:
        raise InputError(f"Hardening needs at least {_FEWEST_ROWS} rows; got {len(given)}.")
    tested = None if test is None else Rows.read(test, model, given.reading.task)
    telling = tested if tested and given.targets is None else given  # Labels on either side serve both.
    reading = telling.reading.with_units(model, telling.inputs, telling.targets)
    given, tested = replace(given, reading=reading), tested and replace(tested, reading=reading)
    mission = mission_for(model, wear, given.inputs, given.targets, horizon, layers, seed)
    chip = mission.chip(model)
    locate(model, chip)  # Refuses a wear that does not fit before any work is done.

    chooses = methods is None
    recipes = candidates(model, mission) if methods is None else [as_methods(methods)]
    shares_rows = tested is None and not any(method.reads_rows for each in recipes for method in each)
    roles = Roles.shared(given, chooses, seed) if shares_rows else Roles.apart(given, tested, chooses, seed)
    exam = _telling_exam(model, roles.scored, given, seed)
    reading = exam.rows.reading
    mission = replace(mission, inputs=roles.learnt.inputs, targets=roles.learnt.targets, reading=reading)

    if roles.choosing is None:
        recipe, tough, tried = recipes[0], applied(model, recipes[0], mission), None
    else:
        choosing = replace(roles.choosing, reading=reading)
        recipe, tough, tried = choose(model, recipes, mission, choosing, runs, jobs)
    if any(isinstance(method, Retrain) for method in recipe):
        mission = replace(mission, wear=chip)

    outcomes = exam.sit([model, tough] if recipe else [model], mission, runs, jobs, "Scoring")
    before, after = _standing(model, outcomes[0]), _standing(tough, outcomes[-1])
    settings = {
        "wear": str(wear) if isinstance(wear, Wear) else f"a schedule of {len(wear):,} failures",
        "horizon": mission.horizon,
        "layers": list(mission.layers),
        "labelled": roles.scored.targets is not None,
        "training_rows": len(roles.learnt),
        "scored_rows": len(roles.scored),
        "chose_on_scored_rows": shares_rows and chooses,
        "runs": len(after.runs),
        "seed": seed,
    }
    one_chip = mission.wear if isinstance(mission.wear, Schedule) else None
    return Hardening(tough, recipe, before, after, exam.metric, one_chip, tried, settings)


def _telling_exam(model: nn.Module, scored: Rows, given: Rows, seed: int) -> Exam:
    """An exam that weighs the classes alike, if it must."""
    exam = Exam.of(model, scored)
    balanced = exam.needs_balance()
    if not balanced and exam.is_lopsided and len(scored) < min(len(given), _ROWS_TO_FIND_A_CLASS):
        # A few rows may hold too little of a rare class to tell.
        balanced = Exam.of(model, given.hold_out(1, _ROWS_TO_FIND_A_CLASS, seed)[1]).needs_balance()
    return exam.balanced() if balanced else exam


def _standing(model: nn.Module, outcome: Outcome) -> Standing:
    clean, damaged = outcome
    return Standing(clean.estimate(), damaged.estimate(), storage_bytes(model), damaged.scores)
