"""A real MySQL server from the PATH, and Debezium's connectors for it."""

import getpass
import os
import secrets
import shutil
import subprocess

from support.debezium import Worker
from support.waiting import eventually, free_ports


class MySql:
    user, database = "root", "shop"

    def __init__(self, directory):
        assert shutil.which("mysqld"), "MySQL is missing: run scripts/test-mirrors"
        self.directory = directory
        [self.port] = free_ports(1)
        self.password = secrets.token_hex(16)
        self.process = None

    def start(self):
        server = ["mysqld", "--no-defaults", f"--user={getpass.getuser()}"]
        server += [f"--datadir={self.directory / 'data'}"]
        result = subprocess.run(
            [*server, "--initialize-insecure"], capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr

        (self.directory / "first.sql").write_text(
            f"ALTER USER {self.user}@localhost IDENTIFIED BY '{self.password}';\n"
            f"CREATE DATABASE {self.database};\n"
        )
        settings = {
            "init-file": self.directory / "first.sql",
            "bind-address": "127.0.0.1",
            "port": self.port,
            "socket": "mysql.sock",
            "mysqlx": "off",
            "default-time-zone": "+00:00",
            "innodb-flush-log-at-trx-commit": 0,
            "sync-binlog": 0,
        }
        server += [f"--{name}={value}" for name, value in settings.items()]
        with open(self.directory / "output", "a") as output:
            self.process = subprocess.Popen(server, stdout=output, stderr=output)
        eventually(self.answers, 120)
        self.execute("CREATE TABLE markers (id SERIAL PRIMARY KEY)")

    def answers(self):
        assert self.process.poll() is None, (self.directory / "output").read_text()
        return self.client("SELECT 1").returncode == 0

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def client(self, sql):
        command = ["mysql", "--no-defaults", "--no-login-paths", "--batch", "--skip-column-names"]
        command += ["--protocol=tcp", "--host=127.0.0.1", f"--port={self.port}"]
        command += ["--default-character-set=utf8mb4", f"--user={self.user}", self.database]
        env = os.environ | {"MYSQL_PWD": self.password}
        return subprocess.run(
            command, input=sql, env=env, capture_output=True, encoding="utf-8", timeout=120
        )

    def execute(self, sql):
        """Gives rows of text. Each statement is a transaction, unless `sql` says BEGIN."""
        result = self.client(sql)
        assert result.returncode == 0, result.stderr
        return [line.split("\t") for line in result.stdout.splitlines()]

    def cells(self, table, expressions):
        """For each row, the bytes that MySQL prints for each expression, or None for NULL."""
        selected = ", ".join(f"HEX(CAST({each} AS BINARY))" for each in expressions)
        rows = self.execute(f"SELECT {selected} FROM {table}")
        return [[None if cell == "NULL" else bytes.fromhex(cell) for cell in row] for row in rows]


class MySqlConnect(Worker):
    """Its connectors publish every table of a `MySql`."""

    flags = ("--mysql",)

    def database_properties(self, prefix):
        return {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.hostname": "127.0.0.1",
            "database.port": self.database.port,
            "database.user": self.database.user,
            "database.password": self.database.password,
            "database.server.id": 100 + self.prefixes.index(prefix),
            "database.include.list": self.database.database,
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": self.directory / f"{prefix}.history",
            # With their defaults, these three change values before Kafka has them.
            "bigint.unsigned.handling.mode": "precise",
            "enable.time.adjuster": "false",
            "value.converter.replace.null.with.default": "false",
        }

    def is_streaming(self):
        self.check()
        commands = [row[4] for row in self.database.execute("SHOW PROCESSLIST")]
        return sum(each.startswith("Binlog Dump") for each in commands) == len(self.prefixes)

    def flush(self):
        """Waits until Kafka has every change so far, in whatever partition."""
        [[file, position, *_]] = self.database.execute("SHOW BINARY LOG STATUS")
        self.database.execute("INSERT INTO markers VALUES ()")
        end = (file, int(position))
        eventually(lambda: self.have_stored(lambda offset: (offset["file"], offset["pos"]) >= end))
