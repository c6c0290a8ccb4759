"""What a lifetime's figures rest on, in words."""

from collections.abc import Iterator, Mapping

from outlast.faults.wording import wear_in_words
from outlast.healing.rewriting import Reload, Rewriting, Vote
from outlast.life.intervals import DEFAULT_REPAIRS
from outlast.life.lives import Conditions, Lives


def assumptions(strategies: Mapping[str, Lives], settings: Conditions, checkpoints: int) -> list[str]:
    """A sentence or two for each."""
    unseen = "no member was trained on" if settings.trained_here else "should be new to the members too"
    everyone = strategies.values()
    is_rewritten = any(each.rewrite_every for each in everyone)
    dips = (
        ", and before each reload or vote that follows a failure. One dip ends a life, even if it is repaired"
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
        "The judge, the arithmetic and all that a repair keeps (anchors, an optimiser, a clean copy) do not "
        "fail. Working weights can be rewritten, also beyond their healthy range.",
        "Storage counts weights, buffers, check bits and all that a repair keeps. Compute counts forward "
        "passes of one network for each input, and a backward pass as two; guards, detectors, decoding and "
        "rewriting are left out.",
    ]
    learners = [each.strategy for each in everyone if not isinstance(each.strategy.repair, Rewriting | None)]
    if sizes := [each.batch_size for each in learners]:
        found.append(f"Feedback has at most {settings.horizon // min(sizes):,} steps in which to learn.")
    if settings.hours:
        found.append(
            f"The {settings.horizon:,} inputs stand for the whole mission of {settings.hours:,g} hours."
        )
    if settings.networks == 1 and any(not each.strategy.copies and each.members > 1 for each in everyone):
        found.append("One network was given, so clusters are made of copies of it.")
    upkeep = {name: _upkeep(each, settings) for name, each in strategies.items()}
    found += [f"{name} {', and '.join(parts)}." for name, parts in upkeep.items() if parts]
    if settings.interval_was_chosen:
        found.append(interval_note(settings))
    if any(each.strategy.teacher for each in everyone):
        found.append("A teacher has the stream's true labels, which no other strategy sees.")
    return found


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
    if isinstance(lives.strategy.repair, Vote):
        parts.append(f"has its copies rewritten by majority {rewrites(lives, settings)}")
    if lives.listens:
        parts.append("discards the answers that had an alarm")
    return parts
