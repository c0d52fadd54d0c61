import gc
import os
import pickle
import signal
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offlinekit.fields.field import ArrayField
from offlinekit.storage import cache


class Counting(ArrayField):
    rows_read = 0

    def read(self, start, stop):
        self.rows_read += stop - start
        return super().read(start, stop)


def test_the_value_used_longest_ago_goes_first():
    lru = cache.LruCache(10)
    for key in "abc":
        lru.put(key, key.upper(), 3)
    assert lru.get("a", lambda: "again") == "A"
    lru.put("d", "D", 3)
    assert [lru.pop(key) for key in "abcd"] == ["A", None, "C", "D"]
    assert lru.put("huge", 1, 99) == lru.get("huge", lambda: 2) == 1
    assert pickle.loads(pickle.dumps(lru)).pop("huge") is None


def leave_room(monkeypatch, size):
    monkeypatch.setattr(cache, "BUDGET_BYTES", cache.BUDGET_BYTES - cache.room() + size)


def test_fields_share_the_budget_and_give_it_back(monkeypatch):
    gc.collect()  # What earlier tests reserved must not come back in the middle of this one.
    leave_room(monkeypatch, 150)
    bases = [Counting(np.arange(100, dtype="u1")) for _ in range(2)]
    fields = [cache.CachedField(base, 10) for base in bases]
    for _ in range(3):
        assert [field[:].tolist() for field in fields] == [list(range(100))] * 2
    assert [base.rows_read for base in bases] == [100, 50 + 3 * 50] and cache.room() == 0
    del fields[0]
    assert cache.room() == 100


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("held", ["block", "property"])
def test_a_fork_gets_no_lock_that_another_thread_holds(held):
    entered, may_leave, parent = threading.Event(), threading.Event(), os.getpid()

    class Slow(ArrayField):
        def read(self, start, stop):
            if os.getpid() == parent:
                entered.set()
                may_leave.wait()
            return super().read(start, stop)

    text, numbers = Slow(np.array(["text"], object)), cache.CachedField(Slow(np.arange(3)), 3)
    # Sizing a block of text reads some, inside a cached property.
    work = (lambda: numbers[:].tolist() == [0, 1, 2]) if held == "block" else lambda: text.row_bytes
    thread = threading.Thread(target=work)
    thread.start()
    entered.wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        os._exit(not work())
    may_leave.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@given(st.integers(0, 120), st.lists(st.lists(st.integers(0, 99), max_size=5), max_size=6))
def test_any_reads_within_any_budget(monkeypatch, room, reads):
    monkeypatch.setattr(cache, "recent", cache.LruCache(10))
    leave_room(monkeypatch, room)
    field = cache.CachedField(ArrayField(np.arange(100, dtype="u1")), 7)
    for rows in reads:
        assert field.take(np.array(rows, np.int64)).tolist() == rows
        start, stop = min(rows, default=0), max(rows, default=0)
        assert field.read(start, stop).tolist() == list(range(start, stop))
    assert cache.room() >= 0
