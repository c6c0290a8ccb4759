"""Faults and their rates in plain words, for reports."""

from collections.abc import Iterable

from outlast.errors import listing
from outlast.faults import kinds
from outlast.faults.patterns import Block, Burst
from outlast.faults.timing import FIT, Exactly, Poisson, Timing, Weibull
from outlast.faults.wear import Wear


def wear_in_words(wear: Wear) -> str:
    """Where it strikes, with what, and how often, as a sentence."""
    matching = f" matching {listing(wear.match)}" if wear.match else ""
    sparing = f" except {listing(wear.exclude)}" if wear.exclude else ""
    rate = f" {_timing(wear.when)}" if wear.when else ""
    where = f"{' and '.join(wear.on)}{matching}{sparing}"
    return f"Faults strike the {where}, and each is {fault_in_words(wear.fault)}.{rate}"


def fault_in_words(fault: kinds.Fault) -> str:
    """One event, as a noun with its article."""
    match fault:
        case kinds.Mixture():
            return " or ".join(f"{fault_in_words(each)} ({_percent(share)})" for each, share in fault.shares)
        case Burst():
            sizes = " or ".join(f"{size} ({_percent(share)})" for size, share in fault.sizes)
            layout = f"interleaved {fault.interleave} ways" if fault.interleave > 1 else "not interleaved"
            return f"a burst of {sizes} adjacent bits, each {fault_in_words(fault.fault)}, in words {layout}"
        case Block():
            rows, columns = ("all" if span is None else span for span in fault.shape)
            depth = "" if fault.bits is None else f" by {fault.bits} bits"
            chance = "" if fault.share == 1 else f", with a chance of {_percent(fault.share)},"
            cell = fault_in_words(fault.fault)
            return f"a block of {rows} rows by {columns} columns{depth}, where each cell is{chance} {cell}"
    return _single(fault)


def _single(fault: kinds.Fault) -> str:
    match fault:
        case kinds.Dead():
            return "a number stuck at 0"
        case kinds.Stuck(value):
            return f"a number stuck at {value:g}"
        case kinds.Saturated(sign):
            signs = {None: "plus or minus", 1: "plus", -1: "minus"}
            return f"a number stuck at {signs[sign]} its tensor's largest magnitude"
        case kinds.Weakened(degree):
            degrees = degree if isinstance(degree, Iterable) else [degree]
            return f"a number weakened by {' to '.join(map(_percent, degrees))}"
        case kinds.Noise(std):
            return f"a number moved by normal noise of {_percent(std)} of its tensor's largest magnitude"
        case kinds.Drift(exponent, spread, timescale):
            return f"a number fading with exponent {exponent:g} ± {spread:g} from age {timescale:g}"
        case kinds.BitFlip(bits):
            return f"a flipped bit{_among(bits)}"
        case kinds.StuckBit(value, bits):
            return f"a bit stuck at {'0 or 1' if value is None else value}{_among(bits)}"
    return f"one of the kind {getattr(fault, 'name', type(fault).__name__)}"


def _timing(when: Timing) -> str:
    match when:
        case Exactly(count):
            failing = f"{_percent(when.fraction or 0)} of the" if count is None else f"{count:,}"
            return f"Exactly {failing} components fail, at random times."
        case Poisson(rate):
            return f"They come at random, {rate:.3g} for each input{' and component' * when.per_component}."
        case FIT(rate, hours):
            return f"Each component has {rate:.4g} of them in 10⁹ hours, over {hours:,g} hours."
        case Weibull(scale, shape):
            return f"Each component has a Weibull life of scale {scale:,g} inputs and shape {shape:g}."
    return f"They are timed by {type(when).__name__}."


def _among(bits: Iterable[int] | None) -> str:
    return "" if bits is None else f" (at position {listing(bits, 64)})"


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
