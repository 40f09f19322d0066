"""External data in the folders that huggingface_hub lays out."""

import os

import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore.errors import InvalidGraph, NoSuchFile
from tests.support.models import ramp, save, weighted

MODEL_HASH, DATA_HASH = "a" * 64, "b" * 64


def move_and_link(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target).resolve(strict=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def snapshot(cache, shared=(), folder="", location="w.bin"):
    """Return the model's path. The files whose hashes are in `shared` go to the shared store."""
    repository = cache / "models--owner--name"
    path = repository / "snapshots" / ("0" * 40) / folder / "m.onnx"
    save(weighted("Add", ramp(4)), path, location)
    for file, digest in ((path, MODEL_HASH), (path.with_name(location), DATA_HASH)):
        move_and_link(file, blob := repository / "blobs" / digest)
        if digest in shared:
            move_and_link(blob, cache / "blobs" / digest[:2] / digest)
    return path


def check(*arguments):
    (y,) = ortcore.InferenceSession(*arguments).run(None, {"x": ramp(4)})
    assert_array_equal(y, 2 * ramp(4))


@pytest.mark.parametrize("folder", ["", "onnx"])
@pytest.mark.parametrize("shared", [(), [MODEL_HASH], [DATA_HASH], [MODEL_HASH, DATA_HASH]])
def test_either_file_may_be_in_the_repository_or_the_shared_store(tmp_path, shared, folder):
    check(snapshot(tmp_path, shared, folder))


def test_the_cache_may_be_reached_through_a_link_or_named_as_the_folder(tmp_path):
    path = snapshot(tmp_path / "disk", [DATA_HASH])
    (tmp_path / "hub").symlink_to("disk")
    check(tmp_path / "hub" / path.relative_to(tmp_path / "disk"))
    options = ortcore.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(path.parent))
    check(path.read_bytes(), options)


@pytest.mark.parametrize(
    ("moved", "target"),
    [
        (f"models--owner--name/blobs/{DATA_HASH}", "token"),
        (f"models--owner--name/blobs/{DATA_HASH}", "blobs/bb/notes"),
        (f"models--owner--name/blobs/{DATA_HASH}", f"../blobs/bb/{DATA_HASH}"),
        (f"models--owner--name/blobs/{DATA_HASH}", f"models--other--name/blobs/{DATA_HASH}"),
        ("models--owner--name/blobs", "../elsewhere/blobs"),
    ],
)
def test_a_blob_that_leads_elsewhere_is_refused(tmp_path, moved, target):
    cache = tmp_path / "hub"
    path = snapshot(cache)
    move_and_link(cache / moved, (cache / target).resolve())
    if moved.endswith("blobs"):  # Data beside the target of the model's own link is allowed.
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content)
    with pytest.raises(InvalidGraph, match="leads outside"):
        check(path)


@pytest.mark.parametrize("moved", ["blobs", "blobs/bb", f"blobs/bb/{DATA_HASH}"])
def test_a_shared_store_that_leads_elsewhere_is_refused(tmp_path, moved):
    path = snapshot(tmp_path / "hub", [DATA_HASH])
    move_and_link(tmp_path / "hub" / moved, tmp_path / "elsewhere" / moved)
    with pytest.raises(InvalidGraph, match="leads outside"):
        check(path)


def test_a_model_in_the_shared_store_cannot_name_its_neighbours_there(tmp_path):
    neighbour = "aa" + "c" * 62
    path = snapshot(tmp_path, [MODEL_HASH], location=neighbour)
    (tmp_path / "blobs" / "aa" / neighbour).write_bytes(ramp(4).tobytes())
    path.with_name(neighbour).unlink()
    with pytest.raises(NoSuchFile, match="missing"):
        check(path)
