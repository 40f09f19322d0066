"""The bugs that were written without sight of the suite are real, and the suite catches them."""

import re

import pytest

from ortcore.testing._results import Job, Status
from ortcore.testing._runner import check
from tests.testing.blind import BUGS

pytestmark = pytest.mark.mutants

FUSION, EARLIER = "cause: a fusion", "cause: .*kept from an earlier"
RACE, LEAK, LIMIT = "cause: a race", "^Leak", "cause: a launch limit"
IGNORED, NARROWED = "cause: an attribute", "cause: .* narrowed"

# The cases that find each bug, and the cause that the first failure gives.
FOUND_BY = {
    "zero_padding_folds_into_max_pool": ("fusions/pad_max_pool", FUSION),
    "any_transpose_becomes_a_matmul_flag": ("fusions/attention", FUSION),
    "relu_before_any_clip_is_dropped": ("fusions/relu_clip", FUSION),
    "rms_norm_ignores_the_axis_of_the_mean": ("fusions/rms_norm", FUSION),
    "factor_after_gemm_misses_the_bias": ("fusions/scaled_gemm", FUSION),
    "relu_before_any_quantisation_is_dropped": ("fusions/qdq_conv_relu_uint8", FUSION),
    "slope_is_set_on_a_shared_kernel_object": ("races/Elu", RACE),
    "long_reductions_share_their_partial_sums": ("races/ReduceSum", RACE),
    "scatter_add_is_not_atomic": ("sizes/ScatterElements", "blocks that write to one place"),
    "bad_index_leaks_the_error_flag": ("runs/bad_indices", LEAK),
    "outgrown_workspace_is_not_freed": ("generated/Softmax", LEAK),
    "dedicated_blocks_are_never_freed": ("allocators/default", LEAK),
    "softmax_takes_the_maximum_of_one_block": ("values/Softmax", "cause: .* overflows"),
    "matmul_batch_is_a_grid_axis": ("sizes/MatMul", LIMIT),
    "scan_carries_from_one_block_only": ("sizes/CumSum", LIMIT),
    "depthwise_path_ignores_dilations": ("attributes/Conv/depthwise", IGNORED),
    "concat_restarts_at_each_launch": ("attributes/Concat", "a number of inputs"),
    "gather_elements_takes_strides_from_the_indices": ("attributes/GatherElements", IGNORED),
    "batch_norm_folds_its_statistics_once": ("state/BatchNormalization", EARLIER),
    "pool_divisors_are_shared_between_models": ("generated/AveragePool", EARLIER),
    "code_key_leaves_out_the_edges": ("fusions/gelu", "is wrong in"),
    "blob_prints_floats_with_six_decimals": ("saving/LayerNormalization", "save_program"),
    "padding_is_cleared_only_when_the_workspace_grows": ("generated/Conv", EARLIER),
    "resize_table_is_keyed_by_shapes": ("state/Resize", EARLIER),
    "equal_compares_low_words": ("values/Equal", NARROWED),
    "cast_to_float_goes_through_int32": ("values/Cast/int64", NARROWED),
    "pad_value_is_a_float_parameter": ("values/Pad", "through a float"),
    "compiler_wraps_int64_constants": ("attributes/Slice", NARROWED),
    "matmul_skips_zeros": ("values/MatMul", "cause: .* NaN"),
    "scatter_max_drops_nan": ("values/ScatterElements", "cause: .* NaN"),
    "gated_halves_become_swish": ("fusions/swish", FUSION),
    "sub_fuses_into_gemm_as_if_it_commuted": ("fusions/dense/operators", FUSION),
    "expand_is_left_to_any_broadcast": ("fusions/expanded_operand", "has the shape"),
    "mask_is_published_before_it_is_filled": ("races/Trilu", RACE),
    "evicted_plans_keep_their_device_tables": ("leaks/Transpose", LEAK),
    "arg_max_merges_blocks_first_to_last": ("sizes/ArgMax", LIMIT),
    "slice_has_offsets_for_four_axes": ("attributes/Slice", IGNORED),
    "wrap_padding_goes_round_once": ("attributes/Pad", IGNORED),
    "blob_merges_weights_with_equal_bytes": ("saving/patterns", "save_program"),
    "error_flag_is_never_cleared": ("state/GatherElements", EARLIER),
}
MISSED = {"scatter_max_drops_nan": "ONNX's own reference drops that NaN, so the suite allows it"}


@pytest.mark.parametrize("name", BUGS)
def test_a_user_suffers_from_the_bug_alone(name):
    bug = BUGS[name]
    bug.shows(bug.provider(False))
    with pytest.raises(AssertionError):
        bug.shows(bug.provider(True))


@pytest.mark.parametrize("name", BUGS)
def test_the_suite_catches_the_bug_alone(name, request):
    if name in MISSED:
        request.applymarker(pytest.mark.xfail(reason=MISSED[name], strict=True))
    cases, cause = FOUND_BY[name]

    def failures(provider):
        job = Job(f"tests.testing.blind:{provider}", patterns=[cases])
        return [each.message for each in check(job, stops=bool).having(Status.FAILED)]

    assert failures(f"fixed_{name}") == []
    (message,) = failures(name)
    assert re.search(cause, message), message
