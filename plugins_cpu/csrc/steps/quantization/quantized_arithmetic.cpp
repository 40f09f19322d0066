// Elementwise steps on 8-bit quantised values. Each gives, in one pass, the result of dequantising,
// computing and quantising.
#include "engine/elementwise.h"
#include "kernels/quantization.h"

namespace ortcore::cpu {
namespace {

// Inputs: A, B, and then a scale and an optional zero point for A, for B and for the result.
template <bool Multiplies>
void combine(Call& call) {
  const ElementType type = call.input_as_is(0).type;
  call.input_as_is(1).require(type);
  QuantizedArithmetic settings = {Multiplies, type == ElementType::Int8, {}, {}};
  dispatch(Types<uint8_t, int8_t>(), type, [&]<typename T>(T) {
    for (size_t n = 0; n < 3; ++n) {
      settings.scales[n] = call.input(2 + 2 * n).scalar<float>();
      if (const Slot* zero = call.optional_input(3 + 2 * n)) settings.zeros[n] = zero->scalar<T>();
    }
  });
  const auto kernel = [](const Row& row) {
    quantization_kernels().combine(*static_cast<const QuantizedArithmetic*>(row.settings),
                                   row.operand<uint8_t>(0), row.advances[0],
                                   row.operand<uint8_t>(1), row.advances[1], row.result<uint8_t>(),
                                   row.length);
  };
  run_elementwise(call, 2, {kernel, type, &settings, 2 * kCheapGrain});
}

// Inputs: x, and a function's results for the bytes 0 to 255.
void look_up(Call& call) {
  const Slot& table = call.input(1);
  if (call.input_as_is(0).width() != 1) refuse("only bytes can be looked up");
  if (table.size != 256 || table.width() != 1) refuse("the table must have 256 bytes");
  const auto kernel = [](const Row& row) {
    quantization_kernels().look_up(static_cast<const uint8_t*>(row.settings),
                                   row.operand<uint8_t>(0), row.result<uint8_t>(), row.length);
  };
  run_elementwise(call, 1, {kernel, table.type, table.bytes});
}

const Registration kLookUp("LookUp", look_up);
const Registration kAdd("QLinearAdd", combine<false>);
const Registration kMul("QLinearMul", combine<true>);

}  // namespace
}  // namespace ortcore::cpu
