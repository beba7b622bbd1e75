"""The Hungarian method as one shortest path for each row.

Each column has a price, and each matched row holds a column where cost plus price is least for it.
A new row takes the cheapest chain of exchanges that ends in a free column, found by Dijkstra's
search, and the prices rise so that every row is content again.

The search visits up to `n**2 / 2` columns in all, and NumPy's overhead for a call is most of what a
visit costs. So a visit makes four calls, and whatever can wait is worked out afterwards.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from optimcore.assignment.prices import Matrix, estimated_prices

Indices: TypeAlias = np.ndarray[Any, Any]

# Visits for each column after which the costs count as hard. Random ones take about 20.
_PATIENCE = 30
# A price far above those that the problem needs would round the differences between costs away.
_PRICE_GROWTH = 64.0


class _Search(NamedTuple):
    """In the order of the visits: `columns[k]` was reached from one of `rows[: k + 1]`.

    Attributes:
        rows: The new row, and then the holder of each column but the last.
        offsets: For each row, what to add to a cost and a price to get a distance through it.
        columns: The last is free.
        distances: For each column, the extra cost of making room in it.
    """

    rows: list[int]
    offsets: list[Any]
    columns: list[int]
    distances: list[Any]


def cheapest_columns(costs: Matrix) -> Indices:
    """Return the column of each row. Costs are float64 or Python integers, and not tall."""
    height, width = costs.shape
    # Only a square problem can start from any prices, since a column that stays free must have
    # none. Rows of zeros make one, at a cost that is too high for a very wide matrix.
    patience = _PATIENCE * width if 2 * height >= width else math.inf
    columns, highest_price = _match(costs, np.zeros(width, costs.dtype), patience)
    if columns is None:
        square = np.concatenate([costs, np.zeros((width - height, width), costs.dtype)])
        prices = estimated_prices(square, _PRICE_GROWTH * highest_price)
        columns, _ = _match(square, prices, math.inf)
    assert columns is not None
    return columns[:height]


def _match(costs: Matrix, prices: Matrix, patience: float) -> tuple[Indices | None, float]:
    """Return each row's column, or `None` after `patience` visits, and the highest price."""
    costs, prices = np.array(costs, order="C"), prices.copy()
    height, width = costs.shape
    holders = [-1] * width
    # Columns are moved so that the free ones come first. Among equal distances `argmin` then takes
    # a free one, which ends the search.
    names = np.arange(width)
    for row in range(height):
        if patience < 0:
            return None, float(prices.max())
        search = _search(costs, prices, holders, row)
        patience -= len(search.columns)
        _exchange(costs, holders, search)
        distances = np.array(search.distances, costs.dtype)
        prices[search.columns] += distances[-1] - distances
        taken, last_free = search.columns[-1], width - 1 - row
        costs[:, [taken, last_free]] = costs[:, [last_free, taken]]
        for each in (prices, holders, names):
            each[taken], each[last_free] = each[last_free], each[taken]
    return names[np.argsort(holders)[width - height :]], float(prices.max())


def _search(costs: Matrix, prices: Matrix, holders: list[int], row: int) -> _Search:
    """Visit the columns from the nearest on, until one is free."""
    search = rows, offsets, columns, distances = _Search([], [], [], [])
    open_prices = prices.copy()  # Infinite once a column is visited, so that it is not again.
    nearest = np.full_like(prices, math.inf)
    through_row = np.empty_like(prices)
    offset = np.zeros((), costs.dtype)  # NumPy adds an array sooner than a number.
    add, minimum = np.add, np.minimum
    while True:
        rows.append(row)
        offsets.append(offset.item())
        add(costs[row], open_prices, through_row)
        add(through_row, offset, through_row)
        minimum(nearest, through_row, out=nearest)
        column = int(nearest.argmin())
        distance = nearest.item(column)
        if distance == math.inf:
            raise ValueError(
                "cost_matrix has no assignment of finite cost: too many pairs are forbidden by "
                "inf; give some of them a large finite cost"
            )
        columns.append(column)
        distances.append(distance)
        row = holders[column]
        if row < 0:
            return search
        offset[()] = distance - (costs.item(row, column) + prices.item(column))
        nearest[column] = open_prices[column] = math.inf


def _exchange(costs: Matrix, holders: list[int], search: _Search) -> None:
    """Walk back from the free column, and give each column to the row that it was reached from."""
    rows, offsets = np.array(search.rows), np.array(search.offsets, costs.dtype)
    visit = len(rows) - 1
    while visit >= 0:
        column = search.columns[visit]
        source = int((costs[:, column][rows[: visit + 1]] + offsets[: visit + 1]).argmin())
        holders[column] = search.rows[source]
        visit = source - 1
