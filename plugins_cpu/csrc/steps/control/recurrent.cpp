// RNN, GRU and LSTM. One matmul projects the inputs of all time steps, and each time step then adds
// the projection of its state.
#include "kernels/window.h"
#include "parallel/stopping.h"
#include "steps/control/recurrent_parts.h"

namespace ortcore::cpu {
namespace {

enum class Cell { RNN, GRU, LSTM };
enum Input { kX, kW, kR, kBias, kLengths, kInitialH, kInitialC, kPeepholes, kWScale };

struct Settings {
  explicit Settings(const Attributes& attributes)
      : cell(Cell(attributes.choice("cell", {"RNN", "GRU", "LSTM"}))),
        direction(attributes.choice("direction", {"forward", "reverse", "bidirectional"})),
        hidden(attributes.integer("hidden_size", -1)),
        clip(attributes.real("clip", INFINITY)),
        batch_first(attributes.flag("layout")),
        linear_before_reset(attributes.flag("linear_before_reset")),
        input_forget(attributes.flag("input_forget")),
        packed_shapes(attributes.integers("packed_shapes")),
        packed_types(attributes.integers("packed_types")) {
    const auto& kinds = attributes.integers("kinds");
    const auto &alphas = attributes.reals("alphas"), &betas = attributes.reals("betas");
    for (size_t i = 0; i < kinds.size(); ++i) {
      functions.push_back({GateFunction::Kind(kinds[i]), alphas.at(i), betas.at(i)});
    }
    if (std::ssize(functions) != directions() * functions_each()) {
      refuse("it needs ", directions() * functions_each(), " activations, not ", kinds.size());
    }
    if (!(clip > 0)) refuse("clip is ", clip, ", but must be positive");
  }

  int64_t gates() const { return cell == Cell::RNN ? 1 : cell == Cell::GRU ? 3 : 4; }
  int64_t functions_each() const { return static_cast<int>(cell) + 1; }
  int64_t directions() const { return direction == 2 ? 2 : 1; }

  Cell cell;
  int direction;
  int64_t hidden;
  double clip;
  bool batch_first, linear_before_reset, input_forget;
  // If W and R are packed: each one's [directions, depth, gates]. If they are 8-bit, also their
  // types; their scales and zero points are then the last four inputs.
  std::vector<int64_t> packed_shapes, packed_types;
  std::vector<GateFunction> functions;
};

// One run, with its operands checked and its outputs allocated.
template <typename T>
class Run {
 public:
  Run(const Settings& settings, Call& call) : s_(settings), call_(call), x_(call.input(kX)) {
    const Shape r = weight_shape(kR);
    if (x_.rank() != 3 || r.size() != 3) refuse("X and R must have three axes");
    steps_ = x_.shape[s_.batch_first];
    batch_ = x_.shape[!s_.batch_first];
    h_ = s_.hidden < 0 ? r[2] : s_.hidden;
    width_ = checked_multiply(s_.gates(), h_);
    // A GRU that applies its reset gate before its last matmul must compute that matmul separately.
    late_ = s_.cell == Cell::GRU && !s_.linear_before_reset ? h_ : 0;
    const int64_t directions = s_.directions();
    const Shape state =
        s_.batch_first ? Shape{batch_, directions, h_} : Shape{directions, batch_, h_};
    require_weights(kW, "W", Shape{directions, width_, x_.shape[2]});
    require_weights(kR, "R", Shape{directions, width_, h_});
    bias_ = operand(kBias, "B", Shape{directions, 2 * width_});
    initial_[0] = operand(kInitialH, "initial_h", state);
    initial_[1] = operand(kInitialC, "initial_c", state);
    peepholes_ = operand(kPeepholes, "P", Shape{directions, 3 * h_});
    lengths_ = operand<int32_t>(kLengths, "sequence_lens", Shape{batch_});
    for (int64_t row = 0; lengths_ && row < batch_; ++row) {
      if (length(row) < 0 || length(row) > steps_) {
        refuse("sequence_lens holds ", length(row), ", but X has ", steps_, " steps");
      }
    }
    y_ = all_states(s_.batch_first ? Shape{batch_, steps_, directions, h_}
                                   : Shape{steps_, directions, batch_, h_});
    final_[0] = final_state(1, kInitialH, state);
    final_[1] = final_state(2, kInitialC, state);
  }

  void compute() {
    if (batch_ == 0 || h_ == 0) return;
    const int64_t groups = independent_groups();
    const int inner_threads = groups ? 1 : call_.threads();
    const int64_t count = std::max<int64_t>(groups, 1), items = steps_ * batch_;
    std::vector<Sweep> sweeps;
    for (int64_t direction = 0; direction < s_.directions(); ++direction) {
      T* inputs = scratch(items, width_);
      projection(kW, direction, {0, width_}, items, call_.threads())(x_.data<T>(), inputs);
      for (int64_t group = 0; group < count; ++group) {
        const Interval rows = {batch_ * group / count, batch_ * (group + 1) / count};
        sweeps.push_back(prepare(direction, rows, inputs, inner_threads));
      }
    }
    parallel_for(groups ? call_.threads() : 1, std::ssize(sweeps), 1, [&](int64_t i, int64_t end) {
      for (; i < end; ++i) run(sweeps[i]);
    });
  }

 private:
  // Some rows of the batch, which go through every time step in one direction.
  struct Sweep {
    int64_t direction;
    Interval rows;
    int threads;
    const T* inputs;  // The projections of X, for the whole batch.
    Projection<T> from_state, from_reset;
    T *gates, *reset, *fresh, *state[2];
  };

  // A time step takes microseconds, so threads that share each one spend much of it waiting. They
  // do better to take a direction, or a group of rows, each. Returns how many groups of rows to
  // make, or 0 if the threads are to share each step.
  int64_t independent_groups() const {
    constexpr int64_t kFewestRows = 4, kTaskWork = 1 << 17, kSharedStepWork = 1 << 16;
    const int64_t weights = checked_multiply(width_, h_), directions = s_.directions();
    if (double(steps_) * batch_ * weights < kTaskWork) return 0;
    const int64_t workers = thread_count(call_.threads());
    // Each group reads all of R, which is cheap only if most of it stays in the core's cache.
    const bool is_cached = weights <= cache_sizes().level2 * 3 / 2 / int64_t{sizeof(T)};
    const int64_t most = is_cached ? std::min(batch_ / kFewestRows, workers / directions) : 1;
    const int64_t groups = std::max<int64_t>(most, 1), busy = groups * directions;
    const bool suits = (is_cached ? 2 * busy : busy) >= workers || weights < kSharedStepWork;
    return busy > 1 && suits ? groups : 0;
  }

  Sweep prepare(int64_t direction, Interval rows, const T* inputs, int threads) {
    const int64_t count = rows.size(), early = width_ - late_;
    return {direction,
            rows,
            threads,
            inputs,
            projection(kR, direction, {0, early}, count, threads),
            projection(kR, direction, {early, width_}, count, threads),
            scratch(count, early),
            scratch(count, late_),
            scratch(count, late_),
            {scratch(count, h_), scratch(count, h_)}};
  }

  void run(Sweep& sweep) const {
    const auto state_at = [&](int64_t row) {
      return h_ * (s_.batch_first ? row * s_.directions() + sweep.direction
                                  : sweep.direction * batch_ + row);
    };
    const auto [first, end] = sweep.rows;
    int64_t steps = 0;
    for (int64_t row = first; row < end; ++row) {
      steps = std::max(steps, length(row));
      for (int part = 0; part < 2; ++part) {
        T* state = sweep.state[part] + (row - first) * h_;
        initial_[part] ? std::copy_n(initial_[part] + state_at(row), h_, state)
                       : std::fill_n(state, h_, 0);
      }
    }
    std::fill_n(sweep.reset, sweep.rows.size() * late_, 0);

    for (int64_t step = 0; step < steps; ++step) {
      if (step % 64 == 63) check_stop();
      advance(sweep, step);
    }
    for (int part = 0; part < 2; ++part) {
      for (int64_t row = first; final_[part] && row < end; ++row) {
        T* state = sweep.state[part] + (row - first) * h_;
        // A row that sequence_lens makes empty ends as zeros, as it does in onnxruntime.
        if (lengths_ && !length(row)) std::fill_n(state, h_, 0);
        std::copy_n(state, h_, final_[part] + state_at(row));
      }
    }
  }

  void advance(Sweep& sweep, int64_t step) const {
    const int64_t direction = sweep.direction, directions = s_.directions();
    const bool reverse = s_.direction == 1 || direction == 1;
    const GateFunction* functions = &s_.functions[direction * s_.functions_each()];
    // `i` counts the sweep's own rows, and `row` those of the batch.
    const auto each_row = [&](const auto& body) {
      parallel_for(
          sweep.threads, sweep.rows.size(), 1 + 4096 / width_, [&](int64_t i, int64_t end) {
            for (; i < end; ++i) {
              const int64_t row = sweep.rows.begin + i;
              if (step >= length(row)) continue;
              const int64_t time = reverse ? length(row) - 1 - step : step;
              const int64_t item = s_.batch_first ? row * steps_ + time : time * batch_ + row;
              const int64_t place = s_.batch_first ? item * directions + direction
                                                   : (time * directions + direction) * batch_ + row;
              body(i, place, sweep.inputs + item * width_, sweep.gates + i * (width_ - late_),
                   sweep.state[0] + i * h_);
            }
          });
    };
    sweep.from_state(sweep.state[0], sweep.gates);
    if (late_) {
      each_row([&](int64_t i, int64_t, const T* x, T* g, const T* h) {
        gate(functions[0], x, g, 2 * h_);
        combine(BinaryKind::Mul, g + h_, h, sweep.reset + i * h_, h_);
      });
      sweep.from_reset(sweep.reset, sweep.fresh);
    }
    each_row([&](int64_t i, int64_t place, const T* x, T* g, T* h) {
      if (s_.cell == Cell::LSTM) {
        lstm(functions, x, g, h, sweep.state[1] + i * h_,
             peepholes_ ? peepholes_ + direction * 3 * h_ : nullptr);
      } else if (s_.cell == Cell::GRU) {
        gru(functions, x, g, late_ ? sweep.fresh + i * h_ : g + 2 * h_, h);
      } else {
        gate(functions[0], x, g, h_);
        std::copy_n(g, h_, h);
      }
      if (y_) std::copy_n(h, h_, y_ + place * h_);
    });
  }

  Shape weight_shape(Input index) const {
    if (s_.packed_shapes.empty()) return call_.input(index).shape;
    const size_t first = 3 * (index - kW);
    return {s_.packed_shapes.at(first), s_.packed_shapes.at(first + 2),
            s_.packed_shapes[first + 1]};
  }

  void require_weights(Input index, const char* name, const Shape& shape) const {
    if (const Shape given = weight_shape(index); !(given == shape)) {
      refuse(name, " has the shape ", given, " where ", shape, " was expected");
    }
  }

  // The matmul with some of one direction's gates. 8-bit weights are always used whole. In packed
  // float32 weights, the late gate of R is a matrix of its own.
  Projection<T> projection(Input index, int64_t direction, Interval gates, int64_t rows,
                           int threads) {
    if (gates.size() == 0) return {};
    const int64_t depth = index == kW ? x_.shape[2] : h_, late = index == kW ? 0 : late_;
    const T* bias = bias_ ? bias_ + (2 * direction + index - kW) * width_ + gates.begin : nullptr;
    const Slot& weights = call_.input(index);
    if constexpr (std::is_same_v<T, float>) {
      if (!s_.packed_types.empty() && s_.cell == Cell::LSTM) {
        const size_t scale = kWScale + 2 * (index - kW);
        const IntegerProjection::Weights packed = {weights,
                                                   call_.input(scale),
                                                   call_.input(scale + 1),
                                                   ElementType(s_.packed_types.at(index - kW)),
                                                   s_.directions(),
                                                   depth,
                                                   width_};
        return Projection<T>(IntegerProjection(call_, packed, direction, bias, rows, threads));
      }
    }
    const bool is_packed = !s_.packed_shapes.empty();
    const auto size_of = [&](int64_t columns) {
      return checked_multiply(depth, is_packed ? packed_size(1, columns) : columns);
    };
    const int64_t each = size_of(width_ - late) + size_of(late);
    if (is_packed && (!std::is_same_v<T, float> || !depth ||
                      weights.nbytes() != each * s_.directions() * sizeof(T))) {
      refuse("the packed weights do not fit their shape");
    }
    const T* all = is_packed ? reinterpret_cast<const T*>(weights.bytes) : weights.data<T>();
    const T* matrix = all + direction * each + size_of(gates.begin);
    return {call_,
            {matrix, bias, gates.size(), depth, is_packed},
            rows,
            index == kW ? 1 : steps_,
            threads};
  }

  template <typename Element = T>
  const Element* operand(Input index, const char* name, const Shape& shape) {
    const Slot* slot = call_.optional_input(index);
    if (slot && !std::ranges::equal(slot->shape, shape)) {
      refuse(name, " has the shape ", slot->shape, " where ", shape, " was expected");
    }
    return slot ? slot->data<Element>() : nullptr;
  }

  // Each direction copies its initial state before it writes its final one, so they can be one.
  T* final_state(size_t index, Input initial, const Shape& shape) {
    if (!call_.has_output(index)) return nullptr;
    Slot& slot = call_.has_input(initial)
                     ? call_.output_in_place(index, call_.input(initial), shape)
                     : call_.output(index, x_.type, shape);
    return slot.data<T>();
  }

  T* all_states(const Shape& shape) {
    if (!call_.has_output(0)) return nullptr;
    Slot& slot = call_.output(0, x_.type, shape);
    if (lengths_) std::fill_n(slot.data<T>(), slot.size, 0);
    return slot.data<T>();
  }

  T* scratch(int64_t rows, int64_t columns) {
    return call_.scratch<T>(checked_multiply(rows, columns));
  }
  int64_t length(int64_t row) const { return lengths_ ? lengths_[row] : steps_; }

  // y = a + b or a * b.
  static void combine(BinaryKind kind, const T* a, const T* b, T* y, int64_t count) {
    if constexpr (std::is_same_v<T, float>) {
      elementwise_kernels().vector_vector(kind, a, b, y, count);
    } else {
      for (int64_t i = 0; i < count; ++i)
        y[i] = kind == BinaryKind::Add ? a[i] + b[i] : a[i] * b[i];
    }
  }

  // g = function(clip(g + x)).
  void gate(const GateFunction& function, const T* x, T* g, int64_t count) const {
    combine(BinaryKind::Add, g, x, g, count);
    if (std::isfinite(s_.clip)) {
      for (int64_t i = 0; i < count; ++i) g[i] = std::clamp(g[i], T(-s_.clip), T(s_.clip));
    }
    function(g, g, count);
  }

  // The gates are update and reset, and then the candidate. With a late matmul, the first two have
  // been applied already.
  void gru(const GateFunction* functions, const T* x, T* g, T* candidate, T* h) const {
    const int64_t n = h_;
    if (!late_) {
      gate(functions[0], x, g, 2 * n);
      combine(BinaryKind::Mul, candidate, g + n, candidate, n);
    }
    gate(functions[1], x + 2 * n, candidate, n);
    for (int64_t i = 0; i < n; ++i) h[i] = (1 - g[i]) * candidate[i] + g[i] * h[i];
  }

  // The gates and the peepholes are in the order input, output, forget; then comes the candidate.
  void lstm(const GateFunction* functions, const T* x, T* g, T* h, T* c, const T* peepholes) const {
    const int64_t n = h_;
    const auto peep = [&](int64_t at) {
      for (int64_t i = 0; i < n; ++i) g[at + i] += peepholes[at + i] * c[i];
      gate(functions[0], x + at, g + at, n);
    };
    if (peepholes) {
      peep(0);
      peep(2 * n);
    } else {
      gate(functions[0], x, g, 3 * n);
    }
    gate(functions[1], x + 3 * n, g + 3 * n, n);
    for (int64_t i = 0; s_.input_forget && i < n; ++i) g[2 * n + i] = 1 - g[i];
    for (int64_t i = 0; i < n; ++i) c[i] = g[2 * n + i] * c[i] + g[i] * g[3 * n + i];
    if (peepholes) peep(n);
    functions[2](c, h, n);
    combine(BinaryKind::Mul, h, g + n, h, n);
  }

  const Settings& s_;
  Call& call_;
  const Slot& x_;
  int64_t steps_, batch_, h_, width_;
  int64_t late_;  // How many of the gates' columns wait for the reset gate.
  const T *bias_, *initial_[2], *peepholes_;
  const int32_t* lengths_;
  T *y_, *final_[2];
};

class Recurrent final : public Step {
 public:
  explicit Recurrent(const Attributes& attributes) : settings_(attributes) {}

  void run(Call& call) const override {
    dispatch(kFloats, call.input(kX).type,
             [&]<typename T>(T) { Run<T>(settings_, call).compute(); });
  }

 private:
  Settings settings_;
};

const Registration kRecurrent("Recurrent", make<Recurrent>);

}  // namespace
}  // namespace ortcore::cpu
