"""What the healthy model computed on a block of rows, kept so that no fault has to compute it again."""

from collections.abc import Sequence

from torch import Tensor

from outlast.batches import slices
from outlast.campaigns.graph.trace import BATCH_BYTES, Node, Trace, Value


class GoldenRun:
    """The values of a trace on `count` rows: all that are read or made from node `start` on."""

    def __init__(self, trace: Trace, inputs: Sequence[Tensor], start: int = 0) -> None:
        self.count, self.start = len(inputs[0]), start
        self._known = dict(zip(trace.inputs, inputs, strict=True))
        if start:
            self._pass_through(trace, trace.nodes[:start])
        self._keep(trace.nodes[start:])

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
        assert value.node is not None
        outputs = value.node.run(lambda source: self.read(source, rows), len(rows))
        return outputs[value.node.outputs.index(value)]

    def grid(self, value: Value, channels: int, inner: int, like: Value | None = None) -> Tensor:
        """A value, broadcast to the shape of `like`, as [rows, outer, channels, inner]."""
        tensor = self.whole(value) if like is None else self.whole(value).expand(self.whole(like).shape)
        return (like or value).layout.first(tensor).reshape(self.count, -1, channels, inner)

    def _keep(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            node.run_on(self._known, self.count)

    def _pass_through(self, trace: Trace, nodes: list[Node]) -> None:
        """Run nodes that no fault reaches, in batches that stay in the cache, and keep what is read later."""
        # Reading large weights pays only if many rows use them.
        wanted = max(BATCH_BYTES, *(node.weight_bytes for node in nodes))
        size = max(1, wanted // max(node.row_bytes for node in nodes))
        batches = [self._left_by(trace, nodes, part) for part in slices(self.count, size)]
        kept = (value for value in batches[0] if value.from_inputs)
        self._known |= {value: value.layout.join([batch[value] for batch in batches]) for value in kept}
        self._keep([node for node in nodes if not node.outputs[0].from_inputs])

    def _left_by(self, trace: Trace, nodes: list[Node], rows: slice) -> dict[Value, Tensor]:
        live = {value: self._known[value][rows] for value in trace.inputs}
        for node in nodes:
            node.run_on(live, rows.stop - rows.start)
            for value in trace.spent_by(node):
                live.pop(value, None)
        return live
