"""Choosing one option for each item, so that their losses are least and their sizes fit."""

from collections.abc import Sequence

import numpy as np

# Of partial choices whose sizes differ by under one part in this many, only the best is kept.
_RESOLUTION = 8192


def best(sizes: Sequence[np.ndarray], losses: Sequence[np.ndarray], room: int) -> list[int]:
    """The number of each item's option. Their smallest sizes must fit in `room`.

    It takes the items in turn, and keeps each choice so far that no smaller one beats. Sizes are
    summed exactly, so the result always fits.
    """
    extras = [own.astype(np.int64) - own.min() for own in sizes]
    spare = min(room - sum(int(own.min()) for own in sizes), sum(int(x.max()) for x in extras))
    size, loss, kept = np.zeros(1, np.int64), np.zeros(1), []
    for extra, own in zip(extras, losses):
        size, loss = (size[:, None] + extra).ravel(), (loss[:, None] + own).ravel()
        order = np.lexsort((loss, size))
        order = order[size[order] <= spare]
        order = order[np.append(True, loss[order][1:] < np.minimum.accumulate(loss[order])[:-1])]
        cells = -(-size[order] * _RESOLUTION // max(spare, 1))
        order = order[np.append(cells[1:] != cells[:-1], True)]
        size, loss = size[order], loss[order]
        kept.append(order)
    chosen, place = [], len(size) - 1
    for order, own in zip(kept[::-1], sizes[::-1]):
        place, option = divmod(int(order[place]), len(own))
        chosen.append(option)
    return chosen[::-1]
