"""What a lifetime's figures rest on, in words."""

import itertools
from collections.abc import Iterator, Mapping

from outlast.errors import listing
from outlast.faults.wording import wear_in_words
from outlast.healing.anchored import Anchored
from outlast.healing.consensus import Consensus
from outlast.healing.frugal import Frugal
from outlast.healing.readback import Recompensate
from outlast.healing.rewriting import Reload, Rewriting, Vote
from outlast.life.intervals import DEFAULT_REPAIRS
from outlast.life.lives import Conditions, Lives


def assumptions(strategies: Mapping[str, Lives], settings: Conditions, checkpoints: int) -> list[str]:
    """A sentence or two for each."""
    unseen = "no member was trained on" if settings.trained_here else "should be new to the members too"
    everyone = strategies.values()
    is_rewritten = any(each.rewrite_every for each in everyone)
    dips = (
        ", and before each rewrite that follows a failure. One dip ends a life, even if it is repaired"
        if is_rewritten
        else ", so a dip between two of them goes unseen"
    )
    found = [
        *_failures(settings),
        "Every member of every strategy fails independently, at the same rate per component.",
        f"The task is {settings.task}. The reference is the first network, undamaged and in evaluation mode. "
        f"Its {settings.score} is "
        f"taken on {settings.test_rows:,} rows that nothing healed on or was hardened on, and that {unseen}.",
        f"The stream is {settings.stream_rows:,} other rows, repeated for {settings.horizon:,} inputs.",
        f"Life is the median of {settings.runs} runs, which share their trained members and differ in their "
        f"failures. Scores are taken at {checkpoints} checkpoints{dips}.",
        "Intervals cover the failures and the choice of test rows, for these trained members.",
        "The judge, the arithmetic and its working memory do not fail. Nor does safe memory: all that a "
        "repair keeps, such as anchors, an optimiser or a clean copy. Writes take no time and cause no wear.",
        "Storage counts weights, buffers, check bits, spares and safe memory. Compute counts forward passes "
        "of one network for each input, and a backward pass as two; guards, detectors, decoding and solving "
        "are left out. Writes are those to each stored number until the end of life, on average.",
    ]
    if settings.failed_before:
        found.append(
            f"Every member and spare has the chip's {settings.failed_before:,} failures from the start."
        )
    if sizes := [each.strategy.batch_size for each in everyone if each.strategy.learns]:
        found.append(f"Feedback has at most {settings.horizon // min(sizes):,} steps in which to learn.")
    if settings.hours:
        found.append(
            f"The {settings.horizon:,} inputs stand for the whole mission of {settings.hours:,g} hours."
        )
    if settings.networks == 1 and any(not each.strategy.copies and each.members > 1 for each in everyone):
        found.append("One network was given, so clusters are made of copies of it.")
    upkeep = {name: _upkeep(each, settings) for name, each in strategies.items()}
    found += [f"{name} {', and '.join(parts)}." for name, parts in upkeep.items() if parts]
    alike = itertools.groupby(sorted(everyone, key=presumed), presumed)
    found += [
        f"For {listing(each.name for each in group)}, it is assumed {'; '.join(needs)}."
        for needs, group in alike
        if needs
    ]
    if settings.interval_was_chosen:
        found.append(interval_note(settings))
    if any(each.strategy.teacher for each in everyone):
        found.append("A teacher has the stream's true labels, which no other strategy sees.")
    return found


def presumed(lives: Lives) -> list[str]:
    """What must be true of the hardware, for a strategy to last as it did."""
    strategy, repair = lives.strategy, lives.strategy.repair
    bounds = "within" if isinstance(repair, Anchored | Rewriting | None) else "also beyond"
    is_fine = isinstance(repair, Anchored) and not isinstance(repair, Frugal)
    clauses = {
        "that its safe memory never fails": lives.safe_bytes,
        f"that weights can be rewritten in service, {bounds} their healthy range": repair
        or lives.scrub_every,
        "that float weights take steps of any size": is_fine,
        "that the device can run a backward pass": isinstance(repair, Anchored | Consensus),
        "that writing and reading back finds every stuck cell": isinstance(repair, Recompensate),
        "that a failed cell is found at once, and any sound spare can take its place": strategy.spare_cells
        != 0,
        "that a spare does not wear while it is off, and takes over just as the score falls too far": (
            strategy.cold_spares != 0
        ),
    }
    return [clause for clause, holds in clauses.items() if holds]


def rewrites(lives: Lives, settings: Conditions) -> str:
    """When a strategy reloads or votes."""
    occasions = [settings.interval(lives.rewrite_every)] if lives.rewrite_every else []
    return " and ".join([*occasions, *["straight after an alarm"] * lives.listens])


def interval_note(settings: Conditions) -> str:
    """Where an interval came from that the user did not give."""
    remedy = "pass `every`, in hours" if settings.hours else "give the strategy your own"
    return f"No interval was given, so {DEFAULT_REPAIRS} repairs are spread over the service: {remedy}."


def _failures(settings: Conditions) -> Iterator[str]:
    if (upsets := settings.upsets) is None:
        yield wear_in_words(settings.wear)
        return
    yield f"All memory suffers {upsets}. The rate is constant, with no solar storm and no lasting damage."
    if upsets.source:
        yield f"The source of that rate: {upsets.source}"
    if upsets.per_inference:
        yield "A flip in activations spoils one answer and ends no life, so those are left out here."


def _upkeep(lives: Lives, settings: Conditions) -> list[str]:
    parts = [f"has the hardening {lives.hardened_by}"] if lives.strategy.hardening else []
    if lives.scrub_every:
        parts.append(f"is scrubbed {settings.interval(lives.scrub_every)}")
    if isinstance(lives.strategy.repair, Reload):
        parts.append(f"is reloaded from a clean copy {rewrites(lives, settings)}")
    if isinstance(lives.strategy.repair, Recompensate):
        parts.append(f"is read back and compensated {rewrites(lives, settings)}")
    if isinstance(lives.strategy.repair, Vote):
        parts.append(f"has its copies rewritten by majority {rewrites(lives, settings)}")
    if lives.listens:
        parts.append("discards the answers that had an alarm")
    return parts
