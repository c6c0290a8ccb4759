"""What the healthy model computed on a block of rows, kept so that no fault has to compute it again."""

from collections.abc import Sequence

from torch import Tensor

from outlast.campaigns.graph.tape import Step, Tape, Value
from outlast.campaigns.pairs import slices

_CACHE_BYTES = 2**23


class Clean:
    """The values of a tape on `count` rows: all that are read or made from step `start` on."""

    def __init__(self, tape: Tape, inputs: Sequence[Tensor], start: int = 0) -> None:
        self.count, self.start = len(inputs[0]), start
        self._known = dict(zip(tape.inputs, inputs, strict=True))
        if start:
            self._pass_through(tape, tape.steps[:start])
        _run(tape.steps[start:], self._known, self.count)

    def whole(self, value: Value) -> Tensor:
        """A value on all the rows. It must not be written to."""
        return self._known[value] if value.constant is None else value.constant

    def read(self, value: Value, rows: Tensor) -> Tensor:
        """A value as it would be for a batch of these rows."""
        if value.constant is not None:
            return value.constant
        if value.rows is not None:
            return value.rows.take(self._known[value], rows)
        # It depends only on the size of the batch, as a range of row numbers does.
        assert value.step is not None
        outputs = value.step.run(lambda source: self.read(source, rows), len(rows))
        return outputs[value.step.outputs.index(value)]

    def grid(self, value: Value, channels: int, inner: int, like: Value | None = None) -> Tensor:
        """A value, broadcast to the shape of `like`, as [rows, outer, channels, inner]."""
        tensor = self.whole(value) if like is None else self.whole(value).expand(self.whole(like).shape)
        return (like or value).layout.first(tensor).reshape(self.count, -1, channels, inner)

    def _pass_through(self, tape: Tape, steps: list[Step]) -> None:
        """Run steps that no fault reaches, in batches that stay in the cache, and keep what is read later."""
        made = [value for step in steps for value in step.outputs]
        kept = [value for value in made if value.from_inputs and tape.last_read.get(value, -1) >= self.start]
        # Reading large weights pays only if many rows use them.
        wanted = max(_CACHE_BYTES, sum(step.weight_bytes for step in steps))
        size = wanted // max(sum(value.row_bytes for value in made), 1) + 1
        parts = []
        for part in slices(self.count, size):
            known = {value: self._known[value][part] for value in tape.inputs}
            _run(steps, known, part.stop - part.start)
            parts.append([known[value] for value in kept])
        for value, pieces in zip(kept, zip(*parts, strict=True), strict=True):
            self._known[value] = value.layout.join(pieces)
        _run([step for step in steps if not step.outputs[0].from_inputs], self._known, self.count)


def _run(steps: Sequence[Step], known: dict[Value, Tensor], count: int) -> None:
    def read(value: Value) -> Tensor:
        return known[value] if value.constant is None else value.constant

    for step in steps:
        known.update(zip(step.outputs, step.run(read, count), strict=True))
