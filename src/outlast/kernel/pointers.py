"""Pointers through which compiled code reads and writes `Lanes`. Nothing here checks bounds."""

# mypy: disable-error-code="import-untyped, no-untyped-call, untyped-decorator"

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from outlast.kernel.lanes import INT, Lanes

GATHERED = 8


class Pointer(types.Type):
    """Offsets count units. `p[k]` holds the units from k on or, if the pointer is `single`, unit k alone."""

    def __init__(self, lanes: Lanes, single: bool = False) -> None:
        self.lanes, self.single = lanes, single and lanes.span > 1
        super().__init__(f"{lanes}{'.single' * self.single}*")

    def at(self, builder: Any, pointer: Any, offset: Any) -> Any:
        """The LLVM pointer that lies `offset` units further on."""
        return builder.gep(pointer, [builder.mul(offset, offset.type(self.lanes.runs))], inbounds=True)


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, ir.FloatType().as_pointer())


def _builtin(typer: Callable[..., Any], *kinds: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a lowering callable from compiled code, as itself or as operator `name`. `typer` types it."""

    def define(lower: Callable[..., Any]) -> Any:
        type_callable(name or lower)(lambda _: typer)
        lower_builtin(name or lower, *kinds)(lower)
        return lower

    return define


def _load(builder: Any, lanes: Lanes, place: Any) -> Any:
    # The loops of a small network are so short that LLVM's unrolling of them costs more than it saves.
    builder.function.attributes.add("optsize")
    return builder.load(builder.bitcast(place, lanes.floats().as_pointer()), align=4)


def _store(builder: Any, value: Any, place: Any) -> None:
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=4)


@_builtin(lambda array, lanes: Pointer(Lanes(len(lanes[0]), len(lanes[1]))), types.Array, types.BaseTuple)
def address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`address(array, lanes)` points to an array. The lengths of the two `lanes` are runs and span."""
    return context.make_array(signature.args[0])(context, builder, values[0]).data


@_builtin(lambda pointer: Pointer(pointer.lanes, single=True), Pointer)
def singly(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`singly(p)` is the pointer that reads one unit at a time."""
    return values[0]


@_builtin(lambda pointer: types.intp, Pointer)
def span(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`span(p)` is the constant number of units in a vector."""
    return context.get_constant(types.intp, signature.args[0].lanes.span)


@_builtin(lambda p, k: p if isinstance(p, Pointer) else None, Pointer, types.Integer, name=operator.add)
def _add(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return signature.args[0].at(builder, *values)


@_builtin(
    lambda p, k: p.lanes if isinstance(p, Pointer) else None, Pointer, types.Integer, name=operator.getitem
)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    place = pointer.at(builder, *values)
    if pointer.single:
        return pointer.lanes.spread(builder, builder.load(place))
    return _load(builder, pointer.lanes, place)


@_builtin(
    lambda p, k, value: types.none if isinstance(p, Pointer) else None,
    *(Pointer, types.Integer, types.Any),
    name=operator.setitem,
)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], pointer.lanes)
    value = builder.extract_element(value, INT(0)) if pointer.single else value
    _store(builder, value, pointer.at(builder, *values[:2]))
    return context.get_dummy_value()


@_builtin(lambda table, rows, column, out: types.none, types.Array, types.Array, types.Integer, Pointer)
def gather(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`gather(table, rows, column, out)` sets `out[k]` to `table[rows[run], column + k]`.

    It does so for every k under `GATHERED`. Runs beyond the end of `rows` take its last entry.
    """
    table, rows = (context.make_array(signature.args[k])(context, builder, values[k]) for k in (0, 1))
    pointer, column, out = signature.args[3], values[2], values[3]
    runs, integer, piece = pointer.lanes.runs, column.type, Lanes(GATHERED, 1)
    stride, last = builder.extract_value(table.shape, 1), builder.sub(rows.nitems, integer(1))
    first, vectors = builder.gep(table.data, [column]), []
    for run in map(integer, range(runs)):
        place = builder.select(builder.icmp_signed("<", run, last), run, last)
        row = builder.sext(builder.load(builder.gep(rows.data, [place])), integer)
        vectors.append(_load(builder, piece, builder.gep(first, [builder.mul(row, stride)])))
    while len(vectors) > GATHERED:
        both = [*range(2 * vectors[0].type.count)]
        vectors = [_shuffled(builder, *pair, both) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    # Each riffle of all the numbers rotates the bits of their places by one, so this many transpose them.
    riffles = [[base + k // 2 + runs * (k % 2) for k in range(runs)] for base in (0, runs // 2)]
    for _ in range(runs.bit_length() - 1):
        pairs = zip(vectors[: GATHERED // 2], vectors[GATHERED // 2 :], strict=True)
        vectors = [_shuffled(builder, *pair, places) for pair in pairs for places in riffles]
    for k, vector in enumerate(vectors):
        _store(builder, vector, pointer.at(builder, out, integer(k)))
    return context.get_dummy_value()


def _shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(places))(places))
