// LinearAttention, as ONNX and as onnxruntime define it.
#include "kernels/linear_attention.h"

#include <algorithm>
#include <cmath>

#include "engine/elementwise.h"
#include "engine/step.h"
#include "engine/strided.h"
#include "kernels/elementwise.h"
#include "parallel/parallel_for.h"
#include "parallel/stopping.h"

namespace ortcore::cpu {
namespace {

// A strip's tokens depend on each other, so it checks for cancellation itself, after this many.
constexpr int64_t kTokensPerCheck = 1024;

// Returns the last size of an operand of shape [batch, tokens, width].
int64_t width_of(const char* name, const Slot& operand, const Slot& query) {
  if (operand.rank() != 3) refuse(name, " has ", operand.rank(), " axes where 3 were expected");
  if (operand.shape[0] != query.shape[0] || operand.shape[1] != query.shape[1]) {
    refuse(name, " has the shape ", operand.shape, ", but the query has ", query.shape);
  }
  return operand.shape[2];
}

// Divides an operand's width by the number or the size of its heads.
int64_t divide_width(const char* name, int64_t width, int64_t divisor) {
  if (width == 0 || width % divisor) {
    refuse(name, " has a width of ", width, ", which is not a positive multiple of ", divisor);
  }
  return width / divisor;
}

// Inputs: Q, K, V, and the optional past state, decay and beta. Outputs: the result, the present
// state, and optionally the state after every token. Each head of V has a state. Adjacent states
// may share a head of K, and may either share a head of Q or have several each.
class LinearAttention final : public Step {
 public:
  explicit LinearAttention(const Attributes& attributes)
      : query_heads_(attributes.integer("q_num_heads")),
        heads_(attributes.integer("v_num_heads")),
        scale_(static_cast<float>(attributes.real("scale", 0))) {
    if (query_heads_ < 1 || heads_ < 1 || (query_heads_ % heads_ && heads_ % query_heads_)) {
      refuse(query_heads_, " query heads cannot be grouped with ", heads_, " value heads");
    }
  }

  void run(Call& call) const override {
    const Slot &q = call.input(0), &k = call.input(1), &v = call.input(2);
    const Slot *past = call.optional_input(3), *beta = call.optional_input(5);
    const int64_t depth = divide_width("the query", width_of("the query", q, q), query_heads_);
    const int64_t key_heads = divide_width("the key", width_of("the key", k, q), depth);
    const int64_t width = divide_width("the value", width_of("the value", v, q), heads_);
    if (heads_ % key_heads) refuse(key_heads, " key heads do not divide ", heads_, " value heads");
    if (beta && width_of("beta", *beta, q) != heads_ && beta->shape[2] != 1) {
      refuse("beta has a width of ", beta->shape[2], " where 1 or ", heads_, " was expected");
    }
    const int64_t batch = q.shape[0], tokens = q.shape[1];
    const Shape shape = {batch, heads_, depth, width};
    if (past && !(past->shape == shape)) {
      refuse("past_state has the shape ", past->shape, " where ", shape, " was expected");
    }
    const Decay decay = decay_factors(call, depth);
    const int64_t queries = std::max<int64_t>(query_heads_ / heads_, 1);
    const int64_t output_width = checked_multiply(heads_ * queries, width);
    float* const y = call.output(0, q.type, Shape{batch, tokens, output_width}).data<float>();
    Slot& present = past ? call.output_in_place(1, *past, shape) : call.output(1, q.type, shape);
    float* const trajectory =
        call.has_output(2)
            ? call.output(2, q.type, Shape{batch, tokens, heads_, depth, width}).data<float>()
            : nullptr;
    if (!past) std::fill_n(present.data<float>(), present.size, 0);
    if (tokens == 0 && past && past->bytes != present.bytes) {
      copy_bytes(present.bytes, past->bytes, present.nbytes(), call.threads());
    }
    if (tokens == 0 || batch == 0) return;

    const LinearAttentionKernels& kernels = linear_attention_kernels();
    const int64_t strip_width = kernels.strip_width, strips = (width - 1) / strip_width + 1;
    const int64_t state_size = depth * width, scratch_size = checked_multiply(depth, strip_width);
    float* const scratch = call.scratch<float>(thread_count(call.threads()) * scratch_size);

    // Describes a strip from token number `row` of the whole batch.
    const auto strip_at = [&](int64_t row, int64_t head, int64_t left) {
      const auto columns = [&](const Slot& operand, int64_t first) {
        return Matrix{operand.data<float>(), operand.shape[2]}.from(row, first);
      };
      const int64_t offset = (row / tokens * heads_ + head) * state_size + left;
      const int64_t query_head = head / std::max<int64_t>(heads_ / query_heads_, 1) * queries;
      Matrix factors = decay.factors.from(row, 0);
      factors.data += head * decay.head_stride;
      return StateStrip{
          .depth = depth,
          .columns = std::min(strip_width, width - left),
          .queries = queries,
          .q = columns(q, query_head * depth),
          .k = columns(k, head / (heads_ / key_heads) * depth),
          .v = columns(v, head * width + left),
          .decay = factors,
          .beta = beta ? columns(*beta, head % beta->shape[2]) : Matrix{},
          .scale = scale_ ? scale_ : static_cast<float>(1 / std::sqrt(depth)),
          .output = y + row * output_width + head * queries * width + left,
          .output_stride = output_width,
          .head_width = width,
          .past = (past && row % tokens == 0 ? *past : present).data<float>() + offset,
          .present = present.data<float>() + offset};
    };
    const int64_t chunk = trajectory ? 1 : kTokensPerCheck;
    const auto run_strips = [&](int64_t begin, int64_t end, int slot) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t head = task / strips % heads_, left = task % strips * strip_width;
        for (int64_t token = 0; token < tokens; token += chunk) {
          if (token) check_stop();
          const int64_t row = task / strips / heads_ * tokens + token;
          StateStrip strip = strip_at(row, head, left);
          strip.tokens = std::min(chunk, tokens - token);
          kernels.advance(strip, scratch + slot * scratch_size);
          for (int64_t i = 0; trajectory && i < depth; ++i) {
            std::copy_n(strip.present + i * width, strip.columns,
                        trajectory + (row * heads_ + head) * state_size + i * width + left);
          }
        }
      }
    };
    const int64_t grain = kCheapGrain / scratch_size / tokens + 1;
    parallel_for(call.threads(), batch * heads_ * strips, grain, run_strips);
  }

 private:
  struct Decay {
    Matrix factors;  // A row for each token.
    int64_t head_stride;
  };

  // The input holds logarithms, one for each head or for each row of each head's state.
  Decay decay_factors(Call& call, int64_t depth) const {
    static constexpr float kNoDecay = 1;
    const Slot* logarithms = call.optional_input(4);
    if (!logarithms) return {{&kNoDecay, 0, 0}, 0};
    const int64_t width = width_of("decay", *logarithms, call.input(0));
    if (width != heads_ && width != checked_multiply(heads_, depth)) {
      refuse("decay has a width of ", width, " where ", heads_, " or ", heads_ * depth,
             " was expected");
    }
    const float* from = logarithms->data<float>();
    float* factors = call.scratch<float>(logarithms->size);
    parallel_for(call.threads(), logarithms->size, kCostlyGrain, [&](int64_t begin, int64_t end) {
      elementwise_kernels().unary({UnaryKind::Exp}, from + begin, factors + begin, end - begin);
    });
    return {{factors, width, width != heads_}, width / heads_};
  }

  int64_t query_heads_, heads_;
  float scale_;
};

const Registration kLinearAttention("LinearAttention", make<LinearAttention>);

}  // namespace
}  // namespace ortcore::cpu
