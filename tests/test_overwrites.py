"""An overwrite numbers the columns anew, so rows written before it must not land after it."""

import lance
import pyarrow as pa
import pytest

from support.server import arrow_bytes, error, memwal, ok
from support.waiting import eventually

OTHER = pa.table({"id": [7], "name": ["theirs"]})


def leave_unmerged(server, disk, level, row):
    server.write(row)
    if level == "generation":
        with disk.during("fail", "/t.lance/_transactions"):
            error(server.call("POST", "tables/t/sync"), 503)
            server.kill()
    server.kill()


@pytest.mark.parametrize("level", ["log", "generation"])
@pytest.mark.parametrize("keeps_rows", [True, False])
def test_an_overwrite_while_the_server_is_down_takes_no_row_into_other_columns(
    serve, disk, level, keeps_rows
):
    server = serve(env=disk.env)
    server.create(freshness="1h")
    leave_unmerged(server, disk, level, {"id": 1, "v": "ours"})
    before = server.dataset().version
    lance.write_dataset(OTHER, server.path(), mode="overwrite")
    server.start()
    assert "other columns" in error(server.call("POST", "tables/t/sync"), 503)["message"]

    if keeps_rows:
        server.dataset(version=before).restore()
    elif level == "log":
        assert memwal("repair", "t", "--yes", "--data", server.data).returncode == 0
    ok(server.call("POST", "tables/t/resume"))
    wanted = [{"id": 1, "v": "ours"}] if keeps_rows else OTHER.to_pylist()
    assert server.synced().to_pylist() == wanted


def test_an_overwrite_can_be_undone_by_a_restore(server):
    server.create(freshness="1h")
    server.upsert({1: "old"})
    before = server.sync()
    ok(server.request("POST", "/v1/table/t/create?mode=overwrite", data=arrow_bytes(OTHER)))
    server.write({"id": 8, "name": "unmerged"})
    server.dataset(version=before).restore()
    eventually(lambda: server.call("POST", "tables/t/sync").status_code == 503)
    ok(server.call("POST", "tables/t/resume"))
    assert server.synced().to_pylist() == [{"id": 1, "v": "old"}]


def test_a_key_that_another_program_made_nullable_takes_no_null(server):
    server.create()
    server.upsert({0: "zero"})
    server.sync()
    server.dataset().alter_columns({"path": "id", "nullable": True})
    server.sync()
    assert error(server.post({"id": None, "v": "no key"}), 422)["column"] == "id"
    assert server.rows() == {0: "zero"}
