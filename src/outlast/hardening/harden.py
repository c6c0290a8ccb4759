"""Give me the version that lasts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from outlast.errors import InputError, require_count
from outlast.evaluation.model_copy import checked_task
from outlast.evaluation.scorer import Scorer
from outlast.examples import as_data, named_task
from outlast.faults.schedule import Schedule
from outlast.faults.sites import sites_of, stored
from outlast.faults.targets import locate
from outlast.faults.wear import Wear
from outlast.hardening.choosing import choose
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.description import storage_bytes
from outlast.hardening.learning import Retrain
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context
from outlast.hardening.methods import Methods, applied, as_methods, candidates, checked_context
from outlast.hardening.result import Hardening, ModelScores
from outlast.hardening.rows import MOST_SCORED, Examples, Split
from outlast.hardening.scoring import RunScores, compare, scorer_for
from outlast.jobs.jobs import Jobs
from outlast.memory_limits import require_memory
from outlast.tasks.choice import Request, TaskLike
from outlast.tasks.task import Task

_FEWEST_ROWS = 20
_BYTES_PER_RUN = 10_000


def harden(
    model: nn.Module,
    data: Any,
    wear: Wear | Schedule,
    methods: Methods | None = None,
    *,
    task: TaskLike = None,
    test: Any = None,
    layers: str | Sequence[str] = (),
    horizon: float = 0,
    runs: int = 16,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Hardening:
    """A hardened copy of a model, with its scores before and after, clean and after `wear` up to `horizon`.

    Args:
        model: It stays as it is.
        data: A pair `(x, y)`, a DataLoader, or inputs alone, whose targets are the model's own answers.
        wear: What fails, or one chip's schedule.
        methods: Objects or names, applied in order. With none, those that suit the wear are tried on held-out
            rows, and the best is kept only if it beats the model as it is.
        task: What the outputs mean, and the metric. It is needed unless the model or the labels declare it.
        test: Rows to score on. By default some of `data` are held out.
        layers: Patterns for the names of the tensors to harden; by default all.
        horizon: The mission, in inputs served.
        runs: Samples of the wear to score under.
        seed: Fixes the rows, the training and the failures.
        jobs: Workers, progress and resuming.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(20, 3), torch.randn(500, 20)
    >>> wear = outlast.Wear("bitflip", when=outlast.Exactly(fraction=0.01))
    >>> result = outlast.harden(model, x, wear, "spare-bits", task="classification")
    >>> result.before.damaged.value < 0.9 < result.after.damaged.value
    True
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module; got {type(model).__name__}.")
    require_count("runs", runs, low=2)
    require_memory(f"the results of {runs:,} runs", runs * _BYTES_PER_RUN)
    jobs = jobs or Jobs()
    given, tested = Examples(*as_data(data, model)), None if test is None else Examples(*as_data(test, model))
    if len(given) < _FEWEST_ROWS:
        raise InputError(f"Hardening needs at least {_FEWEST_ROWS} rows; got {len(given)}.")
    labelled = tested if tested and given.labels is None else given  # Labels on either side serve both.
    request = Request.of(task).or_else(named_task(data))
    settled = checked_task(request, model, labelled.inputs, labelled.labels, needs_labels=True)
    patterns = (layers,) if isinstance(layers, str) else tuple(layers)
    context = checked_context(
        model, Context(wear, horizon, given.inputs, given.labels, settled, patterns, seed)
    )
    chip = context.chip(model)
    locate(model, chip)  # Refuses a wear that does not fit before any work is done.

    chooses = methods is None
    recipes = candidates(model, context) if methods is None else [as_methods(methods)]
    if not (recipes or settled.learns):
        raise InputError(
            f"No method suits these failures. Codes and guards are for wrong bits, and {settled} has no "
            "`divergence` to train on."
        )
    if not recipes:
        raise InputError(
            "No method suits these failures. Codes and guards are for wrong bits, and training needs "
            "floating-point parameters: harden the model before it is quantised, exported or coded."
        )
    learns = any(method.learns for each in recipes for method in each)  # Gradients, moments and a backup.
    require_memory("the copies of the model", (1 + len(recipes) + 4 * learns) * storage_bytes(model))
    shares_rows = tested is None and not any(method.reads_rows for each in recipes for method in each)
    split = Split.shared(given, chooses, seed) if shares_rows else Split.apart(given, tested, chooses, seed)
    model = applied(model, (), context)  # From here on a copy is run.
    scorer = scorer_for(model, _with_class_weights(settled, model, labelled, split.test, seed), split.test)
    context = replace(context, inputs=split.training.inputs, labels=split.training.labels, task=scorer.task)

    if split.validation is None:
        recipe, hardened, tried = recipes[0], applied(model, recipes[0], context), None
    else:
        choosing = scorer_for(model, scorer.task, split.validation)
        recipe, hardened, tried = choose(model, recipes, context, choosing, runs, jobs)
    if any(isinstance(method, Retrain | Compensate) for method in recipe):
        context = replace(context, wear=chip)

    outcomes = compare([model, hardened] if recipe else [model], scorer, context, runs, jobs, "Scoring")
    before, after = _model_scores(model, scorer, *outcomes[0]), _model_scores(hardened, scorer, *outcomes[-1])
    settings = {
        "wear": str(wear) if isinstance(wear, Wear) else f"a schedule of {len(wear):,} failures",
        "left_out": wear.left_out(hardened) if isinstance(wear, Wear) else "",
        "unprotected": _unprotected(hardened, wear),
        "horizon": context.horizon,
        "layers": list(context.layers),
        "task": str(settled),
        "labelled": split.test.labels is not None,
        "training_rows": len(split.training),
        "scored_rows": len(split.test),
        "chose_on_scored_rows": shares_rows and chooses,
        "runs": len(after.runs),
        "seed": seed,
    }
    one_chip = context.wear if isinstance(context.wear, Schedule) else None
    return Hardening(hardened, recipe, before, after, scorer.name, one_chip, tried, settings)


def _unprotected(model: nn.Module, wear: Wear | Schedule) -> list[str]:
    """The tensors that can fail and have neither a code nor a guard, in a model where others do."""
    if not (protected := {id(store.words) for store in stores_of(model)}):
        return []
    struck = {group.name for group in wear.groups(model)} if isinstance(wear, Wear) else set(wear.names)
    sites = (site for site in stored(sites_of(model)) if site.kind != "check")
    return [site.name for site in sites if id(site.tensor) not in protected and struck & set(site.names)]


def _with_class_weights(task: Task, model: nn.Module, rows: Examples, scored: Examples, seed: int) -> Task:
    """A few scored rows may hold too little of a rare class to show that the classes must weigh alike."""
    if len(scored) >= min(len(rows), MOST_SCORED) or task.has_metric:
        return task
    return scorer_for(model, task, rows.hold_out(1, MOST_SCORED, seed)[1]).task


def _model_scores(model: nn.Module, scorer: Scorer, clean: RunScores, damaged: RunScores) -> ModelScores:
    return ModelScores(scorer.estimate(*clean), scorer.estimate(*damaged), storage_bytes(model), damaged.runs)
