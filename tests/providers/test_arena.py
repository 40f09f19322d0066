from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortcore_providers import Arena, ArenaConfig, Fail, HostAllocator, OutOfMemory
from ortcore_providers._native import Statistics, overlap

KIB = 1 << 10


class Recording(HostAllocator):
    def __init__(self, **attributes):
        self.live = {}
        vars(self).update(attributes)

    def allocate(self, nbytes):
        handle = super().allocate(nbytes)
        self.live[handle] = nbytes
        return handle

    def free(self, handle):
        del self.live[handle]
        super().free(handle)


def make(allocator=None, **config):
    allocator, statistics = allocator or Recording(), Statistics()
    return Arena(allocator, ArenaConfig(**config), statistics), allocator, statistics


@pytest.mark.parametrize("splittable", [True, False])
@pytest.mark.parametrize("pooled", [True, False])
@given(st.lists(st.tuples(st.integers(0, 9000), st.booleans(), st.integers(0, 3)), max_size=60))
def test_live_buffers_never_overlap_and_all_memory_comes_back(splittable, pooled, actions):
    allocator = Recording(splittable=splittable)
    arena, _, statistics = make(allocator, first_block_nbytes=4 * KIB, pooled=pooled)
    streams, live = [0, arena.open_stream(), arena.open_stream()], []
    for nbytes, lasting, choice in actions:
        if choice < 3:
            new = [arena.allocate(nbytes, lasting, streams[choice])]
            assert new[0].address % allocator.alignment == 0
            assert not any(overlap(new[0], other) for other in live)
            live.append(new.pop())
        elif live:
            del live[nbytes % len(live)]
        assert statistics.snapshot()[:2] == (
            sum(buffer.nbytes for buffer in live),
            sum(allocator.live.values()),
        )
    live.clear()
    for stream in streams:
        arena.close_stream(stream)
    arena.shrink()
    assert allocator.live == {}


def test_freed_neighbours_coalesce():
    arena, allocator, _ = make(first_block_nbytes=4 * KIB)
    quarters = [arena.allocate(KIB) for _ in range(4)]
    for index in (2, 0, 1, 0):
        del quarters[index]
    assert arena.allocate(4 * KIB).offset == 0
    assert len(allocator.live) == 1


def test_the_smallest_hole_that_fits_is_taken():
    arena, _, _ = make()
    large, _wall, small, _end = (arena.allocate(n * KIB) for n in (4, 1, 2, 1))
    offset = small.offset
    del large, small
    assert arena.allocate(2 * KIB).offset == offset


def test_what_a_stream_freed_is_reused_only_by_it_until_it_closes():
    arena, _, _ = make(exact=True)
    ours, theirs = arena.open_stream(), arena.open_stream()
    address = arena.allocate(KIB, stream=ours).address

    others = [arena.allocate(KIB, stream=theirs), arena.allocate(KIB)]
    arena.shrink()

    assert address not in [buffer.address for buffer in others]
    assert arena.allocate(KIB, stream=ours).address == address
    arena.close_stream(ours)
    assert arena.allocate(KIB).address == address


def test_a_lasting_buffer_does_not_pin_workspace():
    arena, allocator, _ = make(first_block_nbytes=4 * KIB)
    workspace, kept = arena.allocate(600 * KIB), arena.allocate(8, lasting=True)
    del workspace
    arena.shrink()
    assert list(allocator.live) == [kept.handle]
    assert allocator.live[kept.handle] <= 8 * KIB


@pytest.mark.parametrize(("exact", "sizes"), [(True, [3, 3, 3]), (False, [4, 8])])
def test_extend_strategies(exact, sizes):
    arena, allocator, _ = make(exact=exact, first_block_nbytes=4 * KIB)
    _buffers = [arena.allocate(3 * KIB) for _ in range(3)]
    assert [nbytes // KIB for nbytes in allocator.live.values()] == sizes


def test_the_limit_frees_idle_blocks_first_and_then_names_the_numbers():
    arena, _, _ = make(limit=10 * KIB, exact=True)
    arena.allocate(6 * KIB)
    _held = arena.allocate(8 * KIB)
    with pytest.raises(OutOfMemory, match=r"wanted 4096 bytes with 8192 in use.*limit is 10240"):
        arena.allocate(4 * KIB)
    assert arena.allocate(2 * KIB).nbytes == 2 * KIB


def test_ever_larger_requests_leave_no_trail():
    arena, allocator, _ = make(exact=True, first_block_nbytes=KIB)
    for nbytes in range(64 * KIB, 1024 * KIB, 4 * KIB):
        arena.allocate(nbytes)
    assert sum(allocator.live.values()) < 4 * 1024 * KIB


@pytest.mark.parametrize("nbytes", [1 << 50, (1 << 64) - 1])
def test_a_huge_request_is_an_error(nbytes):
    with pytest.raises(OutOfMemory, match=str(nbytes)):
        make()[0].allocate(nbytes)


def test_a_sealed_arena_refuses_more_and_frees_each_block_with_its_last_buffer():
    arena, allocator, _ = make()
    buffer = arena.allocate(8)
    assert arena.seal()
    with pytest.raises(Fail, match="sealed"):
        arena.allocate(8)
    del buffer
    assert allocator.live == {}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"host_address": lambda handle: handle.address + 4}, "misaligned"),
        ({"host_address": lambda handle: 1 / 0}, "raised ZeroDivisionError in address"),
        ({"allocate": lambda nbytes: None}, "returned None"),
    ],
)
def test_a_faulty_allocator_is_named_and_leaks_nothing(fault, message):
    arena, allocator, statistics = make(Recording(**fault))
    with pytest.raises(Fail, match=message):
        arena.allocate(8)
    assert allocator.live == {}
    assert statistics.snapshot() == (0, 0, 0, 0, 0)


def test_threads_get_buffers_of_their_own():
    arena, _, _ = make(first_block_nbytes=4 * KIB)

    def fill_and_check(thread):
        views = [arena.allocate(1 + 37 * size).numpy() for size in range(200)]
        for view in views:
            view[:] = thread
        return all((view == thread).all() for view in views)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(fill_and_check, range(16)))


def test_small_workspace_leaves_room_under_a_limit_for_lasting_buffers():
    limited = Arena(HostAllocator(), ArenaConfig(limit=1 << 16), Statistics())
    workspace, lasting = limited.allocate(8), limited.allocate(1 << 15, True)
    assert not overlap(workspace, lasting)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_block_that_took_the_whole_limit_serves_both_lifetimes(lasting):
    arena, _, _ = make(limit=64 * KIB)
    arena.allocate(64 * KIB, lasting)
    first, second = arena.allocate(8, lasting), arena.allocate(32 * KIB, not lasting)
    assert not overlap(first, second)
