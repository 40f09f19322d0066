"""A Ray cluster on this machine that listens on, and talks to, 127.0.0.1 alone."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def local_cluster(num_cpus: int | None = None) -> Iterator[None]:
    """Enter this before importing Ray, which reads some of these settings as it is imported."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before local_cluster() could confine it to loopback.")
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, settings):
        # Without this file, Ray asks cloud metadata services where it runs, statistics on or off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        import ray

        with mock.patch.dict(os.environ, HOME=home):
            ray.init(
                "local",
                num_cpus=num_cpus,
                resources={"TPU": 0},  # Of any that it finds, Ray asks a metadata service.
                include_dashboard=False,
                _temp_dir=home,
            )
        try:
            yield
        finally:
            ray.shutdown()
