"""Repeats of a `?replace=` that met other writes, or was cut off. The store sets the order."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.proxy import refusal
from support.server import ok
from support.waiting import eventually

OLD = dict.fromkeys(range(40), "a")


def replace(server):
    headers = {"idempotency-key": "k"}
    return server.post([{"id": 0, "v": "a new"}], headers=headers, replace="v LIKE 'a%'")


class Log:
    """Numbers the next log entries from 1. One can be held, and the server killed before one."""

    def __init__(self, server, proxy, hold=None, kill_at=None):
        self.server, self.hold, self.kill_at = server, hold, kill_at
        self.numbers = itertools.count(1)
        self.is_held, self.may_go_on = threading.Event(), threading.Event()
        proxy.answer = self.answer

    def answer(self, request):
        if request.is_conditional_put("/wal/"):
            number = next(self.numbers)
            if number == self.hold:
                self.is_held.set()
                self.may_go_on.wait(25)
            if self.kill_at and number >= self.kill_at:
                self.server.kill()
                return refusal(503, "ServiceUnavailable")
        return request.forward()


def assert_a_repeat_changes_nothing(server, reply):
    server.upsert(dict.fromkeys(range(100, 140), "a later"))
    expected = server.rows()
    assert ok(replace(server)) == reply
    server.crash_and_restart()
    assert ok(replace(server)) == reply
    assert server.rows() == expected


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_rows_that_changed_during_a_replace_are_deleted_and_counted_once(serve, proxy, is_cut_off):
    server = serve(env=proxy.env)
    server.create(shards=1, freshness="1h")
    server.upsert(OLD)
    # The entries are the other write, the replace, and its second round.
    log = Log(server, proxy, hold=1, kill_at=3 if is_cut_off else None)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(server.upsert, {1: "a changed", 2: "b"})
        eventually(log.is_held.is_set)
        replacing = pool.submit(replace, server)
        time.sleep(2)  # It reads the old rows, and then waits behind the other write.
        log.may_go_on.set()
        other.result()
    if is_cut_off:
        assert replacing.exception() is not None
        log.kill_at = None
        reply = ok(replace(server.start()))
    else:
        reply = ok(replacing.result())
    assert (reply["accepted"], reply["deleted"]) == (1, 38)
    assert server.rows() == {0: "a new", 2: "b"}
    assert_a_repeat_changes_nothing(server, reply)


def test_a_repeat_completes_a_replace_even_if_other_shards_have_nothing_left_to_delete(
    serve, proxy
):
    server = serve(env=proxy.env)
    server.create(shards=4, freshness="1h")
    server.upsert(OLD)
    log = Log(server, proxy, kill_at=2)
    with pytest.raises(OSError):
        replace(server)
    log.kill_at = None
    left = server.start().rows().keys() - {0}
    assert 0 < len(left) < 39
    server.delete(left)
    reply = ok(replace(server))
    assert (reply["accepted"], reply["deleted"]) == (1, 39 - len(left))
    assert server.rows() == {0: "a new"}
    assert_a_repeat_changes_nothing(server, reply)
