"""Work on points that is shared among the ranks, shown as progress, and saved batch by batch."""

from collections.abc import Callable

import numpy as np

from art_geometry.evaluation.saved_batches import Entry, SavedBatches
from art_geometry.runtime import ranks


def batchwise(
    work: Callable[[np.ndarray], Entry], rows: np.ndarray, size: int, saved: SavedBatches, name: str, verbose: bool
) -> list[Entry]:
    """The entries of `work` for all `rows`, each with its `points`. Batches do not depend on the number of ranks."""
    entries = saved.begin_stage()
    for entry in entries:
        rows = rows[~np.isin(rows, entry["points"])]
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    with ranks.progress_bar(len(rows), name, verbose) as progress:
        for start in range(0, len(batches), ranks.count()):
            mine = [_no_examples(batch) | work(batch) for batch in batches[start:][: ranks.count()][ranks.shard()]]
            for entry in (entry for of_rank in ranks.gather(mine) for entry in of_rank):
                entries.append(entry)
                saved.add(entry)
                progress.update(len(entry["points"]))
    return entries


def _no_examples(rows: np.ndarray) -> Entry:
    none = np.zeros(len(rows), bool)
    return {"points": rows, "broken": none, "kept": none, "examples": np.empty(0)}
