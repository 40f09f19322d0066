"""`DiskCache`: who can read it, and how large it grows."""

import os
import stat
import subprocess
import sys

import pytest

from ortcore_providers import DiskCache, InvalidArgument

CONTENT = bytes(960)  # With its trailer, an entry has 1000 bytes.


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def kept(folder, keys):
    return "".join(key for key in keys if DiskCache(folder).holds(key))


def nbytes(folder):
    return sum(path.stat().st_size for path in (folder / "v1").iterdir())


@pytest.mark.parametrize("umask", [0, 0o022, 0o277], ids=oct)
def test_what_it_makes_is_private_and_the_users_folder_is_left_alone(tmp_path, umask):
    tmp_path.chmod(0o755)
    before = os.umask(umask)
    try:
        DiskCache(tmp_path / "new/cache").write("a", CONTENT)
    finally:
        os.umask(before)
    assert [mode(path) for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o700, 0o700, 0o600]
    assert mode(tmp_path) == 0o755
    assert DiskCache(tmp_path / "new/cache").read("a").numpy().tobytes() == CONTENT


def test_a_public_cache_becomes_private_even_if_it_is_only_read(tmp_path):
    DiskCache(tmp_path).write("a", CONTENT)
    (entry,) = (tmp_path / "v1").iterdir()
    entry.chmod(0o444)
    entry.parent.chmod(0o755)
    assert DiskCache(tmp_path).read("a") is not None
    assert (mode(entry.parent), mode(entry)) == (0o700, 0o600)


def test_a_read_only_cache_stays_read_only_as_it_becomes_private(tmp_path):
    DiskCache(tmp_path).write("a", CONTENT)
    (tmp_path / "v1").chmod(0o555)
    assert DiskCache(tmp_path).read("a") is not None
    assert mode(tmp_path / "v1") == 0o500


def test_a_broken_symlink_in_an_entrys_place_is_replaced(tmp_path):
    DiskCache(tmp_path).write("a", CONTENT)
    (entry,) = (tmp_path / "v1").iterdir()
    entry.unlink()
    entry.symlink_to(tmp_path / "gone")
    DiskCache(tmp_path).write("a", CONTENT)
    assert DiskCache(tmp_path).read("a").numpy().tobytes() == CONTENT
    assert not (tmp_path / "gone").exists()


def test_the_users_own_v1_folder_keeps_its_mode_and_its_files(tmp_path):
    (theirs := tmp_path / "v1/model.onnx").parent.mkdir()
    theirs.write_bytes(bytes(5000))
    theirs.chmod(0o644)
    theirs.parent.chmod(0o755)
    for key in "abc":
        DiskCache(tmp_path, max_nbytes=1500).write(key, CONTENT)
    assert (mode(theirs.parent), mode(theirs), kept(tmp_path, "abc")) == (0o755, 0o644, "c")


def test_another_users_cache_is_neither_believed_nor_written(tmp_path, monkeypatch):
    DiskCache(tmp_path).write("a", CONTENT)
    if os.geteuid() == 0:
        os.chown(tmp_path / "v1", 4242, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 4242)
    with pytest.warns(UserWarning, match="belongs to another user"):
        cache = DiskCache(tmp_path)
    cache.write("b", CONTENT)
    assert (cache.read("a"), nbytes(tmp_path)) == (None, 1000)


def test_the_entry_used_longest_ago_goes_first_and_stays_mapped(tmp_path):
    for key in "abc":
        DiskCache(tmp_path).write(key, CONTENT)
    mapped = DiskCache(tmp_path).read("b")
    for key in "ca":
        DiskCache(tmp_path).read(key)
    DiskCache(tmp_path, max_nbytes=3500).write("d", CONTENT)
    assert kept(tmp_path, "abcd") == "acd"
    assert mapped.numpy().tobytes() == CONTENT


def test_a_session_larger_than_the_limit_keeps_what_fits_and_warns_once(tmp_path):
    cache = DiskCache(tmp_path, max_nbytes=2500, warn=(warned := []).append)
    for key in "abcd":
        cache.write(key, CONTENT)
    assert (kept(tmp_path, "abcd"), len(warned)) == ("ab", 1)
    assert "session.cache_max_bytes" in warned[0]


def test_an_entry_that_can_never_fit_evicts_nothing(tmp_path):
    DiskCache(tmp_path).write("a", CONTENT)
    with pytest.warns(UserWarning, match="limited to 2000 bytes"):
        DiskCache(tmp_path, max_nbytes=2000).write("b", CONTENT * 3)
    assert kept(tmp_path, "ab") == "a"


def test_abandoned_temporary_files_go_and_those_being_written_stay(tmp_path):
    (tmp_path / "v1").mkdir()
    for name in ("tmpold.partial", "tmpnew.partial"):
        (tmp_path / "v1" / name).write_bytes(CONTENT)
    os.utime(tmp_path / "v1/tmpold.partial", (0, 0))
    DiskCache(tmp_path).write("a", CONTENT)
    assert [path.name for path in tmp_path.glob("v1/*.partial")] == ["tmpnew.partial"]


def test_processes_that_evict_each_others_entries_read_only_whole_ones(tmp_path):
    code = """if True:
        import sys
        from ortcore_providers import DiskCache
        for key in [*range(40)] * 5:
            cache, content = DiskCache(sys.argv[1], max_nbytes=10000), bytes([key]) * 960
            cache.write(key, content)
            found = cache.read(key)
            assert found is None or found.numpy().tobytes() == content
    """
    workers = [subprocess.Popen([sys.executable, "-Werror", "-c", code, tmp_path]) for _ in "abc"]
    assert [worker.wait(60) for worker in workers] == [0, 0, 0]
    assert 0 < nbytes(tmp_path) <= 12000  # Each of the others may have been writing one entry.


def test_the_config_entries_override_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("ORTCORE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("ORTCORE_CACHE_MAX_BYTES", "1500")
    assert DiskCache.from_config({}) is None
    assert DiskCache.from_config({"session.cache_dir": ""}, on_by_default=True) is None
    for key, config in [("a", {}), ("b", {}), ("c", {"session.cache_max_bytes": "2500"})]:
        DiskCache.from_config(config, on_by_default=True).write(key, CONTENT)
    assert kept(tmp_path / "ortcore", "abc") == "bc"


@pytest.mark.parametrize("limit", ["", "0", "-1", "1e9", "2GB"])
def test_a_bad_limit_is_named(tmp_path, limit):
    config = {"session.cache_dir": str(tmp_path), "session.cache_max_bytes": limit}
    with pytest.raises(InvalidArgument, match=f"session.cache_max_bytes is '{limit}'"):
        DiskCache.from_config(config)
