"""`IOBinding`: where a session's inputs are read from, and its outputs written to, at each run."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar

from ortcore._api.arguments import instance_of, integer
from ortcore._api.external import OrtExternalAllocation, borrowed_tensor
from ortcore._api.locating import described_memory, named_device
from ortcore._api.memory_info import OrtMemoryInfo
from ortcore._api.transfers import plain_array, synchronize
from ortcore._api.value import OrtValue, to_python
from ortcore._api.value_lists import OrtValueVector
from ortcore._api.writing import assign, check_apart, check_writable
from ortcore._execution.context import Destination
from ortcore._execution.direct import Prepared
from ortcore._execution.results import describe_data
from ortcore._forking import watch_forks
from ortcore._memory.copies import tensors_in
from ortcore._memory.device import owner_of
from ortcore._memory.memory import Memory
from ortcore._memory.spoilage import share_fate
from ortcore._memory.work import Work
from ortcore.errors import Fail, InvalidArgument, InvalidType
from ortcore_providers import Array, Data, Tensor

if TYPE_CHECKING:
    from ortcore._api.options import RunOptions
    from ortcore._api.session import InferenceSession

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BUSY = "The IOBinding is in use by another thread. Give each thread its own, from io_binding()."


def _alone(
    method: Callable[Concatenate[IOBinding, Arguments], Result],
) -> Callable[Concatenate[IOBinding, Arguments], Result]:
    @functools.wraps(method)
    def guarded(self: IOBinding, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (in_use := self._in_use).acquire(blocking=False):
            raise Fail(_BUSY)
        try:
            return method(self, *args, **kwargs)
        finally:
            in_use.release()

    return guarded


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`, for one thread at a time.

    An input is read at every run, so writes to it in between are seen. A bind that is refused
    changes nothing.
    """

    def __init__(self, session: InferenceSession) -> None:
        if not hasattr(session, "_ortcore"):
            raise InvalidType(f"session is {session!r:.80}, but must be an InferenceSession.")
        self._session = session
        self._host = session._ortcore.registry.host
        self._inputs: dict[str, Data] = {}
        self._outputs: dict[str, Destination] = {}
        self._output_values: dict[str, OrtValue] = {}
        # Values that are not plain buffers are read before each run, and written after it.
        self._reread: dict[str, OrtValue] = {}
        self._rewritten: dict[str, OrtValue] = {}
        # The collector cannot see through a tensor, and an owner may well hold its binding. So the
        # tensors here have no owner, and these keep the memory alive.
        self._external_inputs: dict[str, OrtExternalAllocation] = {}
        self._external_outputs: dict[str, OrtExternalAllocation] = {}
        self._results: dict[str, Data] = {}
        self._unfinished: Work | None = None
        self._prepared: Prepared | None = None
        self._changed = True
        self._in_use = threading.Lock()
        watch_forks(self)

    def after_fork(self) -> None:
        self._in_use = threading.Lock()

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
        self.bind_ortvalue_input(name, self._external(allocation))
        self._external_inputs[name] = allocation

    @_alone
    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        data = instance_of(OrtValue, ortvalue, "ortvalue")._data
        self._session._ortcore.signature.check_input(instance_of(str, name, "name"), data)
        self._inputs[name] = data
        self._reread.pop(name, None)
        self._external_inputs.pop(name, None)
        if not ortvalue._is_plain:
            self._reread[name] = ortvalue
        self._note_change()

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
        self.bind_ortvalue_output(name, self._external(allocation))
        self._external_outputs[name] = allocation

    @_alone
    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write into a value. It may be an input too."""
        data = instance_of(OrtValue, ortvalue, "ortvalue")._data
        self._session._ortcore.signature.check_output(instance_of(str, name, "name"), data)
        if ortvalue.is_tensor():
            check_writable(ortvalue, f"Output {name!r}")
        elif data is None:
            raise InvalidArgument(f"Output {name!r} cannot be bound to {ortvalue!r}.")
        if isinstance(data, Tensor) and ortvalue._is_plain:
            self._set_output(name, data)
        else:
            memories = [tensor.buffer.memory for tensor in tensors_in(data)]
            self._set_output(name, next(iter(memories), None))
            self._rewritten[name] = ortvalue
        self._output_values[name] = ortvalue

    @_alone
    def synchronize_inputs(self) -> None:
        """Wait for all work, other frameworks' included, on the devices that hold the inputs."""
        tensors = tensors_in(list(self._inputs.values()))
        for device in {owner_of(tensor.buffer) for tensor in tensors}:
            if device is not None:
                synchronize(device)

    @_alone
    def synchronize_outputs(self) -> None:
        """Wait for a run that was told not to wait, and raise any error that it met."""
        self._finish()

    @_alone
    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs in the order of their first binding, without copying them.

        Later runs change only those that were bound to a value or a pointer.
        """
        if self._unfinished is not None and self._unfinished.failure is not None:
            self._finish()
        return [self._output_value(name) for name in self._outputs]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    @_alone
    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return the last run's outputs, as copies that share nothing."""
        self._finish()
        if missing := [name for name in self._outputs if name not in self._results]:
            raise Fail(f"Output {missing[0]!r} has no value yet. Call run_with_iobinding first.")
        return [to_python(self._results[name], self._host, copy=True) for name in self._outputs]

    @_alone
    def clear_binding_inputs(self) -> None:
        self._inputs, self._reread, self._external_inputs = {}, {}, {}
        self._note_change()

    @_alone
    def clear_binding_outputs(self) -> None:
        self._outputs, self._output_values, self._rewritten, self._results = {}, {}, {}, {}
        self._external_outputs = {}
        self._note_change()

    @_alone
    def _run(self, run_options: RunOptions | None) -> None:
        if self._unfinished is not None:
            self._finish()
        self._results = {}  # First, so that the run can reuse what the caller does not hold.
        session = self._session
        if self._changed and run_options is None:
            if self._outputs and not (self._reread or self._rewritten):
                self._prepared = session._ortcore.executor.prepare(self._inputs, self._outputs)
            self._changed = False
        if run_options is None and self._prepared is not None:
            results = session._ortcore.executor.run_prepared(self._prepared)
            if results is not None:
                self._results = results
                return
        if not self._outputs:
            raise InvalidArgument("No output is bound. Call bind_output before running.")
        if self._rewritten:
            check_apart(self._output_values)
        for name, value in self._reread.items():
            self._inputs[name] = value._data
            session._ortcore.signature.check_input(name, self._inputs[name])
        outputs, self._unfinished = session._ortcore.execute(
            self._inputs, self._outputs, run_options, may_defer=True
        )
        if owners := [*self._external_inputs.values(), *self._external_outputs.values()]:
            self._unfinished.keep(owners)
        self._results = self._write_back(dict(zip(self._outputs, outputs, strict=True)))

    def _output_value(self, name: str) -> OrtValue:
        if (value := self._output_values.get(name)) is None:
            declared = self._session._ortcore.signature.output_type(name)
            return OrtValue._wrap(self._results.get(name), self._host, declared)
        if (owner := self._external_outputs.get(name)) is None:
            return value
        bound = value._tensor("An output")
        layout = owner.element_type, owner.shape, owner.pointer
        share_fate(owning := borrowed_tensor(bound.buffer.memory, *layout, owner), bound)
        return OrtValue._wrap(owning, self._host)

    def _write_back(self, results: dict[str, Data]) -> dict[str, Data]:
        for name, value in self._rewritten.items():
            data = results[name]
            if not value.is_tensor():
                value._content = data
            elif isinstance(data, Tensor) and list(data.shape) == value.shape():
                with Work(self._host) as work:
                    assign(data, value, work)
            else:
                raise InvalidArgument(
                    f"Output {name!r} is {describe_data(data)}, but is bound to an array of shape "
                    f"{value.shape()}."
                )
        return results

    def _finish(self) -> None:
        if (work := self._unfinished) is not None:
            self._unfinished = None
            try:
                work.finish()
            except BaseException:
                self._results = {}
                raise

    @_alone
    def _bind_to_memory(self, name: str, memory: Memory) -> None:
        self._session._ortcore.signature.check_output(instance_of(str, name, "name"), None)
        self._set_output(name, memory)

    def _set_output(self, name: str, place: Destination) -> None:
        self._outputs[name] = None if place is self._host.default else place
        for table in (self._output_values, self._rewritten, self._external_outputs, self._results):
            table.pop(name, None)
        self._note_change()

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
