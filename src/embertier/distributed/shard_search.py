"""A shard's side of search. Attributes are kept on all shards."""

import pyarrow as pa

from embertier.api import reads
from embertier.api.indexes import Columns
from embertier.api.local import LocalBackend
from embertier.distributed.calls import Handlers
from embertier.distributed.messages import Mail
from embertier.distributed.queries import unpacked
from embertier.distributed.shard import ShardCalls
from embertier.search.attributes import KEY


class ShardSearch:
    def __init__(self, local: LocalBackend, shard: ShardCalls) -> None:
        self._status, self._indexes, self._shard = local.status, local.indexes, shard

    def handlers(self) -> Handlers:
        return {"search": self._search, "index": self._change}

    def _search(self, mail: Mail) -> Mail:
        self._shard.check_whole()
        replies = []
        for asked in mail.messages:
            if asked:
                answer = self._indexes.search(asked[0], unpacked(*asked[1:]), self._status.device)
                keys, scores, counts = (reads.like(None, part) for part in answer.found)
                most = int(counts.max(initial=0))
            replies.append([keys[:, :most], scores[:, :most], counts] if asked else None)
        return Mail(replies)

    def _change(self, mail: Mail) -> Mail:
        """Ranks may each give a part of the attributes or queries, or all the same ones."""
        table, act, options, _ = mail.agreed(0, 1, 2)
        streams = dict.fromkeys(message[3] for message in mail.given())
        parts = [pa.ipc.open_stream(stream).read_all() for stream in streams if stream]
        if act == "drop":
            self._indexes.drop(table)
            return Mail([None] * len(mail.messages))
        if act == "create":
            self._indexes.create(table, options[0], None, options[1])
        self._indexes.load(table)
        if act == "calibrate" and parts:
            queries = pa.concat_tables(parts)[KEY].to_numpy()
            self._indexes.calibrate(
                table, queries.reshape(-1, self._status.table(table).dim), *options
            )
        for part in parts if act != "calibrate" else ():
            values = {name: part[name] for name in part.column_names if name != KEY}
            self._indexes.set_attributes(table, Columns(part[KEY].to_numpy(), values))
        return Mail([self._indexes.stats(table)] * len(mail.messages))
