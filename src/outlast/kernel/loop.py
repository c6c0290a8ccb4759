"""The entry points to compile: presenting patterns to a block of runs, and shuffling."""

import hashlib
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numba import njit

from outlast.kernel.arithmetic import backward, descend, forward, limit_gradient, logistic, softmax
from outlast.kernel.judging import judge, sharpen
from outlast.kernel.lanes import inlined
from outlast.kernel.plan import CLEAN, GAINS, SHOWN, VELOCITY, WEIGHTS
from outlast.kernel.pointers import GATHERED, address, gather, singly
from outlast.kernel.settings import BINARY_CROSS_ENTROPY, CROSS_ENTROPY, SHARPENED, WEIGHTED

_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "_nrt": False}

# Pointers to one member's numbers, and to what the judge works on.
_Net = namedtuple("_Net", "weights gains reach velocity values slopes deltas")
_Panel = namedtuple("_Panel", "members count stride outputs verdict voting shares straying standing")

_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)  # Knuth's MMIX.
_GOLDEN, _MIX_1, _MIX_2 = (np.uint64(k) for k in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@cache
def compiled(function: Callable[..., None], *form: object) -> Any:
    """An entry point's machine code. `form` must tell apart the types of arguments that it is used with.

    Numba's cache watches a function's own file alone, and processes that add to one entry at once can mix up
    their code. So each form is cached under a name of its own, which covers all the kernel's files.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ += "_" + hashlib.sha256(sources + repr(form).encode()).hexdigest()[:12]
    return njit(**_OPTIONS)(twin)


@inlined
def _stream(seed: Any, number: int) -> Any:
    """The state that starts a seed's `number`th random stream, by SplitMix64."""
    state = seed + np.uint64(number + 1) * _GOLDEN
    state = (state ^ (state >> np.uint64(30))) * _MIX_1
    state = (state ^ (state >> np.uint64(27))) * _MIX_2
    return state ^ (state >> np.uint64(31))


@inlined
def _below(state: Any, bound: int) -> Any:
    """The next state, and a uniform whole number under `bound`."""
    return state * _MULTIPLIER + _INCREMENT, ((state >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32)


def shuffle(seeds: Any, firsts: Any, first_epoch: int, rows: Any, states: Any) -> None:
    """Fill each `rows[epoch, :, run]` with the row numbers from `firsts[run]` on, in a random order."""
    for epoch in range(len(rows)):
        order = rows[epoch]
        for run in range(len(seeds)):
            states[run] = _stream(seeds[run], first_epoch + epoch)
        for row in range(len(order)):
            for run in range(len(seeds)):
                states[run], place = _below(states[run], row + 1)
                order[row, run] = order[place, run]
                order[place, run] = firsts[run] + row


@inlined
def _strike(state: Any, hit: Any) -> None:
    """Put a permanent failure in force. `CLEAN` is what the weight would be, as of when it read `SHOWN`."""
    place, gain = hit.place, state[GAINS, hit.place]
    if hit.on_weight and gain != 0:
        state[CLEAN, place] += (state[WEIGHTS, place] - state[SHOWN, place]) / gain
    if hit.gain == 0:
        state[WEIGHTS, place] = hit.offset
    elif gain != 0 or not hit.on_weight:
        state[WEIGHTS, place] = hit.gain * state[WEIGHTS, place] + hit.offset
    state[GAINS, place] = gain * hit.gain
    state[SHOWN, place] = state[WEIGHTS, place]


@inlined
def _strike_afresh(state: Any, fresh: Any, width: int, time: int) -> None:
    """Fail new cells in each lane, for one step. `SHOWN` marks them and `CLEAN` keeps their weights."""
    for lane in range(len(fresh.seeds)):
        random = _stream(~fresh.seeds[lane], time)
        for slot in range(fresh.chosen.shape[1]):
            place = -1
            while place < 0 or state[SHOWN, place] != 0:
                random, pick = _below(random, len(fresh.cells))
                place = fresh.cells[pick] * width + lane
            random, kind = _below(random, len(fresh.gains))
            fresh.chosen[lane, slot] = place
            state[CLEAN, place], state[SHOWN, place] = state[WEIGHTS, place], 1
            state[WEIGHTS, place] = fresh.gains[kind] * state[WEIGHTS, place] + fresh.offsets[kind]
            state[GAINS, place] = fresh.gains[kind]


@inlined
def _mend(state: Any, fresh: Any) -> None:
    for lane in range(len(fresh.seeds)):
        for slot in range(fresh.chosen.shape[1]):
            place = fresh.chosen[lane, slot]
            state[WEIGHTS, place], state[CLEAN, place], state[SHOWN, place] = state[CLEAN, place], 0, 0


@inlined
def _restore_gains(state: Any, fresh: Any) -> None:
    for lane in range(len(fresh.seeds)):
        for slot in range(fresh.chosen.shape[1]):
            state[GAINS, fresh.chosen[lane, slot]] = 1


@inlined
def _member(first: Any, member: int, settings: Any) -> Any:
    cell, unit = member * settings.cells, member * settings.units
    weights = first.weights + cell, first.gains + cell, first.reach + cell, first.velocity + cell
    return _Net(*weights, first.values + unit, first.slopes + unit, first.deltas + unit)


@inlined
def _answer(layers: Any, first: Any, pattern: Any, settings: Any) -> None:
    top = layers[len(layers) - 1]
    for member in range(settings.members):
        net = _member(first, member, settings)
        forward(layers, net, pattern, settings.nodes_fail)
        if settings.loss == CROSS_ENTROPY:
            softmax(net.values + top.unit, top.units)
        elif settings.loss == BINARY_CROSS_ENTROPY:
            logistic(net.values + top.unit, top.units)


@inlined
def _find_gradients(layers: Any, first: Any, pattern: Any, settings: Any, wanted: Any, rate: Any) -> None:
    cap = min(settings.max_norm, settings.max_step / rate)
    capped = cap < np.inf
    for member in range(settings.members):
        net = _member(first, member, settings)
        backward(layers, net, wanted)
        if capped or settings.weights_fail or settings.nodes_fail or settings.members > 1:
            limit_gradient(layers, net, pattern, cap, capped and settings.weights_fail)


@inlined
def _record(panel: Any, out: Any) -> None:
    for k in range(panel.count):
        out[k] = panel.verdict[k]
        for member in range(panel.members):
            out[(member + 1) * panel.count + k] = panel.outputs[member * panel.stride + k]


@inlined
def _first_member(settings: Any, block: Any) -> Any:
    state, values = address(block.state, block.lanes), address(block.activity, block.lanes)
    plane, units = settings.members * settings.cells, settings.members * settings.units
    return _Net(
        weights=state + WEIGHTS * plane,
        gains=state + GAINS * plane,
        reach=address(block.reach, block.lanes),
        velocity=state + VELOCITY * plane,
        values=values,
        slopes=values + units,
        deltas=values + 2 * units,
    )


@inlined
def _panel(top: Any, first: Any, settings: Any, block: Any, records: Any) -> Any:
    members = settings.members
    straying, votes = singly(address(records, block.lanes)), singly(address(block.votes, block.lanes))
    return _Panel(
        members=members,
        count=top.units,
        stride=settings.units,
        outputs=singly(first.values + top.unit),
        verdict=singly(address(block.verdict, block.lanes)),
        voting=votes,
        shares=votes + members,
        straying=straying,
        standing=straying + members,
    )


@inlined
def _pattern(table: Any, rows: Any, lanes: Any, room: Any) -> Any:
    """Each run's row of the table. Those of several runs are brought together in `room`."""
    if len(lanes[0]) == 1:
        return address(table, lanes) + rows[0] * table.shape[1]
    for column in range(0, table.shape[1], GATHERED):
        gather(table, rows, column, room + column)
    return room


def present(layers: Any, settings: Any, block: Any, stretch: Any, records: Any, fresh: Any) -> None:  # noqa: C901
    """Take a block of runs through a stretch of time or, given room for answers, only note those.

    The judge's `records` and the `fresh` failures may be None, and then their code is not compiled.
    """
    first = _first_member(settings, block)
    verdict, room = address(block.verdict, block.lanes), address(block.pattern, block.lanes)
    width, steps, struck = len(block.lanes[0]), len(stretch.rows), 0
    serving = len(stretch.answers) > 0
    for step in range(steps + 1):
        time = stretch.start + step
        while struck < len(stretch.hits) and stretch.hits[struck].time <= time:
            _strike(block.state, stretch.hits[struck])
            struck += 1
        if step == steps:
            break
        taught = stretch.taught[step]
        learns = settings.learns and (taught or settings.feedback > 0)
        judges = serving or settings.judge >= WEIGHTED or (learns and not taught)
        if not (learns or judges):
            continue

        pattern = _pattern(stretch.table, stretch.rows[step], block.lanes, room)
        if fresh is not None and learns:
            _strike_afresh(block.state, fresh, width, time)
        _answer(layers, first, pattern, settings)
        if records is not None and judges:
            panel = _panel(layers[len(layers) - 1], first, settings, block, records)
            judge(settings.judge, panel, not serving)
            if serving:
                _record(panel, singly(address(stretch.answers[step], block.lanes)))
            elif not taught and settings.feedback == SHARPENED:
                sharpen(panel)
        if not learns:
            continue

        rate = np.float32(settings.learning_rate * max(1 - settings.annealing * time, 0.0))
        wanted = pattern + layers[0].fan if taught else verdict
        _find_gradients(layers, first, pattern, settings, wanted, rate)
        if fresh is not None:
            _mend(block.state, fresh)
        for member in range(settings.members):
            net = _member(first, member, settings)
            descend(layers, net, pattern, rate, settings)
        if fresh is not None:
            _restore_gains(block.state, fresh)
