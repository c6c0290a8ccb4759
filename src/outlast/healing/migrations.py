"""Healers that were saved in earlier formats."""

from typing import Any

import torch
from torch import Tensor

from outlast.faults.words import peak
from outlast.healing.polyak import WILD


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Today's state, from that of any format."""
    if "habits" in saved:
        saved = _from_format_1(saved)
    if saved["repair"] == "Anchored":
        for weight, own in zip(_learning(saved), saved["state"]["optimiser"]["tensors"], strict=True):
            if weight.ndim > 1 and "reach" not in own:
                # Up to format 2 a weight could leave the healthy range, and the others now count on it.
                tame = weight.where(weight.abs() <= own["limit"], 0)
                own["reach"] = weight.new_full((1,), max(own["limit"] / WILD, peak(tame)))
    return saved


def _learning(saved: dict[str, Any]) -> list[Tensor]:
    return [saved["weights"][name] for name in saved["learning"]]


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    habits, feedback = old["habits"], old["feedback"]
    kept = {key: old[key] for key in ("weights", "protections", "judge", "learning") if key in old}
    common = kept | {"task": _task(habits), "axes": habits["axes"], "work": feedback["work"], "labels": None}
    if old["anchors"] is None:
        return common | {
            "repair": f"Consensus(rule={old['rule']})",
            "state": {"optimiser": feedback["optimiser"]},
        }
    answers = old["anchors"]["answers"]
    rounds, inputs, rest, due = feedback["clock"]
    state = {
        "anchors": old["anchors"] | {"answers": answers[:, 0] if habits["flat"] else answers},
        "limits": {"": WILD * peak(answers)},
        "optimiser": _optimiser(feedback["optimiser"], _learning(old)),
        "clock": {"rounds": rounds, "inputs": inputs, "rest": tuple(rest), "due": tuple(due)},
    }
    return common | {"repair": "Anchored", "state": state}


def _task(habits: dict[str, Any]) -> dict[str, Any]:
    meaning, variances = habits["meaning"], habits.get("variances")
    if meaning == "values":
        units = (
            -variances.ndim if variances is not None and variances.ndim and not habits["flat"] else "shared"
        )
        return {"name": "regression", "settings": {"units": units}}
    name = "multilabel" if meaning.startswith("multilabel") else "classification"
    return {"name": name, "settings": {"probabilities": meaning.endswith("probabilities")}}


def _optimiser(states: list[dict[str, Any]], weights: list[Tensor]) -> dict[str, Any]:
    """Tensors were joined in groups under the first one's state, with one scale to each."""
    tensors: list[dict[str, Any]] = []
    for group in filter(None, states):
        members = weights[len(tensors) :][: len(group["limits"])]
        means, powers = (
            group[key].flatten().split([each.numel() for each in members]) for key in ("mean", "power")
        )
        for scale, limit, mean, power in zip(
            group["scales"].flatten(), group["limits"], means, powers, strict=True
        ):
            scales = {"rows": scale.new_ones(1, 1, 1), "columns": scale.view(1, 1, 1)}
            tensors.append(scales | {"limit": limit, "mean": mean * scale, "power": power * scale**2})
    return {name: torch.flatten(states[0][name]) for name in ("error", "slope", "steps")} | {
        "tensors": tensors
    }
