// RNN, GRU and LSTM. One matmul projects the inputs of all time steps, and each time step then adds
// the projection of its state.
#include "kernels/window.h"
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
  // If W and R are packed 8-bit matrices: each one's [directions, depth, gates], and its type.
  // Their scales and zero points are then the last four inputs.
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

  void sweep(int64_t direction) {
    if (batch_ == 0 || h_ == 0) return;
    const bool reverse = s_.direction == 1 || direction == 1;
    functions_ = &s_.functions[direction * s_.functions_each()];
    const T* input_bias = bias_ ? bias_ + direction * 2 * width_ : nullptr;
    const T* state_bias = bias_ ? input_bias + width_ : nullptr;
    T* inputs = scratch(steps_ * batch_, width_);
    projection(kW, direction, input_bias, {0, width_}, steps_ * batch_, 1)(x_.data<T>(), inputs);

    // A GRU that applies its reset gate before its last matmul must compute that matmul separately.
    const int64_t late = s_.cell == Cell::GRU && !s_.linear_before_reset ? h_ : 0;
    const int64_t early = width_ - late;
    const auto from_state = projection(kR, direction, state_bias, {0, early}, batch_, steps_);
    const auto from_reset = projection(kR, direction, state_bias, {early, width_}, batch_, steps_);
    T *gates = scratch(batch_, early), *reset = scratch(batch_, late),
      *fresh = scratch(batch_, late);
    T* state[] = {scratch(batch_, h_), scratch(batch_, h_)};
    const auto state_at = [&](int64_t row) {
      return (s_.batch_first ? row * s_.directions() + direction : direction * batch_ + row) * h_;
    };
    for (int part = 0; part < 2; ++part) {
      for (int64_t row = 0; initial_[part] && row < batch_; ++row) {
        std::copy_n(initial_[part] + state_at(row), h_, state[part] + row * h_);
      }
      if (!initial_[part]) std::fill_n(state[part], batch_ * h_, 0);
    }
    std::fill_n(reset, batch_ * late, 0);

    for (int64_t step = 0; step < steps_; ++step) {
      if (step % 64 == 63) call_.poll();
      const auto each_row = [&](const auto& body) {
        for (int64_t row = 0; row < batch_; ++row) {
          if (step >= length(row)) continue;
          const int64_t time = reverse ? length(row) - 1 - step : step;
          const int64_t item = s_.batch_first ? row * steps_ + time : time * batch_ + row;
          body(row, time, inputs + item * width_, gates + row * early, state[0] + row * h_);
        }
      };
      from_state(state[0], gates);
      if (s_.cell == Cell::GRU) {
        each_row([&](int64_t row, int64_t, const T* x, T* g, const T* h) {
          gate(0, x, g, 2 * h_);
          for (int64_t i = 0; i < late; ++i) reset[row * h_ + i] = g[h_ + i] * h[i];
        });
        if (late) from_reset(reset, fresh);
      }
      each_row([&](int64_t row, int64_t time, const T* x, T* g, T* h) {
        if (s_.cell == Cell::LSTM) {
          lstm(x, g, h, state[1] + row * h_,
               peepholes_ ? peepholes_ + direction * 3 * h_ : nullptr);
        } else if (s_.cell == Cell::GRU) {
          gru(x, g, late ? fresh + row * h_ : g + 2 * h_, h);
        } else {
          gate(0, x, g, h_);
          std::copy_n(g, h_, h);
        }
        const int64_t directions = s_.directions();
        const int64_t place = s_.batch_first ? (row * steps_ + time) * directions + direction
                                             : (time * directions + direction) * batch_ + row;
        if (y_) std::copy_n(h, h_, y_ + place * h_);
      });
    }
    for (int part = 0; part < 2; ++part) {
      for (int64_t row = 0; final_[part] && row < batch_; ++row) {
        // A row that sequence_lens makes empty ends as zeros, as it does in onnxruntime.
        if (lengths_ && !length(row)) std::fill_n(state[part] + row * h_, h_, 0);
        std::copy_n(state[part] + row * h_, h_, final_[part] + state_at(row));
      }
    }
  }

 private:
  Shape weight_shape(Input index) const {
    if (s_.packed_types.empty()) return call_.input(index).shape;
    const size_t first = 3 * (index - kW);
    return {s_.packed_shapes.at(first), s_.packed_shapes.at(first + 2),
            s_.packed_shapes[first + 1]};
  }

  void require_weights(Input index, const char* name, const Shape& shape) const {
    if (const Shape given = weight_shape(index); !(given == shape)) {
      refuse(name, " has the shape ", given, " where ", shape, " was expected");
    }
  }

  // The matmul with some of one direction's gates. Packed weights are always used whole.
  Projection<T> projection(Input index, int64_t direction, const T* bias, Interval gates,
                           int64_t rows, int64_t uses) {
    const int64_t depth = index == kW ? x_.shape[2] : h_;
    if (gates.size() == 0) return {call_, nullptr, nullptr, 0, depth, rows, uses};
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
        return Projection<T>(IntegerProjection(call_, packed, direction, bias, rows));
      }
    }
    return {call_,
            weights.data<T>() + (direction * width_ + gates.begin) * depth,
            bias ? bias + gates.begin : nullptr,
            gates.size(),
            depth,
            rows,
            uses};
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

  // g = function(clip(g + x)).
  void gate(int function, const T* x, T* g, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) g[i] += x[i];
    if (std::isfinite(s_.clip)) {
      for (int64_t i = 0; i < count; ++i) g[i] = std::clamp(g[i], T(-s_.clip), T(s_.clip));
    }
    functions_[function](g, g, count);
  }

  // The gates are update and reset, both already applied, and then the candidate.
  void gru(const T* x, const T* g, T* candidate, T* h) const {
    for (int64_t i = 0; s_.linear_before_reset && i < h_; ++i) candidate[i] *= g[h_ + i];
    gate(1, x + 2 * h_, candidate, h_);
    for (int64_t i = 0; i < h_; ++i) h[i] = (1 - g[i]) * candidate[i] + g[i] * h[i];
  }

  // The gates and the peepholes are in the order input, output, forget; then comes the candidate.
  void lstm(const T* x, T* g, T* h, T* c, const T* peepholes) const {
    const int64_t n = h_;
    const auto peep = [&](int64_t at) {
      for (int64_t i = 0; i < n; ++i) g[at + i] += peepholes[at + i] * c[i];
      gate(0, x + at, g + at, n);
    };
    if (peepholes) {
      peep(0);
      peep(2 * n);
    } else {
      gate(0, x, g, 3 * n);
    }
    gate(1, x + 3 * n, g + 3 * n, n);
    for (int64_t i = 0; s_.input_forget && i < n; ++i) g[2 * n + i] = 1 - g[i];
    for (int64_t i = 0; i < n; ++i) c[i] = g[2 * n + i] * c[i] + g[i] * g[3 * n + i];
    if (peepholes) peep(n);
    functions_[2](c, h, n);
    for (int64_t i = 0; i < n; ++i) h[i] *= g[n + i];
  }

  const Settings& s_;
  Call& call_;
  const Slot& x_;
  int64_t steps_, batch_, h_, width_;
  const T *bias_, *initial_[2], *peepholes_;
  const int32_t* lengths_;
  const GateFunction* functions_ = nullptr;
  T *y_, *final_[2];
};

class Recurrent final : public Step {
 public:
  explicit Recurrent(const Attributes& attributes) : settings_(attributes) {}

  void run(Call& call) const override {
    dispatch(kFloats, call.input(kX).type, [&]<typename T>(T) {
      Run<T> run(settings_, call);
      for (int64_t direction = 0; direction < settings_.directions(); ++direction)
        run.sweep(direction);
    });
  }

 private:
  Settings settings_;
};

const Registration kRecurrent("Recurrent", make<Recurrent>);

}  // namespace
}  // namespace ortcore::cpu
