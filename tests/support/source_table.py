"""A table of a source database, and the Debezium events of its changes."""

import itertools

from support.envelopes import JSON, envelope
from support.records import drain, publish

APPLY = f'{JSON}\non_truncate = "apply"'
START_MS = 1_750_000_000_000
# How each connector gives the place of its nth change. As text, none of these sorts rightly.
POSITIONS = {
    "postgresql": lambda n: {"lsn": 90 + 4 * n},
    "mysql": lambda n: {
        "file": f"mysql-bin.{999_999 + n // 6}",
        "pos": 950 + n % 6 * 10,
        "row": 0,
    },
    "oracle": lambda n: {"scn": str(96 + n)},
}


class Database:
    """A source table, and the records of its changes. A key always has the same partition."""

    def __init__(self, topic, connector="postgresql", step_ms=10, has_key=True):
        self.topic, self.connector, self.step_ms, self.has_key = topic, connector, step_ms, has_key
        self.rows, self.log, self.unsent = {}, [], [[] for _ in range(topic.partitions)]
        self.changes, self.emitted = itertools.count(), itertools.count()

    def change(self, partition, key, op, after=None, before=None, **source):
        n = next(self.changes)
        place = POSITIONS[self.connector](n) | {"ts_ms": START_MS + n * self.step_ms}
        value = envelope(op, after, before, connector=self.connector, **place | source)
        self.log.append((partition, {"id": key} if self.has_key and op != "t" else None, value))
        self.emit(self.log[-1:])

    def emit(self, records):
        """An event's own time is that of its sending, so one that is sent again has a later one."""
        for partition, key, value in records:
            now = START_MS + 500 + next(self.emitted) * self.step_ms
            self.unsent[partition].append((key, value | {"ts_ms": now}))
            if value["op"] == "d":
                self.unsent[partition].append((key, None))

    def write(self, values, **more):
        for key, text in values.items():
            op, self.rows[key] = "u" if key in self.rows else "c", text
            self.change(key % self.topic.partitions, key, op, {"id": key, "v": text} | more)

    def delete(self, key):
        del self.rows[key]
        self.change(key % self.topic.partitions, key, "d", before={"id": key, "v": None})

    def truncate(self, partition=0, **source):
        """Its record has no key, so it may be in any partition."""
        self.rows.clear()
        self.change(partition, None, "t", **source)

    def send(self, partition, count=None):
        records = self.unsent[partition]
        publish(self.topic, *records[:count], partition=partition)
        del records[:count]

    def send_all(self):
        for partition in range(self.topic.partitions):
            self.send(partition)

    def mirror(self, server, *partitions):
        """The server reads the partitions one after the other, or by default all at once."""
        for partition in partitions:
            self.send(partition)
            drain(server, self.topic)
        if not partitions:
            self.send_all()
            drain(server, self.topic)
