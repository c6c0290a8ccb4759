"""`Lanes`, a Numba type for a SIMD vector of float32, which compiled code treats as a number.

The lanes hold either one unit of several `runs`, or `span` consecutive units of one run. The same source
serves both: in the first case `span` is 1, and the operations across units compile to nothing. LLVM turns
the vectors into whatever SIMD the processor has.
"""

# Numba's extension API and llvmlite have next to no annotations.
# mypy: disable-error-code="import-untyped, no-untyped-call, type-var, untyped-decorator"

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, models, register_jitable, register_model, type_callable

# For the kernel's helpers. Nothing in them allocates, so they can do without reference counts.
inlined = register_jitable(forceinline=True, error_model="numpy", _nrt=False)

INT = ir.IntType(32)


class Lanes(types.Type):
    """The type of `runs * span` numbers side by side. A scalar beside it stands for itself in every lane."""

    def __init__(self, runs: int, span: int) -> None:
        self.runs, self.span, self.width = runs, span, runs * span
        super().__init__(f"Lanes{runs}x{span}")

    def unify(self, context: Any, other: Any) -> Lanes | None:
        return self if isinstance(other, types.Number) else None

    def floats(self) -> Any:
        """The LLVM type."""
        return ir.VectorType(ir.FloatType(), self.width)

    def integers(self, values: list[int]) -> Any:
        """An LLVM constant with an integer in each lane."""
        return ir.VectorType(INT, self.width)(values)

    def spread(self, builder: Any, scalar: Any) -> Any:
        """An LLVM scalar in every lane."""
        first = builder.insert_element(ir.VectorType(scalar.type, self.width)(None), scalar, INT(0))
        return builder.shuffle_vector(first, first, self.integers([0] * self.width))


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.floats())


@lower_cast(types.Number, Lanes)
def _from_scalar(context: Any, builder: Any, source: Any, lanes: Lanes, value: Any) -> Any:
    return lanes.spread(builder, context.cast(builder, value, source, types.float32))


def _operation(arity: int, name: Any = None, result: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, lanes, *operands)` callable from compiled code, as itself or as operator `name`."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(a: Any, b: Any = None, c: Any = None, d: Any = None) -> Any:
            lanes = next((kind for kind in (a, b, c, d) if isinstance(kind, Lanes)), None)
            return lanes and (result or lanes)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            lanes = next(kind for kind in signature.args if isinstance(kind, Lanes))
            pairs = zip(values, signature.args, strict=True)
            return emit(builder, lanes, *(context.cast(builder, *pair, lanes) for pair in pairs))

        type_callable(name or emit)(lambda _: typer)
        for first in range(arity):
            kinds = [*[types.Number] * first, Lanes, *[types.Any] * (arity - first - 1)]
            lower_builtin(name or emit, *kinds)(lower)
        return emit

    return define


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, _, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _operation(2, getattr(operator, _prefix + _name))(_arithmetic(_instruction))


@_operation(4)
def if_less(builder: Any, _: Lanes, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `a < b`. A NaN is never less."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_operation(2, result=types.boolean)
def all_less(builder: Any, lanes: Lanes, a: Any, b: Any) -> Any:
    """Whether `a < b` in every lane."""
    bits = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(lanes.width))
    return builder.icmp_unsigned("==", bits, bits.type(-1))


@_operation(1)
def sqrt(builder: Any, lanes: Lanes, value: Any) -> Any:
    """The square root."""
    kind = ir.FunctionType(value.type, [value.type])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{lanes.width}f32")
    return builder.call(function, [value])


@_operation(1)
def as_exponent(builder: Any, lanes: Lanes, value: Any) -> Any:
    """The float whose exponent field is the lowest bits of `value`."""
    shift = lanes.integers([23] * lanes.width)
    return builder.bitcast(builder.shl(builder.bitcast(value, shift.type), shift), value.type)


def _across_units(builder: Any, lanes: Lanes, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for level in range(lanes.span.bit_length() - 1):
        partners = lanes.integers([lane ^ (1 << level) for lane in range(lanes.width)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
    return value


@_operation(1)
def sum_of_units(builder: Any, lanes: Lanes, value: Any) -> Any:
    """In every lane, the sum over the units that the lanes hold."""
    return _across_units(builder, lanes, value, builder.fadd)


@_operation(1)
def max_of_units(builder: Any, lanes: Lanes, value: Any) -> Any:
    """In every lane, the largest of the units that the lanes hold."""
    return _across_units(builder, lanes, value, lambda a, b: if_less(builder, lanes, a, b, b, a))


def first_units(value: Any, count: Any, rest: Any) -> Any:
    """`value` in the first `count` units that the lanes hold, and `rest` in the others."""


type_callable(first_units)(lambda _: lambda value, count, rest: value if isinstance(value, Lanes) else None)


@lower_builtin(first_units, Lanes, types.Integer, types.Any)
def _lower_first_units(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes, count = signature.args[0], builder.trunc(values[1], INT)
    if lanes.span == 1:
        within = builder.icmp_signed(">", values[1], values[1].type(0))
    else:
        within = builder.icmp_signed(">", lanes.spread(builder, count), lanes.integers([*range(lanes.span)]))
    return builder.select(within, values[0], context.cast(builder, values[2], signature.args[2], lanes))
