"""Choosing among strategies, and saying so in words."""

from collections.abc import Iterator, Mapping, Sequence

from rich.filesize import decimal

from outlast.healing.anchored import Anchored
from outlast.healing.rewriting import Rewriting
from outlast.life.assumptions import interval_note, presumed, rewrites
from outlast.life.lives import Conditions, Lives

_NEAR_ENOUGH, _SAME_SCORE = 0.95, 0.005


def merit(lives: Lives, everyone: Sequence[Lives]) -> tuple[bool, float, int]:
    """What strategies rank by: that no product survives more, then the median time, then survivors."""
    is_outlived = any(lives.survives_less(other) for other in everyone if not other.strategy.teacher)
    return not is_outlived, lives.time.value, lives.survivors


def does_as_well(lives: Lives, best: Lives) -> bool:
    """Whether it survives no less, and the median life is within a twentieth."""
    return not lives.survives_less(best) and lives.time.value >= _NEAR_ENOUGH * best.time.value


def recommended(lives: Sequence[Lives]) -> Lives | None:
    """Among those that do as well as the best: the least storage, then the best score, then least compute."""
    products = [each for each in lives if not each.strategy.teacher]
    products.sort(key=lambda each: merit(each, lives), reverse=True)
    good = [each for each in products if does_as_well(each, products[0])]
    small = [each for each in good if each.storage_bytes == min(other.storage_bytes for other in good)]
    best_score = max((each.healthy_score for each in small), default=0)
    accurate = (each for each in small if each.healthy_score >= best_score - _SAME_SCORE)
    return min(accurate, key=_cost, default=None)


def is_efficient(lives: Lives, everyone: Sequence[Lives]) -> bool:
    """Whether no other product lasts as long for no more storage and no more compute."""
    own = merit(lives, everyone)
    return not lives.strategy.teacher and not any(
        (theirs := merit(other, everyone)) >= own
        and other.storage_bytes <= lives.storage_bytes
        and other.compute <= lives.compute
        and (theirs, _cost(other)) != (own, _cost(lives))
        for other in everyone
        if not other.strategy.teacher
    )


def ratio_text(lives: Lives, other: Lives) -> str:
    """One life over another with its interval, marked where censoring makes it a bound."""
    if lives is other:
        return "1.0"
    if (lives.outlived_horizon and other.outlived_horizon) or not other.life.value:
        return "unknown"
    return f"{'≥ ' * lives.outlived_horizon}{'≤ ' * other.outlived_horizon}{lives.ratio_to(other):.1f}"


def count_text(count: float) -> str:
    """A number of writes."""
    return f"{count:,.0f}" if count >= 10 else f"{count:.2g}"


def conclusion(strategies: Mapping[str, Lives], settings: Conditions) -> str:
    """Which strategy to use, what it buys, and under what wear."""
    everyone, sentences = list(strategies.values()), []
    if settings.constant >= settings.reference - settings.drop:
        sentences.append(
            f"These lives say little: an answer that ignores the input scores {settings.constant:#.3g}, and "
            "would count as working. Use a better model or a smaller drop."
        )
    allowed = [each for each in everyone if each.keeps(settings)]
    if choice := recommended(allowed):
        opening = f"Use {choice.name}. It" if len(everyone) > 1 else choice.name
        sentences.append(f"{opening} {_lasts(choice, settings)}{_against(choice, strategies.get('tmr'))}.")
        sentences.append(
            f"It scores {choice.healthy_score:#.3g} when new, and needs {_costs(choice)}, at "
            f"{choice.compute:.1f} times the compute of one network."
        )
        if needs := presumed(choice):
            sentences.append(f"It assumes {'; '.join(needs)}.")
        sentences += _in_service(choice, settings)
        sentences += _alternatives(choice, allowed, settings)
    sentences += _beyond_the_limits(choice, everyone, settings)
    if _one_network_will_do(allowed):
        sentences.append("One network with anchors does as well as a cluster here.")
    share = settings.share_at_horizon
    opening = "With no rate given," if settings.rate_was_chosen else "Here"
    floor = settings.reference - settings.drop
    harm = f"{_percent(share)} of the components fail" if share <= 1 else f"a bit has {share:.3g} upsets"
    if settings.failed_before:
        opening = f"{opening} with the chip's {settings.failed_before:,} failures from the start,"
    if settings.upsets:
        harm = f"memory suffers {settings.upsets.per_bit_day:.3g} upsets per bit-day"
    sentences.append(
        f"{opening} {harm} over {settings.duration(settings.horizon)} "
        f"{settings.unit}, and life ends when {settings.score} falls from the healthy network's "
        f"{settings.reference:#.3g} to under {floor:#.3g}."
    )
    return " ".join([*sentences, settings.left_out]).rstrip()


def _costs(lives: Lives) -> str:
    safe = f"{decimal(lives.safe_bytes)} of it safe" if lives.safe_bytes else "none of it safe"
    writes = f"{count_text(lives.writes)} writes to each number" if lives.writes else "no writes"
    return f"{decimal(lives.storage_bytes)}, {safe}, and {writes}"


def _beside(lives: Lives, choice: Lives, settings: Conditions) -> str:
    lasts = f"{'at least ' * lives.outlived_horizon}{settings.duration(lives.time.value)} {settings.unit}"
    ratio = "" if settings.upsets or choice is lives else ratio_text(lives, choice)
    times = f", or {ratio} times as long" if ratio not in ("", "unknown") else ""
    return f"{lives.name}, which lasts {lasts}{times}, and needs {_costs(lives)}"


def _alternatives(choice: Lives, allowed: Sequence[Lives], settings: Conditions) -> Iterator[str]:
    """The fair baseline for a design that learns, and what is left if its assumptions do not hold."""
    baselines = [
        each
        for each in allowed
        if not each.strategy.learns
        and each.storage_bytes <= choice.storage_bytes
        and each.safe_bytes <= choice.safe_bytes
    ]
    fair = max(baselines, key=lambda each: merit(each, baselines), default=None)
    unaided = [each for each in allowed if not each.spares]
    options = {
        "The best baseline with no more storage or safe memory is": choice.strategy.learns and fair,
        "Without spares, use": choice.spares and recommended(unaided),
        "With no spares, safe memory or writes, use": recommended(
            [each for each in unaided if not (each.safe_bytes or each.writes)]
        ),
    }
    named = [choice]
    for opening, other in options.items():
        if isinstance(other, Lives) and other not in named:
            named.append(other)
            yield f"{opening} {_beside(other, choice, settings)}."


def _beyond_the_limits(
    choice: Lives | None, everyone: Sequence[Lives], settings: Conditions
) -> Iterator[str]:
    limits = [f"{settings.safe_memory:,} bytes of safe memory"] if settings.safe_memory is not None else []
    limits += [f"{settings.writes:,g} writes to each number"] if settings.writes is not None else []
    if not limits or (best := recommended(everyone)) is None:
        return
    yield f"{'The choice keeps' if choice else 'No strategy keeps'} within {' and '.join(limits)}."
    if not best.keeps(settings):
        yield f"With no limit, the choice would be {_beside(best, choice or best, settings)}."


def _in_service(lives: Lives, settings: Conditions) -> Iterator[str]:
    """What the design is made of, and what the serving loop owes it."""
    strategy = lives.strategy
    if strategy.hardening:
        yield f"Its hardening is {lives.hardened_by}."
    if lives.scrub_every:
        yield f"The serving loop must call outlast.scrub(model) {settings.interval(lives.scrub_every)}."
    if isinstance(strategy.repair, Rewriting):
        repair = f"outlast.{type(strategy.repair).__name__}"
        yield f"It must serve under a Healer, whose {repair} acts {rewrites(lives, settings)}."
    elif strategy.repair is not None:
        repair = "" if strategy.repair == Anchored() else f", repair={strategy.repair!r}"
        yield f"It must serve under outlast.Healer(model, inputs, task={settings.healed_as}{repair})."
    if settings.interval_was_chosen and (lives.scrub_every or lives.rewrite_every):
        yield interval_note(settings)


def _one_network_will_do(everyone: Sequence[Lives]) -> bool:
    healers = [
        each for each in everyone if isinstance(each.strategy.repair, Anchored) and not each.strategy.teacher
    ]
    clusters = [each for each in healers if each.members > 1]
    best = max(clusters, key=lambda each: merit(each, clusters), default=None)
    # Where healing gains nothing over some design without it, it has not been put to the test.
    if best is None or all(does_as_well(each, best) for each in everyone if not each.strategy.repair):
        return False
    return any(each.members == 1 and does_as_well(each, best) for each in healers)


def _against(lives: Lives, tmr: Lives | None) -> str:
    if tmr is None or tmr is lives or (ratio := ratio_text(lives, tmr)) == "unknown":
        return ""
    return f": {ratio} times the life of triple redundancy"


def _lasts(lives: Lives, settings: Conditions) -> str:
    chance = lives.survival
    survived = (
        f"{lives.survivors} of {settings.runs} runs (a chance of {chance.low:.0%} to {chance.high:.0%})"
    )
    if lives.outlived_horizon:
        return f"was still working at the end in {survived}"
    duration = f"{settings.durations(lives.time)} {settings.unit}"
    lasts = (
        f"keeps working until {_percent(lives.life.value)} of its components have failed, after {duration}"
    )
    return f"finished the mission in only {survived}, and {lasts}" if settings.hours else lasts


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _cost(lives: Lives) -> tuple[int, float]:
    return lives.storage_bytes, lives.compute
