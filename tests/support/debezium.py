"""A real PostgreSQL server, and Debezium in Kafka Connect, started by the project's own script."""

import json
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import requests
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from support.install import install
from support.waiting import eventually, free_ports

SCRIPT = Path(__file__).parents[2] / "scripts" / "debezium"
JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"
UNAVAILABLE = "__debezium_unavailable_value"


def postgres_programs():
    """The directory of the newest PostgreSQL that Debian installed, or of the one on the PATH."""
    install("debezium")
    if installed := list(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return max(installed, key=lambda path: float(path.parts[-3])).parent
    initdb = shutil.which("initdb")
    assert initdb, "PostgreSQL is missing"
    return Path(initdb).resolve().parent


def unprivileged():
    """Options for `subprocess`, since PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


class Postgres:
    """It makes its own directory, because another user cannot enter those of pytest."""

    user = database = "postgres"

    def __init__(self):
        self.programs = postgres_programs()
        [self.port] = free_ports(1)
        self.password = secrets.token_hex(16)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        self.directory = Path(tempfile.mkdtemp(prefix="memwal-postgres-"))
        self.process = None

    def start(self):
        data, password = self.directory / "data", self.directory / "password"
        password.write_text(self.password)
        if account := unprivileged():
            for path in (self.directory, password):
                os.chown(path, account["user"], account["group"])
        options = {"cwd": self.directory, "env": self.env} | account

        initdb = [self.programs / "initdb", "-D", data, "-U", self.user, "--pwfile", password]
        initdb += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        result = subprocess.run(initdb, capture_output=True, text=True, timeout=120, **options)
        assert result.returncode == 0, result.stderr

        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "wal_level": "logical",
            "timezone": "UTC",
            "fsync": "off",
        }
        command = [self.programs / "postgres", "-D", data]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with open(self.directory / "output", "a") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, **options)
        eventually(self.answers)

    def answers(self):
        assert self.process.poll() is None, (self.directory / "output").read_text()
        return self.psql("SELECT 1").returncode == 0

    def stop(self):
        if self.process:
            # The immediate shutdown, which does not wait for replication clients.
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(60)
        shutil.rmtree(self.directory)

    def psql(self, sql):
        command = [self.programs / "psql", "--no-psqlrc", "--quiet", "--tuples-only", "--no-align"]
        command += ["--set=ON_ERROR_STOP=1", "--host=127.0.0.1", f"--port={self.port}"]
        command += [self.database, self.user]
        env = self.env | {"PGPASSWORD": self.password, "PGCLIENTENCODING": "UTF8"}
        return subprocess.run(
            command, input=sql, env=env, capture_output=True, encoding="utf-8", timeout=120
        )

    def execute(self, sql):
        """Each statement is a transaction of its own, unless `sql` says BEGIN."""
        result = self.psql(sql)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def rows(self, query):
        """Dictionaries of each value's text as PostgreSQL prints it in JSON, or None for NULL."""
        texts = "SELECT json_object_agg(key, value) FROM json_each_text(to_json(found))"
        rows = f"SELECT coalesce(json_agg(({texts})), '[]') FROM ({query}) AS found"
        return json.loads(self.execute(rows))


def kill_once_past(server, records):
    eventually(lambda: sum(each["offset"] or 0 for each in server.source()["partitions"]) > records)
    server.kill()


class Worker:
    """Kafka Connect with a connector for each of `prefixes`. A subclass knows the database.

    The topics are `PREFIX.NAMESPACE.TABLE`. Unless a subclass has others, the prefixes are
    `with_schemas` and `without_schemas`. Further `settings` go to all connectors.
    """

    flags, namespace, partitions = (), "shop", 6

    def __init__(self, directory, broker, database, settings=None):
        self.directory, self.broker, self.database = directory, broker, database
        self.settings = settings or {}
        [self.port] = free_ports(1)
        name = uuid.uuid4().hex[:8]
        self.with_schemas, self.without_schemas = f"typed_{name}", f"bare_{name}"
        self.prefixes = (self.with_schemas, self.without_schemas)
        self.process = None

    def worker_properties(self):
        return {
            "bootstrap.servers": self.broker.address,
            "key.converter": JSON_CONVERTER,
            "value.converter": JSON_CONVERTER,
            "offset.storage.file.filename": self.directory / "offsets",
            "offset.flush.interval.ms": 1000,
        }

    def connector_properties(self, prefix):
        has_schemas = prefix == self.with_schemas
        properties = {
            "name": prefix,
            "topic.prefix": prefix,
            # The broker creates no topics by itself, so Connect has to ask for them.
            "topic.creation.default.partitions": self.partitions,
            "topic.creation.default.replication.factor": 1,
            "poll.interval.ms": 50,
            "skipped.operations": "none",
            "decimal.handling.mode": "precise" if has_schemas else "string",
        }
        for part in ("key", "value"):
            properties[f"{part}.converter"] = JSON_CONVERTER
            properties[f"{part}.converter.schemas.enable"] = str(has_schemas).lower()
        return properties | self.database_properties(prefix) | self.settings

    def write_properties(self, name, properties):
        path = self.directory / f"{name}.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        return path

    def start(self):
        """Returns when all snapshots have been read, so that later writes arrive as changes."""
        files = [self.write_properties("worker", self.worker_properties())]
        files += [self.write_properties(p, self.connector_properties(p)) for p in self.prefixes]
        with open(self.directory / "output", "a") as output:
            command = [SCRIPT, *self.flags, str(self.port), *files]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        eventually(self.is_streaming, 240)

    def check(self):
        """Fails if the worker has ended, or a connector has failed."""
        assert self.process.poll() is None, (self.directory / "output").read_text()
        try:
            statuses = self.get("connectors?expand=status", timeout=5).text
        except (requests.ConnectionError, requests.Timeout):
            return
        assert '"FAILED"' not in statuses, statuses

    def get(self, path, timeout=60):
        with requests.Session() as http:
            http.trust_env = False
            return http.get(f"http://127.0.0.1:{self.port}/{path}", timeout=timeout)

    def have_stored(self, condition):
        """Whether each connector has stored a position that meets `condition`.

        Connect stores a position only once Kafka has acknowledged all the records before it.
        """
        self.check()
        answers = (self.get(f"connectors/{prefix}/offsets").json() for prefix in self.prefixes)
        return all(any(condition(each["offset"]) for each in a["offsets"]) for a in answers)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def messages(self, prefix, table):
        """All that the table's topic holds now, in order within each partition."""
        self.check()
        name = f"{prefix}.{self.namespace}.{table}"
        topic = self.broker.admin.list_topics(timeout=30).topics.get(name)
        if topic is None:
            return []
        config = {"group.id": prefix, "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer(self.broker.client_config(**config, **{"fetch.wait.max.ms": 10}))
        messages, unread = [], set(topic.partitions)
        try:
            consumer.assign([TopicPartition(name, each, OFFSET_BEGINNING) for each in unread])
            while unread:
                message = consumer.poll(60)
                assert message is not None, f"{name} did not answer"
                if error := message.error():
                    assert error.code() == KafkaError._PARTITION_EOF, error
                    unread.discard(message.partition())
                else:
                    messages.append(message)
        finally:
            consumer.close()
        return messages

    def source(self, prefix, tables, into, settings=""):
        """A `[[kafka]]` section for the topics of `tables`."""
        return f"""
            [[kafka]]
            brokers = "{self.broker.address}"
            topic_pattern = '^{prefix}\\.{self.namespace}\\.({"|".join(tables)})$'
            table = "{into}"
            format = "debezium-json"
            {settings}
            [kafka.properties]
            "session.timeout.ms" = 2000
            "heartbeat.interval.ms" = 300
        """

    def catch_up(self, servers, *tables):
        """Waits until each connector's server has read every change of `tables` so far."""
        self.flush()
        for prefix, server in zip(self.prefixes, servers, strict=True):
            server.drained(sum(len(self.messages(prefix, table)) for table in tables))


class Connect(Worker):
    """Its connectors publish every table of a `Postgres`."""

    namespace = "public"

    def database_properties(self, prefix):
        return {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1",
            "database.port": self.database.port,
            "database.user": self.database.user,
            "database.password": self.database.password,
            "database.dbname": self.database.database,
            "plugin.name": "pgoutput",
            "slot.name": prefix,
            "publication.name": prefix,
        }

    def is_streaming(self):
        self.check()
        senders = self.database.rows("SELECT pid FROM pg_stat_replication WHERE state <> 'startup'")
        return len(senders) == len(self.prefixes)

    def flush(self):
        """Waits until Kafka has every change so far, in whatever partition."""
        lsn = int(self.database.execute("SELECT pg_current_wal_insert_lsn() - '0/0'"))
        self.database.execute("""
            CREATE SCHEMA IF NOT EXISTS progress;
            CREATE TABLE IF NOT EXISTS progress.markers (id serial PRIMARY KEY);
            INSERT INTO progress.markers DEFAULT VALUES;
        """)
        eventually(lambda: self.have_stored(lambda offset: offset["lsn"] >= lsn))
