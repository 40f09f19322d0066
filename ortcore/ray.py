"""Running a model over a Ray Data set. This needs the extra: `pip install 'ortcore[ray]'`."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcore._api.arguments import dict_of, instance_of, optional
from ortcore._api.devices.enums import OrtHardwareDeviceType
from ortcore._api.devices.manager import get_ep_devices
from ortcore._api.session.inference_session import InferenceSession, Providers
from ortcore._api.session.options import SessionOptions, as_thread_count
from ortcore._api.warning import warn
from ortcore.errors import InvalidArgument
from ortcore_providers import DiskCache
from ortcore_providers._for_core import CACHE_DIR

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install it with: pip install 'ortcore[ray]'") from None

__all__ = ["Predictor"]


class Predictor:
    """Runs a model on batches. `Dataset.map_batches` makes one, with its session, in each actor."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
    ) -> None:
        """Create the session.

        Unless they are set, the threads match the actor's CPUs, a GPU's provider is used only if
        the actor was given a GPU, and weights are shared through a cache in the user's cache
        folder.

        Args:
            model: The model's path or content.
            inputs: The column for each input. By default it has the input's name.
            outputs: The column for each output to keep. By default all are kept, under their names.
            sess_options: As for `InferenceSession`.
            providers: As for `InferenceSession`.
        """
        resources = _assigned_resources()
        options = copy.copy(
            optional(SessionOptions, sess_options, "sess_options") or SessionOptions()
        )
        if resources is not None and not as_thread_count(options.intra_op_num_threads):
            options.intra_op_num_threads = max(1, int(resources.get("CPU", 1)))
        if CACHE_DIR not in options._config and "ORTCORE_CACHE_DIR" not in os.environ:
            options.add_session_config_entry(CACHE_DIR, DiskCache.default_folder())
        if resources and resources.get("GPU") and not (providers or options.has_providers()):
            providers = _gpu_providers()
        self.session = InferenceSession(model, options, providers)
        """The actor's session."""

        signature = self.session._ortcore.signature
        self._inputs = {each.name: each.name for each in self.session.get_inputs()}
        self._inputs.update(_columns(inputs, "inputs"))
        self._outputs = _columns(outputs, "outputs") or {
            name: name for name in signature.output_names
        }
        for name in self._inputs:
            signature.input_type(name)
        signature.requested(list(self._outputs))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the batch with a column added, or replaced, for each output."""
        batch = dict_of(batch, "batch")
        feed = {name: _column(batch, column, name) for name, column in self._inputs.items()}
        results = self.session.run(list(self._outputs), feed)
        rows = len(next(iter(batch.values())))
        for name, result in zip(self._outputs, results, strict=True):
            shape = result.shape if isinstance(result, np.ndarray) else (len(result),)
            if shape[:1] != (rows,):
                raise InvalidArgument(
                    f"Output {name!r} has the shape {list(shape)}, which is not a column of {rows} "
                    "rows. Leave it out of `outputs`."
                )
        return {**batch, **dict(zip(self._outputs.values(), results, strict=True))}


def _columns(given: object, what: str) -> dict[str, str]:
    columns = dict_of(given, what).items()
    return {name: instance_of(str, column, f"{what}[{name!r}]") for name, column in columns}


def _assigned_resources() -> Mapping[str, float] | None:
    """Return None outside a Ray worker, as when a predictor is tried by hand."""
    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return None
    return dict(ray.get_runtime_context().get_assigned_resources())


def _gpu_providers() -> list[str]:
    gpus = [each for each in get_ep_devices() if each.device.type is OrtHardwareDeviceType.GPU]
    if not gpus:
        warn("Ray gave this actor a GPU, but no provider has one. `ortcore devices` says why.")
    return [device.ep_name for device in gpus[:1]]


def _column(batch: Mapping[str, Any], column: str, name: str) -> Any:
    if column not in batch:
        raise InvalidArgument(
            f"Input {name!r} needs the column {column!r}, but the batch has {list(batch)}. "
            f"Name its column with inputs={{{name!r}: ...}}."
        )
    values = np.asarray(batch[column])
    if values.dtype != object or not any(isinstance(row, np.ndarray) for row in values):
        return values
    # Ray gives a column of lists, as Parquet stores vectors, as an array of arrays.
    if len(shapes := {np.shape(row) for row in values}) > 1:
        raise InvalidArgument(
            f"The rows of column {column!r} have the shapes {sorted(shapes)}. Pad them to one, "
            "and drop those that are null."
        )
    return np.stack(list(values))
