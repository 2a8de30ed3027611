"""What docs/benchmarks.md says about each part, and the ratios that it draws from their figures."""

# ruff: noqa: E501

from dataclasses import dataclass

from disk import CREATE, LIMIT, PACED_CREATE
from embedding import ALLOWED, CHANGED, IN_FLIGHT, NEW, RESENT, WITH_JOB, WITHOUT_JOB
from events import COMPACTING_PEERS
from mirror import POLLING
from peers import PEERS
from search import KINDS, LOADED, PEER
from trial import SYNCED


@dataclass
class Measure:
    title: str
    figure: str
    against: tuple[str, ...] = ()  # The highest counts. With none, the figure stands alone.
    at_least: float | None = None
    at_most: float | None = None


@dataclass
class Section:
    title: str
    text: str
    measures: list[Measure]


INTRODUCTION = """\
# Benchmarks

`bench/run peers` runs all the parts below, and `bench/run PART` one. Both store their figures in
`bench/results/` and write this page from them, so do not edit it. `bench/run page` only writes it.
`MEMWAL_BENCH_ONLY=memwal` leaves out the other contestants, and `MEMWAL_BENCH_SCALE=0.01` makes a smoke
run; with either, nothing is stored. [Performance](performance.md) has the other measurements.

Contestants take turns on the same data, three times each, and share the cores with the load generator
and the broker. A ratio is one of medians. After each run, every key must be there once with its newest
row; posts on different connections may land in either order. The check reads every column of memwal's tables.
Of the four peers below, and of the table of 20M rows, it reads the key, the timestamp and the float."""

CONTESTANTS = """\
## Contestants

| | how it writes | syncs to disk |
|---|---|---|
| memwal | Default settings. A native client posts Arrow over HTTP on 4 connections, then calls `sync`. The time includes loading the key index. | yes, before each acknowledgement and commit |
| Lance ShardWriter | A `put` for each post, with the log flushed at once, then `merge_insert` for each generation. | no |
| Lance merge_insert | `merge_insert` of each commit's newest rows. | no |
| delta-rs | `merge` of each commit's newest rows, with Snappy and no dictionaries. | no |
| Paimon | A primary-key table through pypaimon's native writer, with Snappy and a bucket for each core. **It leaves merging to the reader**: its time has no compaction, and old rows stay until one runs. | its data files, but not its metadata or directories |
| disk, two synced copies | The posted bytes, written twice: once for a log, once for a table. | yes |

The peers are libraries, and start with the rows in their own memory. They commit, or fill a MemTable,
every 500,000 `events` or 50,000 `docs`; delta-rs, which rewrites the table each time, after twice as many.
"Then sync" is the same run with one `sync` of the file system at its end."""

ALL_PEERS = tuple(PEERS)
MERGING = Measure(
    "against the best that merges", "memwal", tuple(n for n in PEERS if n != "Paimon")
)
SYNCED_PEERS = tuple(name + SYNCED for name in PEERS)
BUSY, SMALL, LARGE = "memwal at half of peak", "memwal on 2M rows", "memwal on 20M rows"


def until_merged(
    peer: float | None = None, synced: float | None = None, disk: float | None = None
) -> list[Measure]:
    return [
        Measure("against the best peer", "memwal", ALL_PEERS, at_least=peer),
        MERGING,
        Measure("against the best peer with a sync", "memwal", SYNCED_PEERS, at_least=synced),
        Measure("against the disk", "memwal", (LIMIT,), at_least=disk),
    ]


SECTIONS = {
    "disk": Section(
        "The disk",
        "A create writes 12 kB to a new file, then syncs the file and its directory. For bandwidth, "
        "two threads each write 256 MiB in that way, in files of 32 MiB.",
        [],
    ),
    "events": Section(
        "Events",
        "A row has an int64 key, a timestamp, a float64, and random strings of 12 and 64 characters. "
        "The table has 2M rows. 2M more are posted, 10,000 at a time; half update random keys. "
        "The time runs from the first post until all are merged.",
        until_merged(peer=4),
    ),
    "skewed": Section(
        "Skewed keys",
        "As `events`, but the updated keys follow Zipf's law with an exponent of 1.",
        until_merged(peer=3),
    ),
    "strings": Section(
        "String keys", "As `events`, with keys of 32 hex digits.", until_merged(peer=3)
    ),
    "sustained": Section(
        "Sustained updates",
        "A table of 4M `events` rows takes 30M updates of random keys, once. memwal compacts by "
        "itself, and its time ends with an `optimize`. `merge_insert` compacts after every 4M rows "
        "and at the end. delta-rs rewrites the table with each merge. pypaimon cannot compact, and "
        "Lance's ShardWriter only adds a step before `merge_insert`, so both are left out.",
        [Measure("against the best peer", "memwal", COMPACTING_PEERS, at_least=3)],
    ),
    "docs": Section(
        "Documents",
        "As `events`, with a 768-dimension vector in each row. The table has 200,000 rows, and "
        "200,000 more are posted, 1,000 at a time.",
        until_merged(synced=1, disk=0.8),
    ),
    "search": Section(
        "Search under writes",
        "A table of 500,000 rows has 20 words and a 384-dimension vector in each, and both default "
        "indexes. One client searches over HTTP for three words and for a vector in turn, and asks "
        "for the keys of the best 10. Under load, 100 rows are posted 20 times a second, half of "
        "them updates, and merges and maintenance run; 20 seconds are measured after 12. pylance "
        "searches the same table and indexes in its own process, with the same 20 probes and "
        "refine factor of 4. Times are medians, and recall is that of 50 vector queries.",
        [
            measure
            for kind in KINDS
            for ours in [f"{LOADED}, {kind}"]
            for measure in (
                Measure(f"{kind}, against pylance", ours, (f"{PEER}, {kind}",), at_most=1.5),
                Measure(f"{kind}, p99 against the median", f"{ours}, p99", (ours,), at_most=5),
            )
        ],
    ),
    "latency": Section(
        "Latency",
        "One client posts 100 `events` rows 200 times a second for 3 seconds; the figure is the "
        "median. Lance's `put`, which does not sync, takes the same posts one after another. Then "
        "the posts of `events` run for 25 seconds on 4 connections, at half the rate measured just "
        "before. They start over when they run out, and from then on all are updates. "
        "memwal's latencies count from the time at which a post was due.",
        [
            Measure("one client", "memwal, one client", (CREATE,)),
            Measure("against a paced create", "memwal, one client", (PACED_CREATE,), at_most=1.5),
            Measure("p99 against the median", f"{BUSY}, p99", (f"{BUSY}, p50",), at_most=10),
        ],
    ),
    "small": Section(
        "One row at a time",
        "For 4 seconds, 64 clients each post a JSON row with a new key and wait for the answer.",
        [Measure("against `/healthz`", "memwal, one-row posts", ("memwal, /healthz",), 0.35)],
    ),
    "kafka": Section(
        "Kafka",
        "The changes of `events`, as JSON on 8 partitions. memwal is timed from its start to its "
        "exit with `--until-caught-up`. The decoding loop is rdkafka and arrow-json, and writes "
        "nothing. The Python consumer is confluent-kafka, pyarrow's JSON reader and a "
        "`merge_insert` of every 500,000 records, and does not sync.",
        [
            Measure("against decoding alone", "memwal", ("decoding loop",), at_least=0.6),
            Measure("against Python", "memwal", ("Python consumer",), at_least=3),
        ],
    ),
    "avro": Section(
        "Avro",
        "As `kafka`, with 1.5M rows and as many changes, in Confluent's wire format. Both Python "
        "consumers know the schema, decode 10,000 records in one call, and `merge_insert` every "
        "500,000 on a second thread. One decodes with fastavro. The other wraps each batch as an "
        "Avro file for Polars, and so makes no Python object of a value. Polling alone is a Rust "
        "loop that counts the records, and neither decodes nor writes them.",
        [
            Measure("against Python with fastavro", "memwal", ("Python, fastavro",), at_least=3),
            Measure("against Python with Polars", "memwal", ("Python, Polars",)),
            Measure("against polling alone", "memwal", (POLLING,)),
        ],
    ),
    "debezium": Section(
        "Debezium",
        "A table of 600,000 `events` rows takes as many changes from PostgreSQL: 40% creates, 50% "
        "updates, and 10% deletes with their tombstones. They are JSON with schemas, about 3 kB "
        "each, and the rates count records. The Python consumers work as in `avro`, and cut off "
        "each record's schema unread. One parses with orjson, the other with Arrow's JSON reader.",
        [
            Measure("against Python with orjson", "memwal", ("Python, orjson",), at_least=3),
            Measure("against Python with Arrow", "memwal", ("Python, Arrow",)),
            Measure("against polling alone", "memwal", (POLLING,)),
        ],
    ),
    "large": Section(
        "A large table",
        "The posts of `events`, with `--memory 2GiB`. The rebuild of the key index is timed first, "
        "as a write of one row and a `sync` after the start. Memory is read at the end.",
        [
            Measure("20M rows against 2M", LARGE, (SMALL,), at_least=0.8),
            Measure(
                "with the rebuild", f"{LARGE}, with the rebuild", (f"{SMALL}, with the rebuild",)
            ),
            Measure("key index", f"{LARGE}, key index", at_most=32),
        ],
    ),
    "embedding": Section(
        "Embedded columns",
        "A provider on loopback takes 50 ms for a call, and gives vectors of 384 numbers. The job "
        "has its default limits, 4 calls at a time of 32 texts each, and 30,000 rows to embed. "
        "Meanwhile one client posts 10 rows 200 times a second: for 3 seconds new rows, then for 3 "
        "changed texts. The latencies are medians. Without the job, the table is the same but has "
        "no `embed`. The calls at a time are the provider's mean, from its first call to its last "
        "answer. Last, and only once, 100,000 rows that have their vectors are sent again after a "
        "restart. The check compares the first number of each vector with that for its row's text.",
        [
            Measure("busy share of the concurrency", IN_FLIGHT, (ALLOWED,), at_least=0.9),
            *(
                Measure(
                    f"acknowledging {kind}",
                    f"{WITH_JOB}, {kind}",
                    (f"{WITHOUT_JOB}, {kind}",),
                    at_most=1.2,
                )
                for kind in (NEW, CHANGED)
            ),
            Measure("sending unchanged rows again", RESENT, at_most=0),
        ],
    ),
    "idle": Section(
        "Idle tables",
        "One server has 100 tables of one row. After 75 seconds it is watched for three times 10.",
        [
            Measure("CPU", "memwal, CPU", at_most=1),
            Measure("memory", "memwal, resident", at_most=200),
        ],
    ),
}
