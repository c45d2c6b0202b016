"""The settings of `torch._inductor.config` that can change how fast inference runs: their values, and what they do.

A value that is the installed PyTorch's default is passed over, and so is a setting that it lacks. None of these takes
away a check of bounds.
"""

_FLIP = "on off"

_BOTH = {
    "freezing": (_FLIP, "Treat weights as constants: fold batch norms, join projections and repack weights."),
    "max_autotune": (_FLIP, "Time several kernels for each product and each fused loop. Builds are slower."),
    "max_autotune_gemm": (_FLIP, "Time several kernels for each product only."),
    "epilogue_fusion": (_FLIP, "Fuse what follows a generated product into it."),
    "epilogue_fusion_first": (_FLIP, "Make those fusions before any other."),
    "layout_optimization": (_FLIP, "Run convolutions with the channels last, where a heuristic expects a gain."),
    "force_layout_optimization": (_FLIP, "Run convolutions with the channels last, whatever the heuristic says."),
    "conv_1x1_as_mm": (_FLIP, "Run 1x1 convolutions as matrix products."),
    "efficient_conv_bn_eval_fx_passes": (_FLIP, "Apply a batch norm to the convolution's weights, not to its output."),
    "enable_linear_binary_folding": (_FLIP, "With freezing, fold a constant scale or shift into a linear layer."),
    "aot_inductor.use_runtime_constant_folding": (_FLIP, "Compute what depends only on weights once, after the load."),
    "joint_graph_constant_folding": (_FLIP, "Fold tensors that hold one value throughout."),
    "pattern_matcher": (_FLIP, "Replace known subgraphs, such as attention, with fused operators."),
    "split_cat_fx_passes": (_FLIP, "Remove splits and concatenations that undo each other."),
    "aggressive_fusion": (_FLIP, "Fuse loops even if they share no memory."),
    "max_fusion_size": ("16 256", "The most operators in one kernel."),
    "score_fusion_memory_threshold": ("1024", "The fewest bytes that a fusion must save."),
    "realize_reads_threshold": ("16", "A value that takes more reads is stored, not computed again for each use."),
    "realize_opcount_threshold": ("100", "A value that takes more operations is stored."),
    "realize_acc_reads_threshold": ("32", "A chain of operators that adds up to more reads is cut."),
    "loop_ordering_after_fusion": (_FLIP, "Reorder loops so that more of them can be fused."),
    "pick_loop_orders": (_FLIP, "Order loops by their tensors' strides."),
    "unroll_reductions_threshold": ("32", "Shorter reductions become pointwise code."),
    "force_pointwise_cat": (_FLIP, "Concatenate by masked loads, which can be fused."),
    "reorder_for_locality": (_FLIP, "Move operators next to their users."),
    "reorder_for_peak_memory": (_FLIP, "Order kernels so that less memory is alive."),
    "inplace_buffers": (_FLIP, "Let a kernel write over its input."),
    "memory_planning": (_FLIP, "Carve intermediate tensors out of a few allocations."),
    "decompose_mem_bound_mm": (_FLIP, "Turn thin matrix products into reductions, which can be fused."),
}

_CPU = {
    "cpp.weight_prepack": (_FLIP, "With freezing, lay weights out for oneDNN and MKL."),
    "cpp.enable_concat_linear": (_FLIP, "With freezing, join linear layers that read one input."),
    "cpp.enable_grouped_gemm_template": (_FLIP, "With max_autotune, run such layers in one kernel."),
    "cpp.gemm_max_k_slices": ("0", "Threads that may share a product's inner axis; 0 is any number."),
    "cpp.threads": ("1", "Threads for generated loops; -1 is PyTorch's count."),
    "cpp.min_chunk_size": ("16384", "The least work for which a loop takes another thread."),
    "cpp.simdlen": ("256", "The bits of a vector."),
    "cpp.enable_tiling_heuristics": (_FLIP, "Leave a loop scalar where vectors are not expected to pay."),
    "cpp.enable_loop_tail_vec": (_FLIP, "Vectorise the remainder of a loop too."),
    "cpp.max_horizontal_fusion_size": ("64", "The most independent operators in one loop."),
    "cpp.enable_floating_point_contract_flag": ("fast", "Let the compiler fuse multiplications and additions."),
    "cpp.enable_unsafe_math_opt_flag": (_FLIP, "Let the compiler reorder floating-point arithmetic."),
    "cpp.use_decompose_tanh": (_FLIP, "Compute tanh from exp."),
    "disable_padding_cpu": (_FLIP, "Leave the strides of intermediate tensors unpadded."),
}

_CUDA = {
    "max_autotune_pointwise": (_FLIP, "Time more block sizes for pointwise kernels and reductions."),
    "coordinate_descent_tuning": (_FLIP, "Refine each kernel's block sizes, one at a time."),
    "coordinate_descent_check_all_directions": (_FLIP, "In that search, also change several sizes at once."),
    "benchmark_fusion": (_FLIP, "Keep a fusion only if it is timed as faster."),
    "benchmark_epilogue_fusion": (_FLIP, "Time a generated product together with what is fused into it."),
    "prologue_fusion": (_FLIP, "Fuse what precedes a generated product into it."),
    "b2b_gemm_pass": (_FLIP, "Run two products in a row as one kernel."),
    "combo_kernels": (_FLIP, "Launch small independent kernels as one."),
    "shape_padding": (_FLIP, "Pad a product's sizes for the tensor cores, where that is timed as faster."),
    "comprehensive_padding": (_FLIP, "Pad the strides of intermediate tensors."),
    "permute_fusion": (_FLIP, "Fold a transposition into the product next to it."),
    "split_reductions": (_FLIP, "Run a long reduction in two stages, to fill the GPU."),
    "online_softmax": (_FLIP, "Find a softmax's maximum and sum in one pass."),
    "dynamic_scale_rblock": (_FLIP, "Shrink a reduction's block if it takes too many registers."),
    "use_fast_math": (_FLIP, "Let exp flush denormal numbers to zero."),
    "triton.persistent_reductions": (_FLIP, "Keep a short reduction's row in registers."),
    "triton.cooperative_reductions": (_FLIP, "Let several blocks share one reduction."),
    "triton.multi_kernel": ("1", "Generate both kinds of reduction, and time them."),
    "triton.prefer_nd_tiling": (_FLIP, "Tile loops along several axes."),
    "triton.coalesce_tiling_analysis": (_FLIP, "Choose tiles by how well their reads coalesce."),
    "triton.use_block_ptr": (_FLIP, "Address memory through block pointers."),
    "triton.enable_persistent_tma_matmul": (_FLIP, "With max_autotune, try Hopper's persistent products."),
}

PROMISING = {"cpu": _BOTH | _CPU, "cuda": _BOTH | _CUDA}
