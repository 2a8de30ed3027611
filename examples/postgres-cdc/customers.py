"""Changes a PostgreSQL table, and prints memwal's copy of it each time that it has caught up."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import psycopg
import requests
from psycopg.rows import DictRow, dict_row

CONNECTOR = "memwal-example"
START = """
    CREATE SCHEMA IF NOT EXISTS memwal_example;
    SET search_path = memwal_example;
    CREATE TABLE IF NOT EXISTS customers (
        id integer PRIMARY KEY, name text NOT NULL, balance numeric(10, 2), joined date,
        status text DEFAULT 'new'
    );
    -- Debezium then sends whole rows, also with large values that an update did not change.
    ALTER TABLE customers REPLICA IDENTITY FULL;
    DELETE FROM customers;
    INSERT INTO customers VALUES (1, 'Ada', 10.50, '2025-01-15'), (2, 'Bo', 0, '2025-02-01');
"""
CHANGES = """
    UPDATE customers SET balance = balance + 5, status = NULL WHERE id = 1;
    DELETE FROM customers WHERE id = 2;
    INSERT INTO customers VALUES (3, 'Cleo', 99.99, '2025-03-09');
"""
QUERY = "SELECT id, name, balance, joined, status FROM customers ORDER BY id"


def register_connector(connect_url: str, database: psycopg.ConnectionInfo) -> None:
    config = {
        "database.hostname": database.host,
        "database.port": str(database.port),
        "database.user": database.user,
        "database.password": database.password,
        "database.dbname": database.dbname,
    } | json.loads(Path(__file__).with_name("connector.json").read_text())
    answer = requests.put(f"{connect_url}/connectors/{CONNECTOR}/config", json=config, timeout=90)
    if not answer.ok:
        sys.exit(f"Kafka Connect refused the connector: {answer.text}")


def as_text(rows: list[DictRow]) -> str:
    return "".join(",".join(map(str, row.values())) + "\n" for row in rows)


def await_copy(url: str, database: psycopg.Connection[DictRow]) -> str:
    """Returns memwal's rows once they equal PostgreSQL's."""
    wanted = as_text(database.execute(QUERY).fetchall())
    headers = {"x-api-key": token} if (token := os.getenv("MEMWAL_TOKEN")) else {}
    deadline = time.monotonic() + 120
    while True:
        # This is an error until the first event has created the table.
        answer = requests.post(f"{url}/api/v1/sql", json={"sql": QUERY}, headers=headers)
        if answer.ok and (copy := as_text(answer.json()["rows"])) == wanted:
            return copy
        if answer.status_code in (401, 403) or time.monotonic() > deadline:
            sys.exit(f"memwal answers {answer.text}\nSee `memwal status`, and Connect's log.")
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", default="postgresql://postgres@127.0.0.1:5432/postgres")
    parser.add_argument("--connect", default="http://127.0.0.1:8083", help="Kafka Connect")
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="memwal's address")
    options = parser.parse_args()

    with psycopg.connect(options.postgres, autocommit=True, row_factory=dict_row) as database:
        database.execute(START)
        register_connector(options.connect, database.info)
        print("At first:", await_copy(options.url, database), sep="\n")
        database.execute(CHANGES)
        print("After the changes:", await_copy(options.url, database), sep="\n")


if __name__ == "__main__":
    main()
