"""Feeding stored states to a training loop."""

from typing import TYPE_CHECKING

from fcdb.experiment.core import Core
from fcdb.keywords import checks_keywords
from fcdb.store.captures import Site

if TYPE_CHECKING:
    from fcdb.store.batches import Batches


@checks_keywords
class Training(Core):
    def batches(
        self,
        layer: int | None = None,
        size: int = 4096,
        *,
        shuffle: bool = True,
        seed: int = 0,
        site: Site | None = None,
        where: str | None = None,
        skip_first: bool = False,
        epochs: int = 1,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        buffer_mb: int = 400,
    ) -> "Batches":
        """Return an iterable of float32 arrays (size, unit), with each stored token once an epoch.

        The last batch is shorter, unless `drop_last`. `skip_first` leaves out position 0. Each of
        `world_size` training processes gives its own `rank` and the same `seed`, and gets its own
        tokens in equally many batches. A PyTorch DataLoader's workers split them further:

            for batch in DataLoader(exp.batches(layer=6), batch_size=None, num_workers=2): ...
        """
        from fcdb.store.batches import Batches, BatchOptions
        from fcdb.store.token_scan import TokenScan

        options = BatchOptions(size, shuffle, seed, epochs, drop_last, rank, world_size, buffer_mb)
        ids = self._query_ids(where)
        scan = TokenScan.of(self._folder, self._site(site), layer, ids, skip_first=skip_first)
        return Batches(scan, options, **self._warn_if_unfinished())
