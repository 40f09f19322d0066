// ortcore_cpu._native, documented in _native.pyi. No other file of the provider touches Python.
#include <cxxabi.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <map>

#include "engine/helper.h"
#include "engine/step_list.h"
#include "ortcore/python.h"
#include "parallel/float_mode.h"
#include "parallel/parallel_for.h"
#include "simd/isa.h"

namespace ortcore::cpu {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Python ends a daemon thread at exit by unwinding it, which would drop objects without the GIL.
[[noreturn]] void sleep_until_exit() {
  for (;;) pause();
}

class PythonCaller final : public Caller {
 public:
  void release_gil() { thread_ = PyEval_SaveThread(); }
  void take_gil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (const abi::__forced_unwind&) {
      sleep_until_exit();
    }
  }

  template <typename Work>
  void with_gil(const Work& work) {
    const StopScope unchecked(nullptr);  // Polling takes the GIL, which this thread will hold.
    take_gil();
    try {
      work();
    } catch (const abi::__forced_unwind&) {
      sleep_until_exit();
    } catch (...) {
      release_gil();
      throw;
    }
    release_gil();
  }

  void handle_signals() override {
    with_gil([] {
      if (PyErr_CheckSignals()) throw py::error_already_set();
    });
  }

  // A string never changes, so its characters can be read without the GIL.
  std::string_view utf8(Text text, std::string& spare) const override {
    auto* string = static_cast<PyObject*>(text.handle);
    if (!string) return {};
    const size_t length = PyUnicode_GET_LENGTH(string);
    const void* data = PyUnicode_DATA(string);
    if (PyUnicode_IS_ASCII(string)) return {static_cast<const char*>(data), length};
    spare.clear();
    for (size_t index = 0; index < length; ++index) {
      const uint32_t code = PyUnicode_READ(PyUnicode_KIND(string), data, index);
      int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
      spare += char((following ? 0xff80 >> following : 0) | code >> 6 * following);
      while (following--) spare += char(0x80 | (code >> 6 * following & 0x3f));
    }
    return spare;
  }

  void change_case(std::span<Text> texts, bool to_upper) override {
    with_gil([&] {
      const py::object change = py::type::of(py::str()).attr(to_upper ? "upper" : "lower");
      for (Text& text : texts) {
        if (text.handle)
          text = {handle_for(change(py::handle(static_cast<PyObject*>(text.handle))))};
      }
    });
  }

  // Keeps one copy of each distinct string alive until the run ends, and returns its handle.
  PyObject* handle_for(py::handle text) {
    if (!strings_) strings_ = py::dict();
    PyObject* kept = PyDict_SetDefault(strings_.ptr(), text.ptr(), text.ptr());
    if (!kept) throw py::error_already_set();
    return kept;
  }

  py::object python_arena;
  std::vector<py::object> input_strings;  // Another thread may replace them in their array.

 private:
  PyThreadState* thread_ = nullptr;
  py::object strings_;
};

PythonCaller& caller_of(Frame& frame) { return static_cast<PythonCaller&>(frame.caller()); }

// Returns null if `data` is of another kind.
const Tensor* as_tensor(py::handle data) {
  static const py::handle type = py::type::handle_of<Tensor>();
  return py::type::handle_of(data).is(type) ? &data.cast<const Tensor&>() : nullptr;
}

// Returns a list of a string tensor's elements. Its buffer is owned by an array of them.
py::list strings_of(const Tensor& tensor) {
  py::array array = held(tensor.buffer->owner);
  if (!(array.flags() & py::array::c_style)) array = py::array::ensure(array, py::array::c_style);
  if (!array || array.dtype().kind() != 'O' || array.size() != tensor.size()) {
    refuse("A string tensor's buffer does not hold its ", tensor.size(), " strings.");
  }
  py::list strings(array.size());
  for (py::ssize_t index = 0; index < array.size(); ++index) {
    PyObject* item = static_cast<PyObject* const*>(array.data())[index];
    if (!item || !PyUnicode_Check(item))
      refuse("Element ", index, " of a string tensor is not a str.");
    PyList_SET_ITEM(strings.ptr(), index, Py_NewRef(item));
  }
  return strings;
}

void store_strings(Frame& frame, const Tensor& tensor, Slot& slot) {
  auto* handles = reinterpret_cast<PyObject**>(slot.bytes);
  for (py::handle text : strings_of(tensor)) *handles++ = caller_of(frame).handle_for(text);
}

void store_input(Frame& frame, py::handle data, Slot& slot) {
  const Tensor* tensor = as_tensor(data);
  if (!tensor) return frame.hold_object(slot, hold(py::reinterpret_borrow<py::object>(data)));
  if (tensor->element_type != ElementType::String) return frame.hold_input(slot, *tensor);
  frame.allocate(slot, ElementType::String, tensor->shape, Layout::Plain);
  const py::object& strings = caller_of(frame).input_strings.emplace_back(strings_of(*tensor));
  std::copy_n(PySequence_Fast_ITEMS(strings.ptr()), slot.size,
              reinterpret_cast<PyObject**>(slot.bytes));
}

py::object wrap(const Slot& slot, std::shared_ptr<Buffer> buffer) {
  return py::cast(Tensor{std::move(buffer), slot.type, {slot.shape.begin(), slot.shape.end()}});
}

// A dense tensor is a read-only view, whose contents are good only until the slot is released.
py::object view_of(Frame& frame, const Slot& slot) {
  if (slot.layout == Layout::Opaque) return held(slot.storage->object);
  if (slot.type == ElementType::String) {
    py::array strings(py::dtype("O"), slot.size);
    auto* items = static_cast<PyObject**>(strings.mutable_data());
    const py::str empty;
    for (const Text text : std::span(slot.data<Text>(), slot.size)) {
      PyObject* string = text.handle ? static_cast<PyObject*>(text.handle) : empty.ptr();
      Py_XDECREF(std::exchange(*items++, Py_NewRef(string)));
    }
    auto buffer = std::make_shared<Buffer>();
    buffer->borrowed = true;
    buffer->owner = hold(std::move(strings));
    return wrap(slot, std::move(buffer));
  }
  auto buffer = std::make_shared<Buffer>();
  buffer->nbytes = slot.nbytes();
  buffer->host = slot.bytes;
  buffer->address = reinterpret_cast<uintptr_t>(slot.bytes);
  buffer->read_only = buffer->borrowed = true;
  if (Opaque keeper = frame.keeper(slot)) {
    const auto drop = [](void* pointer) { delete static_cast<Opaque*>(pointer); };
    buffer->owner = hold(py::capsule(new Opaque(std::move(keeper)), +drop));
  }
  return wrap(slot, std::move(buffer));
}

void store_object(Call& call, size_t index, const py::object& data) {
  Slot& slot = call.frame().temporary();
  call.frame().hold_object(slot, hold(data));
  call.pass(index, slot);
}

// The keys of a map, from the attribute `strings` or `integers`.
std::vector<py::object> keys_in(const Attributes& attributes) {
  std::vector<py::object> keys;
  for (const std::string& key : attributes.texts("strings")) keys.push_back(py::str(key));
  for (const int64_t key : attributes.integers("integers")) keys.push_back(py::int_(key));
  return keys;
}

// ZipMap's result is a list of dicts, so it is built here.
class ZipMap final : public Step {
 public:
  explicit ZipMap(const Attributes& attributes) : labels_(keys_in(attributes)) {
    for (const py::object& label : labels_) blank_[label] = py::none();
  }

  void run(Call& call) const override {
    const Slot& x = call.input(0);
    if (x.rank() < 1 || x.rank() > 2 || x.shape.back() != std::ssize(labels_) || labels_.empty()) {
      refuse("it takes one or more rows with a score for each of ", labels_.size(), " labels");
    }
    const float* scores = x.data<float>();
    caller_of(call.frame()).with_gil([&] {
      py::list maps;
      for (const float* end = scores + x.size; scores < end;) {
        const auto map = py::reinterpret_steal<py::dict>(PyDict_Copy(blank_.ptr()));
        if (!map) throw py::error_already_set();
        for (const py::object& label : labels_) map[label] = py::float_(*scores++);
        maps.append(map);
        if (PyErr_CheckSignals()) throw py::error_already_set();
      }
      store_object(call, 0, maps);
    });
  }

 private:
  std::vector<py::object> labels_;
  py::dict blank_;  // A copy of it has room for every label, and so never grows.
};

// DictVectorizer's input is a dict. The keys of its vocabulary are distinct.
class DictVectorizer final : public Step {
 public:
  explicit DictVectorizer(const Attributes& attributes)
      : to_(ElementType(attributes.integer("to"))) {
    for (const py::object& key : keys_in(attributes)) columns_[key] = width_++;
  }

  void run(Call& call) const override {
    const Slot& x = call.input_as_is(0);
    if (x.layout != Layout::Opaque) refuse("the input must be a map");
    Slot& y = call.output(0, to_, Shape{1, width_});
    std::memset(y.bytes, 0, y.nbytes());
    PythonCaller& caller = caller_of(call.frame());
    caller.with_gil([&] {
      for (const auto [key, value] : py::dict(held(x.storage->object))) {
        const py::handle column = PyDict_GetItem(columns_.ptr(), key.ptr());
        if (!column) continue;
        const auto at = column.cast<int64_t>();
        if (to_ == ElementType::String) {
          y.data<Text>()[at] = {caller.handle_for(py::str(value))};
        } else {
          dispatch(kFloats + Types<int64_t>(), to_,
                   [&, number = value]<typename T>(T) { y.data<T>()[at] = number.cast<T>(); });
        }
      }
    });
  }

 private:
  ElementType to_;
  py::dict columns_;
  int64_t width_ = 0;
};

// A sequence is a list of tensors. They are copies, since it may outlive the inputs' workspace.
void construct_sequence(Call& call) {
  std::vector<const Slot*> items;
  for (size_t index = 0; index < call.input_count(); ++index) items.push_back(&call.input(index));
  PythonCaller& caller = caller_of(call.frame());
  caller.with_gil([&] {
    py::list tensors;
    for (const Slot* item : items) {
      if (item->type == ElementType::String) {
        tensors.append(view_of(call.frame(), *item));
        continue;
      }
      auto buffer = caller.arena->allocate(item->nbytes(), Lifetime::Lasting, kNoStream);
      std::copy_n(item->bytes, item->nbytes(), buffer->host);
      tensors.append(wrap(*item, std::move(buffer)));
    }
    store_object(call, 0, tensors);
  });
}

const Registration kSequenceConstruct("SequenceConstruct", construct_sequence);
const Registration kZipMap("ZipMap", make<ZipMap>);
const Registration kDictVectorizer("DictVectorizer", make<DictVectorizer>);

class PythonStep final : public Step {
 public:
  explicit PythonStep(py::object function) : function_(std::move(function)) {}

  void run(Call& call) const override {
    caller_of(call.frame()).with_gil([&] {
      py::list inputs;
      for (size_t index = 0; index < call.input_count(); ++index) inputs.append(load(call, index));
      const py::list outputs = function_(inputs, caller_of(call.frame()).python_arena);
      for (size_t index = 0; index < call.output_count(); ++index) {
        if (call.has_output(index)) store(call, index, py::object(outputs[index]));
      }
    });
  }

 private:
  static py::object load(Call& call, size_t index) {
    if (!call.has_input(index)) return py::none();
    const Slot& slot = call.input_as_is(index);
    return view_of(call.frame(), slot.layout == Layout::Opaque ? slot : call.input(index));
  }

  static void store(Call& call, size_t index, const py::object& data) {
    const Tensor* tensor = as_tensor(data);
    if (!tensor) return store_object(call, index, data);
    Slot& slot = call.output(index, tensor->element_type, tensor->shape);
    if (slot.type == ElementType::String) return store_strings(call.frame(), *tensor, slot);
    if (!slot.size) return;
    if (!tensor->buffer->host) refuse("a result is in memory that the host cannot address");
    std::memcpy(slot.bytes, tensor->buffer->host, slot.nbytes());
  }

  py::object function_;
};

void read_attribute(const std::string& name, py::handle value, Attributes::Entry& entry) {
  if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
    for (py::handle item : value) read_attribute(name, item, entry);
  } else if (PyUnicode_Check(value.ptr()) || PyBytes_Check(value.ptr())) {
    try {
      entry.texts.push_back(value.cast<std::string>());
    } catch (const py::cast_error&) {
      refuse("the attribute ", name, " holds text that is not UTF-8");
    }
  } else {
    if (PyIndex_Check(value.ptr())) entry.integers.push_back(value.cast<int64_t>());
    entry.reals.push_back(value.cast<double>());
  }
}

Attributes read_attributes(const py::dict& given) {
  Attributes attributes;
  for (auto [key, value] : given) {
    const auto name = key.cast<std::string>();
    read_attribute(name, value, attributes.add(name));
  }
  return attributes;
}

class Plan {
 public:
  Plan(int threads, bool subnormals_as_zero)
      : threads_(thread_count(threads)), subnormals_as_zero_(subnormals_as_zero) {}

  void add_weight(int slot, const py::object& tensor) {
    const auto& weight = tensor.cast<const Tensor&>();
    const bool is_text = weight.element_type == ElementType::String;
    weights_.push_back({slot, weight, is_text ? py::object(strings_of(weight)) : py::object()});
  }

  size_t add_list(const py::list& steps, std::vector<int> inputs, std::vector<int> outputs) {
    std::vector<StepList::Entry> entries;
    for (py::handle step : steps) entries.push_back(read_step(step.cast<py::tuple>()));
    lists_.emplace_back(std::move(entries), std::move(inputs), std::move(outputs));
    return lists_.size() - 1;
  }

  void finish(std::vector<int> destinations, std::map<int, int> aliases, py::object report) {
    destinations_ = std::move(destinations);
    aliases_.assign(aliases.begin(), aliases.end());
    report_ = std::move(report);
  }

  py::list run(py::handle inputs, py::handle context) {
    static const py::handle kArena = intern("arena"), kCancellation = intern("cancellation"),
                            kBound = intern("bound_outputs"), kProfiler = intern("profiler");
    PythonCaller caller;
    caller.python_arena = context.attr(kArena);
    caller.arena = &caller.python_arena.cast<BufferSource&>();
    const py::object cancellation = context.attr(kCancellation), profiler = context.attr(kProfiler);
    if (!cancellation.is_none()) caller.cancellation = &cancellation.cast<const Cancellation&>();
    const py::tuple bound(context.attr(kBound));
    for (py::handle tensor : bound) caller.bound_outputs.push_back(as_tensor(tensor));
    if (!bound.empty()) caller.bound_outputs.resize(lists_.back().outputs().size(), nullptr);
    std::vector<StepTiming> timings;
    if (!profiler.is_none()) caller.timings = &timings;

    Lease lease(*this, caller);
    py::list outputs =
        run_frame(*lease.frame, py::tuple(py::reinterpret_borrow<py::object>(inputs)), bound);
    lease.failed = false;
    for (const StepTiming& timing : timings) {
      report_(profiler, timing.step, timing.start_ns, timing.end_ns, timing.inputs, timing.outputs);
    }
    return outputs;
  }

 private:
  struct Weight {
    int slot;
    Tensor tensor;
    py::object strings;
  };

  // The GIL guards the idle frames, so a fork can never find them locked.
  struct Lease {
    Lease(Plan& owner, Caller& caller) : plan(owner), frame(plan.take_frame()) {
      frame->open(caller);
    }
    ~Lease() {
      frame->close(failed);
      plan.idle_frames_.push_back(std::move(frame));
    }

    Plan& plan;
    std::unique_ptr<Frame> frame;
    bool failed = true;
  };

  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  StepList::Entry read_step(const py::tuple& fields) {
    StepList::Entry entry;
    entry.id = fields[0].cast<int>();
    entry.label = fields[1].cast<std::string>();
    entry.wiring.inputs = fields[3].cast<std::vector<int>>();
    entry.wiring.outputs = fields[4].cast<std::vector<int>>();
    if (!py::isinstance<py::str>(fields[2])) {
      entry.step = std::make_unique<PythonStep>(fields[2]);
      return entry;
    }
    try {
      Attributes attributes = read_attributes(fields[5]);
      for (auto [name, list] : fields[6].cast<py::dict>()) {
        const StepList& body = lists_.at(list.cast<size_t>());
        attributes.add(name.cast<std::string>()).body = &body;
        entry.captures.insert(entry.captures.end(), body.captures().begin(), body.captures().end());
      }
      entry.step.reset(Registration::create(fields[2].cast<std::string>(), attributes));
    } catch (const Error& error) {
      throw Error(error.kind(), entry.label + " cannot run: " + error.what() + ".");
    }
    return entry;
  }

  std::unique_ptr<Frame> take_frame() {
    if (!idle_frames_.empty()) {
      std::unique_ptr<Frame> frame = std::move(idle_frames_.back());
      idle_frames_.pop_back();
      return frame;
    }
    auto frame = std::make_unique<Frame>(destinations_, lists_.back().outputs().size(), threads_);
    for (const auto& [slot, tensor, strings] : weights_) {
      auto* bytes = strings ? reinterpret_cast<std::byte*>(PySequence_Fast_ITEMS(strings.ptr()))
                            : tensor.buffer->host;
      frame->hold_weight(frame->slots()[slot], tensor.element_type, tensor.shape, bytes);
    }
    return frame;
  }

  py::list run_frame(Frame& frame, const py::tuple& inputs, const py::tuple& bound) const {
    const StepList& steps = lists_.back();
    if (inputs.size() != steps.inputs().size()) {
      refuse("The program takes ", steps.inputs().size(), " inputs, not ", inputs.size(), ".");
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      store_input(frame, PyTuple_GET_ITEM(inputs.ptr(), index),
                  frame.slots()[steps.inputs()[index]]);
    }
    for (const auto& [output, input] : aliases_) {
      frame.alias(frame.slots()[steps.inputs()[input]], output);
    }
    run_without_gil(frame);
    py::list outputs(steps.outputs().size());
    for (size_t index = 0; index < outputs.size(); ++index) {
      const Slot& slot = frame.slots()[steps.outputs()[index]];
      const bool dense = slot.layout != Layout::Opaque && slot.type != ElementType::String;
      const Tensor* place = index < bound.size() ? frame.caller().bound_outputs[index] : nullptr;
      const bool is_in_place = dense && place && place->buffer == slot.storage->buffer &&
                               place->element_type == slot.type &&
                               std::ranges::equal(place->shape, slot.shape);
      py::object output = is_in_place ? py::object(bound[index])
                          : dense     ? wrap(slot, slot.storage->buffer)
                                      : view_of(frame, slot);
      PyList_SET_ITEM(outputs.ptr(), index, output.release().ptr());
    }
    steps.release_outputs(frame);
    return outputs;
  }

  void run_without_gil(Frame& frame) const {
    const StepList& steps = lists_.back();
    const FloatMode mode = subnormals_as_zero_ ? float_mode() : 0;
    std::exception_ptr failure;
    caller_of(frame).release_gil();
    if (subnormals_as_zero_) set_float_mode(mode | kSubnormalsAsZero);
    try {
      steps.run(frame);
      for (size_t index = 0; index < steps.outputs().size(); ++index) {
        frame.settle_output(frame.slots()[steps.outputs()[index]], index);
      }
    } catch (const abi::__forced_unwind&) {
      sleep_until_exit();
    } catch (...) {
      failure = std::current_exception();
    }
    if (subnormals_as_zero_) set_float_mode(mode);
    caller_of(frame).take_gil();
    if (failure) std::rethrow_exception(failure);
  }

  const int threads_;
  const bool subnormals_as_zero_;
  std::vector<Weight> weights_;
  std::deque<StepList> lists_;  // Bodies first, the partition last.
  std::vector<int> destinations_;
  std::vector<std::pair<int, int>> aliases_;  // The positions of an output and an input.
  py::object report_;
  std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  import_ortcore();
  py::class_<Plan>(module, "Plan", py::is_final())
      .def(py::init<int, bool>(), "threads"_a, "subnormals_as_zero"_a)
      .def("add_weight", &Plan::add_weight, "slot"_a, "tensor"_a)
      .def("add_list", &Plan::add_list, "steps"_a, "inputs"_a, "outputs"_a)
      .def("finish", &Plan::finish, "destinations"_a, "aliases"_a, "report"_a)
      .def("run", &Plan::run);
  module.def("instruction_set", [] { return name_of(active_isa()); });
  module.def("thread_count", &thread_count, "threads"_a);
  module.def("call_helper", [](std::string_view name, const py::sequence& arrays,
                               const py::dict& settings) {
    std::vector<py::buffer_info> views;
    std::vector<std::span<std::byte>> spans;
    for (py::handle array : arrays) {
      const py::buffer_info& view = views.emplace_back(array.cast<py::buffer>().request());
      if (!PyBuffer_IsContiguous(view.view(), 'C')) refuse("An array is not contiguous.");
      spans.emplace_back(static_cast<std::byte*>(view.ptr), view.size * view.itemsize);
    }
    const Attributes attributes = read_attributes(settings);
    const WithoutGil release;
    return Helper::call(name, spans, attributes);
  });
}

}  // namespace ortcore::cpu
