"""Which table of a collection serves which feature, and what its outputs are called."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from embertier.api.table import Table
from embertier.errors import BadValueError
from embertier.nn.layers import as_vocabulary, check_table
from embertier.train.vocabulary import Vocabulary


class Features:
    def __init__(self, tables: Sequence[Table], features: Mapping[str, Any] | None) -> None:
        self.tables = list(tables)
        for table in self.tables:
            check_table(table)
        self._titles = titles = [table.name for table in self.tables]
        if not titles or len(set(titles)) < len(titles):
            raise BadValueError(f"a collection needs tables of different names, not {titles}")
        served = zip(titles, self.each("features", features or {}, None), strict=True)
        self.served = [[f] if isinstance(f, str) else list(f or [title]) for title, f in served]
        # An output is a feature read from a table. They go by table, then by feature.
        self.outputs = [(i, name) for i, served in enumerate(self.served) for name in served]
        if len(set(self.outputs)) < len(self.outputs):
            raise BadValueError("a table lists one feature twice")
        self.inputs = list(dict.fromkeys(name for _, name in self.outputs))
        self.name_outputs(titles)

    def name_outputs(self, titles: Sequence[str]) -> None:
        """A feature that feeds several tables is named after the title of each."""
        uses = Counter(name for _, name in self.outputs)
        self.names = [f if uses[f] == 1 else f"{f}@{titles[i]}" for i, f in self.outputs]

    def each(self, what: str, value: Any, default: Any) -> list[Any]:
        """An option is one value for all tables, or a mapping by their names."""
        if not isinstance(value, Mapping):
            return [value] * len(self._titles)
        if unknown := set(value) - set(self._titles):
            raise BadValueError(
                f"{what} names {sorted(unknown)}, but the tables are {self._titles}"
            )
        return [value.get(title, default) for title in self._titles]

    def vocabularies(
        self, seed: Any, init_range: Any, min_count: Any, expire_after: Any, hash_rows: Any
    ) -> list[Vocabulary]:
        options = (
            self.each("seed", seed, 0),
            self.each("init_range", init_range, 0.05),
            self.each("min_count", min_count, 1),
            self.each("expire_after", expire_after, None),
            self.each("hash_rows", hash_rows, None),
        )
        return list(map(as_vocabulary, *options))

    def places(self, given: list[str]) -> list[int]:
        """For each output, the place of its feature among the given ones."""
        places = {name: i for i, name in enumerate(given)}
        try:
            return [places[name] for _, name in self.outputs]
        except KeyError as error:
            raise BadValueError(f"the batch lacks the feature {error}; it has {given}") from None
