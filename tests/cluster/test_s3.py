"""Tests of the main suite, run again with the data on S3."""

# pytest collects the tests that are imported here.
# ruff: noqa: F401

import pytest

import test_durability
import test_indexes
from test_collection import (
    test_optimize_leaves_only_fences_and_the_latest_version,
    test_retain_tags_and_branches_keep_their_versions,
)
from test_compaction import test_small_and_dirty_fragments_are_compacted_unasked
from test_damage import test_check_passes_beside_a_server_under_load
from test_durability import test_a_replaced_writer_gets_nothing_acknowledged_even_after_collection
from test_evolution import test_values_widen_their_columns
from test_kafka_offsets import (
    test_latest_is_fixed_once_and_new_partitions_start_at_their_first_record,
    test_pause_reset_and_resume,
)
from test_lance_mem_wal import (
    test_lances_scanner_reads_our_generations,
    test_lances_writer_replays_our_log,
    test_we_merge_and_replay_what_lances_writer_left,
)
from test_patches import test_a_backfill_comes_over_earlier_writes_and_under_later_ones
from test_purge import test_no_file_has_the_text_of_one_deleted_row_in_300
from test_roles import test_sync_and_optimize_through_a_writer_wait_for_the_merger
from test_sql import test_the_command_gives_the_same_answer_with_and_without_a_server
from test_tables import (
    test_a_dropped_table_leaves_no_rows_to_its_successor,
    test_deletes_work_with_nested_and_required_columns,
)
from test_tags_and_restore import (
    test_pylance_reads_our_tags_and_branches,
    test_we_read_pylances_tags_and_branches,
)
from test_takeover import test_a_takeover_under_load_loses_nothing_and_is_final
from test_writes import test_a_repeat_writes_nothing_across_crashes_and_flushes


@pytest.fixture(autouse=True)
def credentials(s3, monkeypatch):
    """For the commands and scripts that these tests run by themselves."""
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)


def test_sigkill_at_random_moments_loses_nothing(serve):
    test_durability.test_sigkill_at_random_moments_loses_nothing(serve, seed=2, shards=4)


def test_all_four_types_of_index_follow_upserts_deletes_and_compaction(serve):
    test_indexes.test_all_four_types_follow_upserts_deletes_and_compaction(serve, False)
