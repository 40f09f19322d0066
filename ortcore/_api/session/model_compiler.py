"""`ModelCompiler`, which writes a model whose partitions are compiled ahead of time."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ortcore._api.arguments import as_count, flag, instance_of, optional, path_text
from ortcore._api.devices.manager import SessionManager
from ortcore._api.enumeration import Enumeration
from ortcore._api.session.building import build
from ortcore._api.session.options import GraphOptimizationLevel, SessionOptions
from ortcore._api.session.recipe import Recipe
from ortcore._api.unsupported import COMPILED, refusal, unsupported_method
from ortcore.errors import InvalidArgument, InvalidType, NotImplemented
from ortcore_providers import import_atomically
from ortcore_providers._for_core import publish

if TYPE_CHECKING:
    import onnx

__all__ = ["ModelCompiler", "OrtCompileApiFlags"]


class OrtCompileApiFlags(Enumeration):
    """Settings of a `ModelCompiler`, which can be combined with `|`."""

    NONE = 0
    """The default."""
    ERROR_IF_NO_NODES_COMPILED = 1
    """Raise `Fail` if no provider saves a program, in place of writing an ordinary model."""
    ERROR_IF_OUTPUT_FILE_EXISTS = 2
    """Raise `Fail` if the file exists, even if it is an earlier compiled model."""


class ModelCompiler:
    """Compiles a model into one that loads without compiling.

    Each partition on a provider that can save its programs becomes an EPContext node. The other
    nodes stay as they are.
    """

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL,
        get_initializer_location_func: None = None,
        *,
        manager: SessionManager | None = None,
    ) -> None:
        """Take the settings. Nothing is loaded until one of the methods compiles.

        Args:
            sess_options: The providers, and any sizes for the model's free dimensions.
            input_model_path_or_bytes: The model, as `InferenceSession` takes it.
            embed_compiled_data_into_model: Whether programs go in the model, or in side files.
            external_initializers_file_path: A file beside the compiled model, for the weights of
                the nodes that are not compiled.
            external_initializers_size_threshold: The size in bytes from which a weight goes there.
            flags: Any of `OrtCompileApiFlags`.
            graph_optimization_level: It replaces the level of `sess_options`.
            get_initializer_location_func: Not supported.
            manager: The manager to take providers from, in place of the default one.
        """
        if get_initializer_location_func is not None:
            remedy = "Give an external_initializers_file_path."
            raise NotImplemented(refusal("get_initializer_location_func", remedy))
        if as_count(flags, "flags") > sum(OrtCompileApiFlags):
            raise InvalidArgument(f"flags is {flags!r}, but must combine OrtCompileApiFlags.")
        self._flags = int(flags)
        self._options = instance_of(SessionOptions, sess_options, "sess_options")
        manager = optional(SessionManager, manager, "manager") or SessionManager.default()
        self._registry = manager._registry
        options = sess_options._with(
            graph_optimization_level=graph_optimization_level, enable_profiling=False
        )
        try:
            self._recipe = Recipe.of(input_model_path_or_bytes, options, [], False, self._registry)
        except InvalidType as error:
            raise InvalidType(str(error).replace("path_or", "input_model_path_or", 1)) from None
        self._embed = flag(embed_compiled_data_into_model, "embed_compiled_data_into_model")
        data_file = external_initializers_file_path
        self._data_file = (
            "" if data_file is None else path_text(data_file, "external_initializers_file_path")
        )
        self._threshold = as_count(
            external_initializers_size_threshold, "external_initializers_size_threshold"
        )
        self._nominal_path = ""

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """Write the compiled model, by default as `NAME_ctx.onnx` beside the original.

        It replaces an earlier compiled model, but no other file that has content.
        """
        path = output_model_path
        self._compile("" if path is None else path_text(path, "output_model_path"), in_memory=False)

    def compile_to_bytes(self) -> bytes:
        """Return the compiled model.

        Its programs are embedded, unless `set_ep_context_binary_information` gave them a place.
        """
        return self._compile(self._nominal_path, in_memory=True)

    def compile_to_stream(self, write_function: Callable[[bytes], Any]) -> None:
        """Call `write_function` with what `compile_to_bytes` returns."""
        if not callable(write_function):
            raise InvalidType(f"write_function is {write_function!r:.60}, but must be a function.")
        write_function(self.compile_to_bytes())

    def set_ep_context_binary_information(
        self, output_directory: str | os.PathLike[str], model_name: str
    ) -> None:
        """Say where the side files of a model compiled to bytes go, and how their names start."""
        folder = path_text(output_directory, "output_directory")
        name = os.path.basename(instance_of(str, model_name, "model_name"))
        if not os.path.isdir(folder):
            raise InvalidArgument(f"output_directory is {folder!r}, but must be a folder.")
        if not name:
            raise InvalidArgument(f"model_name is {model_name!r}, but must be a file's name.")
        self._nominal_path = os.path.join(os.getcwd(), folder, name)

    set_ep_context_data_write_func = unsupported_method("set_ep_context_data_write_func", COMPILED)
    """Not supported. It raises `NotImplemented`, with what to use instead."""

    def clear_ep_context_data_write_func(self) -> None:
        """Do nothing, since such a function can never be set."""

    def _compile(self, path: str, in_memory: bool) -> bytes:
        import_atomically("ortcore._api.session.exporting")
        from ortcore._api.session.exporting import CompiledModelWriter, check_entries, default_path

        recipe, flags = self._recipe, self._flags
        check_entries(recipe.options._config)
        embed = self._embed or (in_memory and not path)
        if not path and not in_memory:
            path = default_path(recipe.source, "give compile_to_file one")
        elif not path:
            path = os.path.join(os.path.dirname(self._data_file), "")
        writer = CompiledModelWriter(
            recipe.options,
            path,
            embed,
            os.path.abspath(self._data_file) if os.sep in self._data_file else self._data_file,
            self._threshold,
            "nothing" if flags & OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS else "compiled",
            "raise" if flags & OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED else "write",
            in_memory,
        )
        built = build(recipe, self._registry, lambda: self._options._load_cancelled, export=writer)
        built.executor.close()
        return writer.content


publish("ortcore", [ModelCompiler, OrtCompileApiFlags])
