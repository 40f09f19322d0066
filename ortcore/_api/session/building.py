"""Builds a session's executor from its arguments: load, simplify, open the devices, and plan."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from blake3 import blake3

from ortcore._api import session
from ortcore._api.devices.environment import NO_REFERENCE_VARIABLE, process, variable_is_set
from ortcore._api.session.logs import Log
from ortcore._api.session.options import (
    GraphOptimizationLevel,
    Request,
    SessionOptions,
    as_thread_count,
)
from ortcore._api.session.recipe import Recipe
from ortcore._api.session.seeding import with_seeds
from ortcore._api.session.selection import resolve, select
from ortcore._api.session.signature import Signature
from ortcore._api.warning import warn
from ortcore._discovery.registry import CPU, REFERENCE, Registry
from ortcore._execution.executor import Executor
from ortcore._loading import LoadOptions, Model, ModelFiles, ModelMetadata, load_files
from ortcore._loading.files.fingerprints import Fingerprints
from ortcore._loading.model import COMPILED_MARK
from ortcore._memory.weights import WeightSharing
from ortcore._planning.compiled_session import CompiledSession, DeviceChoice
from ortcore._planning.compiling import CompileSettings
from ortcore._planning.plan import Plan
from ortcore.errors import Fail, ModelLoadCanceled, OrtError, OutOfMemory, Unavailable
from ortcore_providers import DiskCache, import_atomically

if TYPE_CHECKING:
    from ortcore._cache import CachedLoad
    from ortcore._execution.trace import Trace

NO_CPU = "session.disable_cpu_ep_fallback"
NO_LOWERINGS = "session.disable_lowerings"
NO_REFERENCE = "session.disable_reference_fallback"
CONTEXT_ENABLE = "ep.context_enable"
CONTEXT_PATH = "ep.context_file_path"
EXTERNAL_FOLDER = "session.model_external_initializers_file_folder_path"


class Export(Protocol):
    """Writes a compiled model while a session is built."""

    def prepare(self, model: Model, files: ModelFiles) -> Model: ...

    def write(self, model: Model, plan: Plan, files: ModelFiles) -> None: ...


class BuiltSession(NamedTuple):
    executor: Executor
    signature: Signature
    metadata: ModelMetadata
    providers: dict[str, dict[str, str]]
    """The options of each provider, in order."""
    files: Fingerprints
    log: Log
    kept_files: ModelFiles | None = None
    """The model's files, still open, if an `AnyRankPlan` may have to load them again."""


def build(
    recipe: Recipe,
    registry: Registry,
    is_cancelled: Callable[[], bool] = bool,
    *,
    kept_files: ModelFiles | None = None,
    export: Export | None = None,
) -> BuiltSession:
    # Ctrl-C may skip the end of an `np.errstate` block, so the load runs in its own context.
    return contextvars.copy_context().run(
        _build, recipe, registry, is_cancelled, kept_files, export
    )


def _build(
    recipe: Recipe,
    registry: Registry,
    is_cancelled: Callable[[], bool],
    kept_files: ModelFiles | None,
    export: Export | None,
    rebuild_cache: bool = False,
) -> BuiltSession:
    def check_cancelled() -> None:
        if is_cancelled():
            raise ModelLoadCanceled("Loading was stopped by set_load_cancellation_flag(True).")

    check_cancelled()
    options = recipe.options
    log = Log(options)
    trace = _start_trace(options.profile_file_prefix) if options.enable_profiling else None
    started_ns = time.monotonic_ns()
    threads = 0 if options.use_per_session_threads else process.threads
    level = options.graph_optimization_level
    settings = CompileSettings(
        threads=as_thread_count(threads or options.intra_op_num_threads),
        optimize=level > GraphOptimizationLevel.ORT_ENABLE_BASIC,
        config=dict(options._config),
        check_cancelled=check_cancelled,
        lowerings=not options._flag(NO_LOWERINGS),
    )
    if options._operator_libraries:  # Unpickled options may name one that is missing here.
        registry.bridges.operator_libraries(options._operator_libraries)
    loading = _load_options(recipe, registry, settings.threads)
    files = kept_files.duplicate(loading) if kept_files else ModelFiles(recipe.source, loading)
    cache, description = None, "the model"
    try:
        cache = _open_cache(recipe, files, registry, bool(level), rebuild_cache)
        model = cache.model if cache else _load(files, bool(level))
        check_cancelled()
        if export:
            model = export.prepare(model, files)
        if recipe.any_rank and COMPILED_MARK in model.metadata.custom_metadata_map:
            raise Fail("It was compiled for a scalar, and so takes nothing else.")
        description = _describe(recipe.source, model)
        compiled = CompiledSession(registry, description, pool_host=options.enable_cpu_mem_arena)
        try:
            requests = select(registry, recipe.requests, options, model.metadata)
            _open_backends(compiled, registry, requests, recipe)
            sharing = cache.sharing if cache else WeightSharing()
            if not export and not options._operator_libraries:
                settings = settings._replace(sharing=sharing)
            seeded = model._replace(graph=with_seeds(model.graph, process.seed))
            compiled.plan_model(seeded, settings, _why_no_reference(options, requests), sharing)
            if cache:
                cache.save()
            check_cancelled()
            fingerprints = files.fingerprints()
            signature = Signature(model)
            if options.optimized_model_filepath:
                _save(model, signature, files, options)
            if export:
                export.write(model, compiled.plan, files)
            _report_reference(compiled)
            if log.wants(logging.INFO):
                session.log_assignment(log, compiled, description, time.monotonic_ns() - started_ns)
            if trace is not None:
                trace.learn_providers(compiled.plan)
                trace.span("Session", "session_initialization", started_ns, time.monotonic_ns())
            must_keep = signature.scalars and isinstance(recipe.source, str)
            kept = files.duplicate(loading) if must_keep else None
            executor = Executor(compiled, signature.output_names, trace)
        except BaseException:
            compiled.close()
            raise
    except OrtError:
        if cache is None or not cache.is_stale:
            raise
        return _build(recipe, registry, is_cancelled, kept_files, export, rebuild_cache=True)
    except MemoryError as error:
        raise OutOfMemory(f"There is not enough memory to prepare {description}.") from error
    finally:
        files.close()
    providers: dict[str, dict[str, str]] = {}
    for backend in compiled.backends:
        if registry.get(backend.name):  # That of operator libraries cannot be named.
            providers.setdefault(backend.name, dict(backend.options))
    return BuiltSession(executor, signature, model.metadata, providers, fingerprints, log, kept)


def _start_trace(prefix: str) -> Trace:
    import_atomically("ortcore._execution.trace")
    from ortcore._execution.trace import Trace

    return Trace(prefix)


def _load(files: ModelFiles, simplified: bool) -> Model:
    import_atomically("ortcore._simplify")  # A load from the cache does not need it.
    from ortcore._simplify import simplify

    model = load_files(files)
    return (
        simplify(model)
        if simplified or COMPILED_MARK in model.metadata.custom_metadata_map
        else model
    )


def _save(model: Model, signature: Signature, files: ModelFiles, options: SessionOptions) -> None:
    import_atomically("ortcore._api.session.saving")
    from ortcore._api.session.saving import save_model

    sources = [each.path for each in files.fingerprints().values()]
    with contextlib.ExitStack() as stack:
        if signature.scalars:
            # What was folded for scalars is wrong for other ranks, which the saved model takes too.
            again = files.duplicate(files.options._replace(any_rank=True))
            stack.callback(again.close)
            model = _load(again, bool(options.graph_optimization_level))
        path = options.optimized_model_filepath
        save_model(model, signature.inputs, path, options._config, sources)


def _open_cache(
    recipe: Recipe, files: ModelFiles, registry: Registry, simplified: bool, rebuild: bool
) -> CachedLoad | None:
    options = recipe.options
    folder = DiskCache.from_config(options._config, warn=lambda text: warn(text, UserWarning))
    if folder is None:
        return None
    import_atomically("ortcore._cache")
    from ortcore._cache import CachedLoad

    # Libraries and bridged providers give types to operators, but only in the sessions that ask.
    names = {request.name for request in recipe.requests or options._requests}
    bridged = sorted(
        name for name in names if not (entry := registry.get(name)) or entry.is_bridged
    )
    variant = [simplified, bridged, [_file_digest(path) for path in options._operator_libraries]]
    return CachedLoad(
        folder, files, registry, variant, lambda: _load(files, simplified), rebuild=rebuild
    )


def _file_digest(path: str) -> str:
    return blake3().update_mmap(path).hexdigest()


def _load_options(recipe: Recipe, registry: Registry, threads: int) -> LoadOptions:
    options = recipe.options
    names = [request.name for request in recipe.requests or options._requests]
    folder = options._config.get(EXTERNAL_FOLDER)
    # For a compiled model that is given in memory, this entry says where it came from.
    origin = options._config.get(CONTEXT_PATH)
    if origin and not (folder or isinstance(recipe.source, str) or options._flag(CONTEXT_ENABLE)):
        folder = os.path.dirname(origin) or os.curdir
    return LoadOptions(
        external_data_folder=folder,
        external_files=options._files,
        initializers=recipe.initializers,
        dimensions_by_name=options._dimensions_by_name,
        dimensions_by_denotation=options._dimensions_by_denotation,
        type_rules=lambda: registry.session_type_rules(names, options._operator_libraries),
        any_rank=recipe.any_rank,
        read_ahead=threads != 1 and len(os.sched_getaffinity(0)) > 1,
    )


def _describe(source: object, model: Model) -> str:
    if isinstance(source, str | os.PathLike):
        return f"the session of {os.fspath(source)!r}"
    return f"the session of the model {model.metadata.graph_name!r}"


def _open_backends(
    compiled: CompiledSession, registry: Registry, requests: list[Request], recipe: Recipe
) -> None:
    """Open the requested providers, then the CPU.

    If the reference provider is the last of several, it is opened only when a node needs it.
    """
    problems: list[str] = []
    for request in requests:
        try:
            choice = resolve(registry, request)
            if any(backend.device is choice.device for backend in compiled.backends):
                warn(f"{choice.device} is listed twice; the first counts.", UserWarning)
            elif request.name != REFERENCE or request is not requests[-1] or len(requests) == 1:
                compiled.open(choice)
        except Unavailable as error:
            problems.append(str(error))

    cpu_allowed = not recipe.options._flag(NO_CPU)
    nothing_works = requests and len(problems) == len(requests)
    if nothing_works and not (len(requests) > 1 and recipe.may_fall_back and cpu_allowed):
        raise Unavailable(" ".join(problems))
    wants_cpu = not requests or (cpu_allowed and registry.get(CPU) is not None)
    if wants_cpu and all(backend.name != CPU for backend in compiled.backends):
        compiled.open(resolve(registry, Request(CPU)))
    if libraries := recipe.options._operator_libraries:
        entry = registry.bridges.operator_libraries(libraries)
        compiled.open(DeviceChoice(entry.devices[0], entry.provider.options()))
        for backend in compiled.backends:
            with backend.device.calling("loading the custom operator libraries"):
                backend.backend.use_operator_libraries(libraries)
    if problems:
        instead = ", ".join(map(str, compiled.backends)) or REFERENCE
        warn(f"{' '.join(problems)} The session runs on {instead} instead.")


def _why_no_reference(options: SessionOptions, requests: list[Request]) -> str | None:
    # The reference computes on the CPU, so whoever rules that out has ruled it out too.
    asked = any(request.name == REFERENCE for request in requests)
    for key in (NO_REFERENCE,) if asked else (NO_REFERENCE, NO_CPU):
        if options._flag(key):
            return f"The fallback is off: {key} is set."
    if not asked and NO_REFERENCE not in options._config and variable_is_set(NO_REFERENCE_VARIABLE):
        return f"The fallback is off: the environment variable {NO_REFERENCE_VARIABLE} is set."
    return None


def _report_reference(compiled: CompiledSession) -> None:
    """Warn of the nodes that the reference provider runs, unless it was the first choice."""
    counts = collections.Counter(
        node.operator
        for step in compiled.plan.program_steps()
        if step.backend.name == REFERENCE and step.backend is not compiled.backends[0]
        for node in step.partition.nodes
    )
    if counts:
        operators = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
        warn(
            f"{REFERENCE}, which is slow, runs what the other providers declined: {operators}. "
            f"session.explain() gives their reasons; set {NO_REFERENCE} to make this an error."
        )
