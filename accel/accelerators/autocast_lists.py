"""How a GPU's autocast treats an operator that it covers. torch says which those are, but not how."""

CONVOLUTIONS = frozenset(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))
# The operators that are in neither set run in float32.
GPU_LOW = CONVOLUTIONS | {
    *("_convolution", "convolution", "conv_tbc", "prelu", "linear", "einsum", "matmul", "chain_matmul"),
    *("addmm", "addmv", "addr", "addbmm", "baddbmm", "bmm", "mm", "mv", "linalg_multi_dot", "linalg_vecdot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention", "_native_multi_head_attention"),
}
GPU_WIDEST = frozenset({
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot"),
    *("grid_sampler", "index_put", "tensordot", "scatter_add"),
})  # fmt: skip
