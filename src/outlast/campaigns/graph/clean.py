"""What the healthy model computed on a block of rows, kept so that no fault has to compute it again."""

from collections.abc import Sequence

from torch import Tensor

from outlast.batches import slices
from outlast.campaigns.graph.tape import BATCH_BYTES, Step, Tape, Value


class Clean:
    """The values of a tape on `count` rows: all that are read or made from step `start` on."""

    def __init__(self, tape: Tape, inputs: Sequence[Tensor], start: int = 0) -> None:
        self.count, self.start = len(inputs[0]), start
        self._known = dict(zip(tape.inputs, inputs, strict=True))
        if start:
            self._pass_through(tape, tape.steps[:start])
        self._keep(tape.steps[start:])

    def whole(self, value: Value) -> Tensor:
        """A value on all the rows. It must not be written to."""
        return value.read_from(self._known)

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

    def _keep(self, steps: Sequence[Step]) -> None:
        for step in steps:
            step.run_on(self._known, self.count)

    def _pass_through(self, tape: Tape, steps: list[Step]) -> None:
        """Run steps that no fault reaches, in batches that stay in the cache, and keep what is read later."""
        # Reading large weights pays only if many rows use them.
        wanted = max(BATCH_BYTES, *(step.weight_bytes for step in steps))
        size = max(1, wanted // max(step.row_bytes for step in steps))
        batches = [self._left_by(tape, steps, part) for part in slices(self.count, size)]
        kept = (value for value in batches[0] if value.from_inputs)
        self._known |= {value: value.layout.join([batch[value] for batch in batches]) for value in kept}
        self._keep([step for step in steps if not step.outputs[0].from_inputs])

    def _left_by(self, tape: Tape, steps: list[Step], rows: slice) -> dict[Value, Tensor]:
        live = {value: self._known[value][rows] for value in tape.inputs}
        for step in steps:
            step.run_on(live, rows.stop - rows.start)
            for value in tape.spent_by(step):
                live.pop(value, None)
        return live
