"""`IOBinding`: where a session's inputs are read from, and its outputs written to, at each run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from ortcore._api.arguments import instance_of, integer
from ortcore._api.devices.locating import described_memory, named_device
from ortcore._api.devices.memory_info import OrtMemoryInfo
from ortcore._api.session.logs import logs_runs
from ortcore._api.session.options import RunOptions
from ortcore._api.session.state import SessionState
from ortcore._api.values.external import OrtExternalAllocation, borrowed_tensor
from ortcore._api.values.transfers import plain_array, synchronize
from ortcore._api.values.value import OrtValue, to_python
from ortcore._api.values.value_lists import OrtValueVector
from ortcore._api.values.writing import assign, check_apart, check_writable
from ortcore._execution.context import Destination
from ortcore._execution.prepared import PreparedBinding
from ortcore._execution.results import describe_data
from ortcore._memory.copies import tensors_in
from ortcore._memory.device import Memory, owner_of
from ortcore._memory.failed_outputs import register_alias
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import Fail, InvalidArgument, InvalidType, OrtError
from ortcore_providers import Array, Data, Tensor
from ortcore_providers._for_core import Lock, publish

_BUSY = "The IOBinding is in use by another thread. Give each thread its own, from io_binding()."


class Session(Protocol):
    """An `InferenceSession`, as its bindings see it."""

    _ortcore: SessionState


class _Input(NamedTuple):
    data: Data
    reread: OrtValue | None
    """The bound value, if it is not a plain buffer and so must be read before each run."""
    owner: OrtExternalAllocation | None
    """Keeps external memory alive.

    The tensor itself has no owner, because an owner may well hold its binding, and the garbage
    collector cannot see a cycle that passes through a tensor.
    """


class _Output(NamedTuple):
    place: Destination
    value: OrtValue | None = None
    is_rewritten: bool = False
    """Whether `value` is not a plain buffer, and so must be written after each run."""
    owner: OrtExternalAllocation | None = None


def _only_terminates(options: object) -> bool:
    """Whether these are run options that ask for nothing but the means to stop the run."""
    return isinstance(options, RunOptions) and not options._config and not logs_runs(options)


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`, for one thread at a time.

    An input is read at every run, so writes to it in between are seen. A bind that is refused
    changes nothing.
    """

    def __init__(self, session: Session) -> None:
        """Create an empty binding for a session, as `session.io_binding()` does."""
        if not hasattr(session, "_ortcore"):
            raise InvalidType(f"session is {session!r:.80}, but must be an InferenceSession.")
        self._session = session
        self._host = session._ortcore.registry.host
        # Each bind stores one record, so that Ctrl-C finds it either done or not begun.
        self._inputs: dict[str, _Input] = {}
        self._outputs: dict[str, _Output] = {}
        self._results: dict[str, Data] = {}
        self._unfinished: PendingWork | None = None
        # Derived from the records by the next run, and taken out while any of them changes.
        self._prepared: PreparedBinding | None = None
        self._changed = True
        self._in_use = Lock(_BUSY)

    def __reduce__(self) -> NoReturn:
        raise InvalidType(
            "An IOBinding cannot be pickled or copied. Call io_binding() for another."
        )

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Bind an array of any layout. One that cannot be shared is copied again at every run."""
        array = plain_array(arr_on_cpu, "arr_on_cpu")
        self.bind_ortvalue_input(name, OrtValue._over(array, self._host))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind a dense tensor in a device's default memory, which the caller must keep alive."""
        memory = self._memory(device_type, device_id, None)
        self.bind_ortvalue_input(name, self._borrow(memory, element_type, shape, buffer_ptr))

    def bind_external_input(self, name: str, allocation: OrtExternalAllocation) -> None:
        """Bind external memory as an input. The binding keeps its `owner` alive."""
        self._bind_input(name, self._external(allocation), allocation)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind a value, on any device, as an input. It is not copied."""
        self._bind_input(name, ortvalue, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
        memory_info: OrtMemoryInfo | None = None,
    ) -> None:
        """Have each run allocate the output anew, on a device or in the memory `memory_info`.

        With `buffer_ptr`, and only then, `element_type` and `shape` describe a dense tensor there
        that each run writes into, and that the caller must keep alive.
        """
        memory = self._memory(device_type, device_id, memory_info)
        if buffer_ptr is None:
            self._bind_to_memory(name, memory)
        elif element_type is None or shape is None:
            raise InvalidArgument(f"Output {name!r} has a buffer_ptr but no element_type or shape.")
        else:
            self.bind_ortvalue_output(name, self._borrow(memory, element_type, shape, buffer_ptr))

    def bind_external_output(self, name: str, allocation: OrtExternalAllocation) -> None:
        """Have each run write into external memory. The binding keeps its `owner` alive."""
        self._bind_to_value(name, self._external(allocation), allocation)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write into a value.

        It may be an input too. A KV cache or a recurrent state is then updated in place.
        """
        self._bind_to_value(name, ortvalue, None)

    def synchronize_inputs(self) -> None:
        """Wait for all work, other frameworks' included, on the devices that hold the inputs."""
        with self._in_use:
            tensors = tensors_in([bound.data for bound in self._inputs.values()])
            for device in {owner_of(tensor.buffer) for tensor in tensors}:
                if device is not None:
                    synchronize(device)

    def synchronize_outputs(self) -> None:
        """Wait for a run that was told not to wait, and raise its error if it failed."""
        with self._in_use:
            self._finish()

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs in the order of their first binding, without copying them.

        Later runs change only those that were bound to a value or a pointer.
        """
        with self._in_use:
            if self._unfinished is not None and self._unfinished.failure is not None:
                self._finish()
            return [self._output_value(name, bound) for name, bound in self._outputs.items()]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        """Return `get_outputs()` as an `OrtValueVector`."""
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return the last run's outputs, as copies that share nothing."""
        with self._in_use:
            self._finish()
            if missing := [name for name in self._outputs if name not in self._results]:
                raise Fail(
                    f"Output {missing[0]!r} has no value yet. Call run_with_iobinding first."
                )
            return [to_python(self._results[name], self._host, copy=True) for name in self._outputs]

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        with self._in_use:
            self._note_change()
            self._inputs = {}

    def clear_binding_outputs(self) -> None:
        """Unbind every output, and drop the last run's results."""
        with self._in_use:
            self._note_change()
            self._results, self._outputs = {}, {}

    def _run(self, run_options: RunOptions | None) -> None:
        with self._in_use:
            if self._unfinished is not None:
                self._finish()
            self._results = {}  # First, so that the run can reuse what the caller does not hold.
            if run_options is None or _only_terminates(run_options):
                if self._changed:
                    self._prepared, self._changed = self._prepare(), False
                if self._prepared is not None:
                    settings = None if run_options is None else run_options._settings
                    results = self._session._ortcore.executor.run_prepared(self._prepared, settings)
                    if results is not None:
                        self._results = results
                        return
            self._run_plan(run_options)

    def _prepare(self) -> PreparedBinding | None:
        inputs = {name: bound.data for name, bound in self._inputs.items() if not bound.reread}
        places = {name: each.place for name, each in self._outputs.items() if not each.is_rewritten}
        if not places or len(inputs) < len(self._inputs) or len(places) < len(self._outputs):
            return None
        return self._session._ortcore.executor.prepare(inputs, places)

    def _run_plan(self, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidArgument("No output is bound. Call bind_output before running.")
        state, outputs = self._session._ortcore, self._outputs
        rewritten = {
            name: each.value for name, each in outputs.items() if each.value and each.is_rewritten
        }
        if rewritten:
            check_apart({name: each.value for name, each in outputs.items() if each.value})
        inputs = {name: bound.data for name, bound in self._inputs.items()}
        for name, bound in self._inputs.items():
            if bound.reread is not None:
                inputs[name] = bound.reread._data
                state.signature.check_input(name, inputs[name])
        places = {name: bound.place for name, bound in outputs.items()}
        owners = [bound.owner for bound in self._inputs.values()]
        owners += [bound.owner for bound in outputs.values()]
        delivered, self._unfinished = state.execute(
            inputs, places, run_options, may_defer=True, owners=owners
        )
        results = dict(zip(outputs, delivered, strict=True))
        for name, value in rewritten.items():
            self._write_back(name, results[name], value)
        self._results = results

    def _output_value(self, name: str, bound: _Output) -> OrtValue:
        if bound.value is None:
            declared = self._session._ortcore.signature.output_type(name)
            return OrtValue._wrap(self._results.get(name), self._host, declared)
        if (owner := bound.owner) is None:
            return bound.value
        tensor = bound.value._tensor("An output")
        layout = owner.element_type, owner.shape, owner.pointer
        register_alias(owning := borrowed_tensor(tensor.buffer.memory, *layout, owner), tensor)
        return OrtValue._wrap(owning, self._host)

    def _write_back(self, name: str, data: Data, value: OrtValue) -> None:
        if not value.is_tensor():
            value._content = data
        elif isinstance(data, Tensor) and list(data.shape) == value.shape():
            with PendingWork(self._host) as work:
                assign(data, value, work)
        else:
            raise InvalidArgument(
                f"Output {name!r} is {describe_data(data)}, but is bound to an array of shape "
                f"{value.shape()}."
            )

    def _finish(self) -> None:
        if self._unfinished is not None:
            try:
                self._unfinished.finish()
            except OrtError:
                self._results, self._unfinished = {}, None
                raise
            self._unfinished = None

    def _bind_input(self, name: str, value: OrtValue, owner: OrtExternalAllocation | None) -> None:
        with self._in_use:
            data = instance_of(OrtValue, value, "ortvalue")._data
            self._session._ortcore.signature.check_input(instance_of(str, name, "name"), data)
            prepared = self._prepared
            self._note_change()
            self._inputs[name] = _Input(data, None if value._is_plain else value, owner)
            if prepared is not None and value._is_plain and prepared.replace_input(name, data):
                self._prepared, self._changed = prepared, False

    def _bind_to_value(
        self, name: str, value: OrtValue, owner: OrtExternalAllocation | None
    ) -> None:
        with self._in_use:
            data = instance_of(OrtValue, value, "ortvalue")._data
            self._session._ortcore.signature.check_output(instance_of(str, name, "name"), data)
            if value.is_tensor():
                check_writable(value, f"Output {name!r}")
            elif data is None:
                raise InvalidArgument(f"Output {name!r} cannot be bound to {value!r}.")
            if isinstance(data, Tensor) and value._is_plain:
                self._set_output(name, _Output(data, value, False, owner))
            else:
                memory = next(iter([tensor.buffer.memory for tensor in tensors_in(data)]), None)
                self._set_output(name, _Output(self._place(memory), value, True, owner))

    def _bind_to_memory(self, name: str, memory: Memory) -> None:
        with self._in_use:
            self._session._ortcore.signature.check_output(instance_of(str, name, "name"), None)
            self._set_output(name, _Output(self._place(memory)))

    def _place(self, memory: Memory | None) -> Destination:
        return None if memory is self._host.default else memory

    def _set_output(self, name: str, bound: _Output) -> None:
        prepared = self._prepared
        self._note_change()
        self._results.pop(name, None)
        self._outputs[name] = bound
        if (
            prepared is not None
            and not bound.is_rewritten
            and prepared.replace_output(name, bound.place)
        ):
            self._prepared, self._changed = prepared, False

    def _note_change(self) -> None:
        self._prepared, self._changed = None, True

    def _memory(self, device_type: str, device_id: int, info: OrtMemoryInfo | None) -> Memory:
        is_plain = info is None and type(device_type) is str and type(device_id) is int
        if is_plain and device_type == "cpu":
            return self._host.default
        registry, own = self._session._ortcore.registry, self._session._ortcore.devices()
        if info is not None:
            return described_memory(registry, info, own)
        return named_device(registry, device_type, device_id, preferred=own).default

    def _borrow(
        self, memory: Memory, element_type: Any, shape: Sequence[int], pointer: int | None
    ) -> OrtValue:
        address = 0 if pointer is None else integer(pointer, "buffer_ptr")
        return OrtValue._wrap(borrowed_tensor(memory, element_type, shape, address), self._host)

    def _external(self, allocation: OrtExternalAllocation) -> OrtValue:
        instance_of(OrtExternalAllocation, allocation, "allocation")
        memory = self._memory("", 0, allocation.memory_info)
        return self._borrow(memory, allocation.element_type, allocation.shape, allocation.pointer)


publish("ortcore", [IOBinding])
