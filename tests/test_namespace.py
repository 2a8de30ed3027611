"""The Lance Namespace routes, through pylance's `RestNamespace`."""

import gzip

import pyarrow as pa
import pytest
from lance.namespace import RestNamespace
from lance_namespace import errors
from lance_namespace_urllib3_client import models

from support.server import arrow_bytes, by_key, ok

KEY = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key:position": "1"})
SCHEMA = pa.schema([KEY, ("v", pa.string()), ("vector", pa.list_(pa.float32(), 2))])


def body(values):
    rows = [{"id": key, "v": v, "vector": [key, 0]} for key, v in values.items()]
    return arrow_bytes(pa.Table.from_pylist(rows, SCHEMA))


def create(namespace, values, name="t", **options):
    namespace.create_table(models.CreateTableRequest(id=[name], **options), body(values))


def query(namespace, **fields):
    request = models.QueryTableRequest.from_dict({"id": ["t"], "k": 10, "vector": {}} | fields)
    return pa.ipc.open_file(namespace.query_table(request).data).read_all()


@pytest.fixture
def namespace(server):
    return RestNamespace(uri=server.url)


def test_tables_are_created_described_listed_and_dropped(namespace):
    for name in "tsu":
        create(namespace, {1: "a"}, name)
    first = namespace.list_tables(models.ListTablesRequest(id=[], limit=2))
    rest = namespace.list_tables(models.ListTablesRequest(id=[], page_token=first.page_token))
    assert (first.tables, rest.tables, rest.page_token) == (["s", "t"], ["u"], None)
    request = models.DescribeTableRequest(id=["t"], load_detailed_metadata=True)
    fields = namespace.describe_table(request).var_schema.fields
    types = {field.name: field.type.type for field in fields}
    assert types == {"id": "int64", "v": "utf8", "vector": "fixed_size_list"}

    with pytest.raises(errors.TableAlreadyExistsError):
        create(namespace, {2: "b"})
    create(namespace, {2: "b"}, mode="ExistOk")
    assert by_key(query(namespace)) == {1: "a"}
    create(namespace, {3: "c"}, mode="Overwrite")
    assert by_key(query(namespace)) == {3: "c"}

    namespace.table_exists(models.TableExistsRequest(id=["t"]))
    namespace.drop_table(models.DropTableRequest(id=["t"]))
    with pytest.raises(errors.TableNotFoundError):
        namespace.table_exists(models.TableExistsRequest(id=["t"]))


def test_writes_are_read_at_once(server, namespace):
    create(namespace, {1: "a", 2: "a"})
    namespace.insert_into_table(models.InsertIntoTableRequest(id=["t"]), body({3: "b"}))
    upsert = models.MergeInsertIntoTableRequest(
        id=["t"], on=["id"], when_matched_update_all=True, when_not_matched_insert_all=True
    )
    merged = namespace.merge_insert_into_table(upsert, body({3: "c", 4: "c", 5: "c"}))
    assert (merged.num_updated_rows, merged.num_inserted_rows) == (1, 2)
    namespace.delete_from_table(models.DeleteFromTableRequest(id=["t"], predicate="id IN (1, 5)"))

    counted = models.CountTableRowsRequest(id=["t"], predicate="v = 'c'")
    assert namespace.count_table_rows(counted).count == 2
    assert by_key(query(namespace)) == server.rows() == {2: "a", 3: "c", 4: "c"}


def test_a_reply_names_no_version_that_lacks_its_write(server, namespace):
    def assert_holds(version, expected):
        assert version is None or by_key(server.dataset(version=version).to_table()) == expected

    created = namespace.create_table(models.CreateTableRequest(id=["t"]), body({1: "a"}))
    assert_holds(created.version, {1: "a"})
    deletion = models.DeleteFromTableRequest(id=["t"], predicate="id = 1")
    assert_holds(namespace.delete_from_table(deletion).version, {})
    namespace.insert_into_table(models.InsertIntoTableRequest(id=["t"]), body({2: "b"}))
    request = models.DescribeTableRequest(id=["t"], load_detailed_metadata=True)
    assert_holds(namespace.describe_table(request).version, {2: "b"})


def test_indexes_and_searches(namespace):
    create(namespace, {1: "red shoes", 2: "blue hat", 4: "red hat"})
    index = models.CreateTableIndexRequest
    namespace.create_table_index(index(id=["t"], column="v", index_type="FTS"))
    namespace.create_table_scalar_index(index(id=["t"], column="id", index_type="BTREE"))
    listed = namespace.list_table_indices(models.ListTableIndicesRequest(id=["t"])).indexes
    assert {i.index_name: i.columns for i in listed} == {"v_idx": ["v"], "id_idx": ["id"]}
    request = models.DescribeTableIndexStatsRequest(id=["t"], index_name="id_idx")
    stats = namespace.describe_table_index_stats(request)
    assert (stats.index_type, stats.num_indexed_rows, stats.num_unindexed_rows) == ("BTREE", 3, 0)

    narrowed = {"filter": "id > 1", "prefilter": True, "columns": {"column_names": ["id"]}}
    nearest = query(namespace, vector={"single_vector": [1, 0]}, **narrowed)
    assert nearest.to_pydict() == {"id": [2, 4], "_distance": [1, 9]}
    for text in (
        {"string_query": {"query": "red", "columns": ["v"]}},
        {"structured_query": {"query": {"match": {"terms": "red", "column": "v"}}}},
    ):
        assert by_key(query(namespace, full_text_query=text)) == {1: "red shoes", 4: "red hat"}


def test_an_update_counts_its_rows(namespace):
    create(namespace, {1: "a", 2: "a"})
    request = models.UpdateTableRequest(id=["t"], updates=[["v", "'b'"]], predicate="id = 2")
    assert namespace.update_table(request).updated_rows == 1
    assert by_key(query(namespace)) == {1: "a", 2: "b"}


def test_errors_carry_the_protocols_codes(namespace):
    create(namespace, {1: "a"})
    assert namespace.list_namespaces(models.ListNamespacesRequest(id=[])).namespaces == []
    with pytest.raises(errors.UnsupportedOperationError, match="not supported"):
        namespace.create_namespace(models.CreateNamespaceRequest(id=["other"], mode="merge"))
    with pytest.raises(errors.NamespaceNotFoundError):
        namespace.list_tables(models.ListTablesRequest(id=["other"]))
    with pytest.raises(errors.LanceNamespaceError, match="other"):
        query(namespace, branch="other")
    with pytest.raises(errors.InvalidInputError):
        query(namespace, filter="id >")
    with pytest.raises(errors.LanceNamespaceError, match="extra"):
        unknown = arrow_bytes(pa.table({"id": [2], "extra": [2]}))
        namespace.insert_into_table(models.InsertIntoTableRequest(id=["t"]), unknown)
    with pytest.raises(errors.TableNotFoundError, match="other"):
        namespace.drop_table(models.DropTableRequest(id=["other", "t"]))
    assert by_key(query(namespace)) == {1: "a"}


def test_no_call_adds_a_column_to_a_table_that_evolves(server, namespace):
    server.create()
    with pytest.raises(errors.InvalidInputError, match="vector"):
        namespace.insert_into_table(models.InsertIntoTableRequest(id=["t"]), body({1: "a"}))
    assert list(server.types()) == ["id", "v"]


def test_a_damaged_body_or_option_is_refused_and_changes_nothing(server, namespace):
    create(namespace, {1: "a"})
    whole = body({2: "b"})
    bodies = [b"", b"{}", whole[:40], whole[:-20], whole[:12] + b"\xff" * 300, gzip.compress(whole)]
    merge = "merge_insert?on=id&when_matched_update_all=true"
    calls = [(call, data) for call in ("insert", merge, "create?mode=overwrite") for data in bodies]
    calls += [("query", data) for data in (b"[]", b"{}", b'{"k": -1}', b'{"k": 1, "vector": "a"}')]
    calls += [("delete", b'{"predicate": "%s"}' % text) for text in (b"", b"id", b"absent = 1")]
    calls += [("create_index", b'{"column": "v", "index_type": "IVF_PQ"}'), ("insert?a=b", whole)]
    for call, data in calls:
        assert ok(server.request("POST", f"/v1/table/t/{call}", data=data), 400)["code"] in (0, 13)
    assert server.rows() == {1: "a"}


def test_a_token_is_sent_as_a_header(serve):
    token = "reader-0123456789abcdef"
    server = serve(config=f'[[tokens]]\nname = "reader"\ntoken = "{token}"\nrights = ["read"]')
    listing = models.ListTablesRequest(id=[])
    with pytest.raises(errors.UnauthenticatedError):
        RestNamespace(uri=server.url).list_tables(listing)
    reader = RestNamespace(uri=server.url, **{"header.Authorization": f"Bearer {token}"})
    with pytest.raises(errors.PermissionDeniedError):
        create(reader, {1: "a"})
    assert reader.list_tables(listing).tables == []
