"""Reading an experiment while a drop is cutting its shards, or after one was interrupted."""

from collections.abc import Iterator

from fcdb.store.arrays import GROUP, Activations
from fcdb.store.layout import Extent
from fcdb.store.shards import Chunk, ShardReader
from fcdb.store.sites import Capture


class HalfDropped(Activations):
    """A shard has the manifest's layers or its earlier ones, and its commit may lag behind it."""

    def read_chunks(
        self, capture: Capture, place: int, numbers: list[int], into: Chunk
    ) -> Iterator[Chunk]:
        if self.commit_of:
            self.commit_of(capture, place)  # The experiment must still be this one.
        tiling = self.manifest.tilings[capture.axis]
        per_layer = tiling.shard // tiling.chunk
        with self.storage.reading(key := f"{GROUP}/{self._shard_name(capture, place)}"):
            try:  # An index's checksum tells how many chunks it has.
                reader = ShardReader(self.storage, key, len(capture.layers) * per_layer)
            except ValueError:
                [held] = (c.layers for c in self.manifest.before_drop if c.name == capture.name)
                reader = ShardReader(self.storage, key, len(held) * per_layer)
                firsts = [held.index(layer) * per_layer for layer in capture.layers]
                numbers = [firsts[n // per_layer] + n % per_layer for n in numbers]
            yield from reader.read(numbers, into)

    def grow(self, end: Extent) -> None:
        self.manifest.require_no_drop()

    def check_metadata(self, end: Extent) -> None:
        self.manifest.require_no_drop()
