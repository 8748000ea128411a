"""A search's request as it travels to a shard."""

from decimal import Decimal
from typing import Any

import numpy as np

from embertier.kernels.layout import Array
from embertier.search.searching import Request
from embertier.search.values import Bound, Value, ValueList


def packed_filters(filters: list[Bound | None]) -> list[Any]:
    """A parameter that many filters share travels once. A Decimal is its text in a list."""

    def plain(value: Any) -> Any:
        return [str(value)] if isinstance(value, Decimal) else value

    distinct = {id(given): given for bound in filters if bound for _, given in bound.parameters}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    parameters = [
        {group.kind: [*map(plain, group.values)] for group in given.groups}
        if isinstance(given, ValueList)
        else [given.kind, plain(given.value)]
        for given in distinct.values()
    ]
    texts = {text: i for i, text in enumerate({bound.text: 0 for bound in filters if bound})}
    bounds = [
        bound
        and [texts[bound.text], {name: numbers[id(given)] for name, given in bound.parameters}]
        for bound in filters
    ]
    return [list(texts), parameters, bounds]


def _unpacked_filters(
    texts: list[str], parameters: list[Any], bounds: list[Any]
) -> list[Bound | None]:
    def exact(value: Any) -> Any:
        return Decimal(value[0]) if isinstance(value, list) else value

    values = [
        ValueList({kind: [*map(exact, group)] for kind, group in given.items()})
        if isinstance(given, dict)
        else Value(given[0], exact(given[1]))
        for given in parameters
    ]
    return [
        bound and Bound(texts[bound[0]], tuple((name, values[i]) for name, i in bound[1].items()))
        for bound in bounds
    ]


def packed(request: Request, filters: list[Any], picks: Array, k: int) -> list[Any]:
    lists = [request.exclude[i] for i in picks.tolist()] if request.exclude else None
    exclude = lists and [np.concatenate(lists), np.cumsum(list(map(len, lists)))[:-1]]
    vectors, which = request.vectors[picks], request.which[picks]
    return [vectors, k, request.recall, filters, which, exclude, request.rescore]


def unpacked(
    vectors: Array, k: int, recall: float, filters: list[Any], which: Array, *rest: Any
) -> Request:
    exclude = rest[0] and np.split(*rest[0])
    return Request(vectors, k, recall, _unpacked_filters(*filters), which, exclude, rest[1])
