"""Lets PyTorch's `DataLoader` take a batch whole, though it asks for a list of items.

Splitting a batch into items, for PyTorch to stack them again, takes many times as long as gathering
it. So the items are made only if something looks at them, as a user's own `collate_fn` does.
"""

import sys
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from offlinekit.base.types import TEXT, Array
from offlinekit.training.batches import Batch, map_arrays


class _Item(dict[str, Any]):
    """One item. Its type tells PyTorch's `default_collate` to call `_collate`."""


class LazyItems(Sequence[Any]):
    """The items of a batch that was gathered at once."""

    def __init__(self, batch: Batch, count: int) -> None:
        self.batch, self.looks = batch, 0
        # An item is kept once it is made, so that a change to it stays.
        self._items: list[_Item | None] = [None] * count
        collating = sys.modules.get("torch.utils.data._utils.collate")
        if collating:
            collating.default_collate_fn_map[_Item] = _collate

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        self.looks += 1
        if self._items[index] is None:
            item = map_arrays(itemgetter(index), self.batch)
            self._items[index] = _Item(map_arrays(_with_plain_text, item))
        return self._items[index]


def _with_plain_text(values: Any) -> Any:
    """PyTorch collates lists of strings, but not arrays of them."""
    return values.tolist() if getattr(values, "dtype", None) == TEXT else values


def _collate(items: Sequence[_Item], *, collate_fn_map: Any = None) -> Any:
    torch = sys.modules["torch"]
    collate = torch.utils.data.default_collate

    def whole(values: Array) -> Any:
        return collate(values.tolist()) if values.dtype == TEXT else torch.as_tensor(values)

    # The one look is PyTorch's own, at the first item's type.
    if isinstance(items, LazyItems) and items.looks == 1:
        return map_arrays(whole, items.batch)
    return collate([dict(item) for item in items])
