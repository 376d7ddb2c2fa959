"""The one table of migration rules. Run time, `accel scan`, `accel rules` and the docs page all read it.

A rule has the name, and on HPU the status, that Intel's GPU migration table gives the call, but for the two
data-parallel wrappers, which Intel's refuses. Rules that are not in Intel's table follow the same scheme.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from accel.migration.target import Target, short

MATCHED, MODIFIED, IGNORED, BLOCKING = VERDICTS = "matched", "modified", "ignored", "blocking"
_STATUS = {MATCHED: "match", MODIFIED: "modified", IGNORED: "mismatch", BLOCKING: "mismatch"}

FACTORIES = (
    *("empty", "empty_like", "empty_strided", "zeros", "zeros_like", "ones", "ones_like", "full", "full_like", "eye"),
    *("arange", "range", "linspace", "logspace", "tensor", "as_tensor"),
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "normal"),
)
TENSOR_TYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single")
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
# The calls without a 16-bit kernel on the CPU, and the operators behind each.
WIDENED = {
    "torch.nn.functional.avg_pool3d": ("avg_pool3d",),
    "torch.nn.functional.interpolate": ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    "torch.nn.functional.multi_margin_loss": ("multi_margin_loss",),
    "torch.nn.functional.multilabel_margin_loss": ("multilabel_margin_loss_forward",),
    "torch.nn.functional.rrelu": ("rrelu_with_noise", "rrelu_with_noise_"),
}
FFTS = tuple(f"{kind}fft{dims}" for kind in ("", "i", "r", "ir", "h", "ih") for dims in ("", "2", "n"))
NVML_ANSWERED = ("Init", "Shutdown", "DeviceGetCount", "DeviceGetHandleByIndex", "DeviceGetName", "DeviceGetMemoryInfo")
NVML_CALLS = (
    *NVML_ANSWERED,
    *("DeviceGetHandleByUUID", "DeviceGetUUID", "DeviceGetSerial", "DeviceGetMinorNumber", "DeviceGetPersistenceMode"),
    *("DeviceGetCpuAffinity", "DeviceSetCpuAffinity", "DeviceClearCpuAffinity", "DeviceGetMemoryErrorCounter"),
    *("DeviceGetClockInfo", "DeviceGetMaxClockInfo", "DeviceGetCurrentClocksThrottleReasons"),
    *("DeviceGetPowerUsage", "DeviceGetPowerManagementDefaultLimit", "DeviceGetTotalEnergyConsumption"),
    *("DeviceGetTemperature", "DeviceGetTemperatureThreshold", "DeviceGetViolationStatus"),
    *("DeviceGetPerformanceState", "DeviceGetUtilizationRates"),
    *("DeviceRegisterEvents", "EventSetCreate", "EventSetFree", "EventSetWait"),
)
# The calls of torch.accelerator, and the name of each in torch.cuda.
ACCELERATOR_TWINS = {
    **{name: name for name in ("is_available", "device_count", "synchronize", "current_stream", "set_stream")},
    **{name: name for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")},
    **{name: name for name in ("memory_stats", "reset_peak_memory_stats", "reset_accumulated_memory_stats")},
    **dict.fromkeys(("current_device_index", "current_device_idx"), "current_device"),
    **dict.fromkeys(("set_device_index", "set_device_idx"), "set_device"),
    "empty_cache": "empty_cache",
    "get_memory_info": "mem_get_info",
}

# The modules whose names their parent package also exports.
_REEXPORTED = re.compile(
    r"(?<=^torch\.cuda)\.(memory|random|streams|graphs)(?=\.)|(?<=^torch)\.serialization|(?<=^pynvml)\.nvml(?=\.)"
    r"|(?<=^apex\.amp)\.(frontend|handle)|(?<=^apex\.normalization)\.fused_layer_norm(?=\.)"
    r"|(?<=^apex\.optimizers)\.fused_[a-z]+(?=\.)|(?<=\.amp)\.(autocast_mode|grad_scaler)(?=\.)"
    r"|(?<=^torch\.distributed)\.(distributed_c10d|device_mesh)(?=\.)|(?<=\.parallel)\.distributed(?=\.)"
    r"|(?<=^torch\.nn\.parallel)\.(data_parallel|parallel_apply|replicate|scatter_gather)(?=\.)"
    r"|(?<=^torch\.utils\.data)\.dataloader(?=\.)|(?<=^torch\.accelerator)\.memory(?=\.)"
)
_SYNONYMS = {
    "torch.amp.autocast": "torch.autocast",
    "torch.nn.parallel.DataParallel": "torch.nn.DataParallel",
    "torch.GradScaler": "torch.amp.GradScaler",
}


@cache
def usual_name(name: str) -> str:
    """One spelling for each call: `torch.cuda.memory.empty_cache` is `torch.cuda.empty_cache`."""
    name = _REEXPORTED.sub("", name)
    return _SYNONYMS.get(name, name)


@dataclass(frozen=True)
class Rule:
    call: str
    verdict: str
    """Ignored calls do nothing, and blocking ones raise, with no further code than their row."""
    effect: str
    fix: str = ""

    def status(self, target: str) -> str:
        return f"{target}_{_STATUS[self.verdict]}"


def table(target: Target) -> dict[str, Rule]:
    """The rules as they apply to `target`, by the usual name of their call."""
    groups = (_tensors, _devices, _memory, _random, _streams, _precision, _models, _distributed, _apex, _nvml)
    rules = [rule for group in groups for rule in group(target)]
    rules += _any_accelerator(target, {usual_name(rule.call): rule for rule in rules})
    if target.is_cuda:
        rules = [Rule(rule.call, MATCHED, "Unchanged.") for rule in rules]
    return {usual_name(rule.call): rule for rule in rules}


def _each(prefix: str, names: str, verdict: str, effect: str) -> Iterator[Rule]:
    return (Rule(f"{prefix}.{name}", verdict, effect) for name in names.split())


def _inactive(prefix: str, names: str) -> Iterator[Rule]:
    return _each(prefix, names, IGNORED, "Does nothing.")


def _blocked(call: str, fix: str) -> Rule:
    return Rule(call, BLOCKING, f"Raises NotImplementedError. {fix}", fix)


def _forwarded(t: Target, call: str, otherwise: str, verdict: str = MODIFIED, to: str = "") -> Rule:
    """A call that goes to the device's own module where that has it."""
    to = to or call.rpartition(".")[2]
    if t.is_hpu or t.has(to):
        return Rule(call, MATCHED, f"Calls torch.{t.name}.{to}.")
    return _blocked(call, otherwise) if verdict == BLOCKING else Rule(call, verdict, otherwise)


def _casts(t: Target) -> str:
    return "".join(f", {short(asked)} becomes {short(used)}" for asked, used in t.dtypes.items())


def _tensors(t: Target) -> Iterator[Rule]:
    placed = f"A CUDA device becomes {t.name}{_casts(t)}."
    yield from _each("torch", " ".join(FACTORIES), MATCHED, placed)
    yield from _each("torch.Tensor", "to new_empty new_full new_ones new_tensor new_zeros", MATCHED, placed)
    yield Rule("torch.Tensor.cuda", MATCHED, f"Moves the tensor to {t.name}{_casts(t)}.")
    for name, dtype in (("half", torch.float16), ("bfloat16", torch.bfloat16), ("double", torch.float64)):
        yield Rule(f"torch.Tensor.{name}", MATCHED, f"Gives {short(t.dtypes.get(dtype, dtype))} on {t.name}.")
    yield Rule("torch.Tensor.type", MATCHED, f"Takes and returns the torch.cuda type names for tensors on {t.name}.")
    yield Rule("torch.histc", MATCHED, "Takes integers, as on CUDA.")
    yield from _each("torch", " ".join(PRODUCTS), MATCHED, "Takes out_dtype, as on CUDA.")
    yield from (Rule(call, MATCHED, "Computes in float32 where the CPU has no 16-bit kernel.") for call in WIDENED)
    yield from _each("torch.fft", " ".join(FFTS), MATCHED, "Computes a 16-bit input in float32.")
    if t.has_sparse:
        yield Rule("torch.sparse_coo_tensor", MATCHED, placed)
        yield Rule("torch.Tensor.to_sparse", MATCHED, "Unchanged.")
    else:
        effect = f"A sparse tensor that is made on or sent to {t.name} is dense."
        yield from _each("torch", "sparse_coo_tensor Tensor.to_sparse", MODIFIED, effect)
    yield Rule("torch.Tensor.is_cuda", MATCHED, f"True for a tensor on {t.name}.")
    if t.gives_bfloat16:
        yield Rule("torch.Tensor.numpy", MODIFIED, "A bfloat16 tensor gives a float16 copy, as NumPy has no bfloat16.")
    else:
        yield Rule("torch.Tensor.numpy", MATCHED, "Unchanged.")
    if t.pins_memory:
        yield Rule("torch.Tensor.pin_memory", MATCHED, f"Pins the memory for {t.name}.")
        yield Rule("torch.utils.data.DataLoader", MATCHED, f"pin_memory=True pins batches for {t.name}.")
    else:
        yield Rule("torch.Tensor.pin_memory", IGNORED, "Returns the tensor, unpinned.")
        yield Rule("torch.utils.data.DataLoader", MODIFIED, "pin_memory is turned off.")
    for name, dtype in TENSOR_TYPES.items():
        effect = f"Makes, and in isinstance recognises, a {short(t.dtypes.get(dtype, dtype))} tensor on {t.name}."
        yield Rule(f"torch.cuda.{name}", MODIFIED, effect)
    yield Rule("torch.device", MATCHED, f"A CUDA device stands for {t.name}. An index past the last wraps.")
    yield Rule("torch.Tensor.device", MATCHED, f"Is CUDA for a tensor on {t.name}, and equals where it was sent.")
    yield Rule("torch.Tensor.get_device", MATCHED, "The index of that CUDA device.")
    yield Rule("torch.get_default_device", MATCHED, "Is the CPU, or the CUDA device that was set.")
    yield Rule("torch.get_device_module", MATCHED, "Is torch.cuda by default.")
    yield Rule("torch.jit.load", MATCHED, f"A CUDA map_location becomes {t.name}.")
    yield from _each("torch", "set_default_device set_default_dtype set_default_tensor_type", MATCHED, placed)
    yield Rule("torch.UntypedStorage.cuda", MATCHED, f"Moves the storage to {t.name}, as a map_location function asks.")
    yield Rule("torch.serialization.load", MATCHED, f"What was saved on CUDA, or is mapped to it, goes to {t.name}.")


def _devices(t: Target) -> Iterator[Rule]:
    for name, verdict, effect in (
        ("is_available", MATCHED, "True. Callers inside torch still get the real answer."),
        ("init", MATCHED, f"Starts {t.name}."),
        ("is_initialized", MATCHED, f"Whether {t.name} has started."),
        ("device_count", MODIFIED, "The processes launched here." if t.is_cpu else f"The number of {t.name} devices."),
        ("current_device", MODIFIED, "The index of this process's device."),
        ("set_device", MATCHED, f"Chooses this process's {t.name} device."),
        ("device", MATCHED, "Chooses the device for the length of a block."),
        ("device_of", MATCHED, "Chooses a tensor's device for the length of a block."),
        ("synchronize", MATCHED, f"Waits for {t.name} to finish its work."),
        ("get_device_name", MATCHED, f"The name of the {t.name} device."),
        ("get_device_capability", MODIFIED, "The latest CUDA capability, or (7, 5) on a device without bfloat16."),
        ("get_device_properties", MODIFIED, "The device's name and memory, and get_device_capability's answer."),
        ("get_arch_list", MODIFIED, "A fixed list of CUDA architectures."),
        ("is_bf16_supported", MATCHED, f"Whether {t.name} has bfloat16."),
        ("is_tf32_supported", MODIFIED, "Is what get_device_capability implies."),
        ("get_sync_debug_mode", MODIFIED, "The mode last set, or 0."),
        ("CudaError", MODIFIED, "Is RuntimeError."),
        ("OutOfMemoryError", MATCHED, "Is torch.OutOfMemoryError."),
        ("check_error", MODIFIED, "Raises RuntimeError for any code but 0."),
        ("cudart", MODIFIED, "Returns None."),
        ("current_blas_handle", MODIFIED, "Returns 0."),
        ("ipc_collect", MODIFIED, "Returns None."),
    ):
        yield Rule(f"torch.cuda.{name}", verdict, effect)
    yield _forwarded(t, "torch.cuda.can_device_access_peer", "Returns False.")
    yield _forwarded(t, "torch.cuda.get_gencode_flags", "Returns an empty string.")
    yield _forwarded(t, "torch.cuda.set_sync_debug_mode", "Only remembers the mode.")
    for name in ("utilization", "memory_usage"):
        yield _forwarded(t, f"torch.cuda.{name}", "Use the vendor's monitoring tool instead.", BLOCKING)
    yield from _inactive("torch.cuda.nvtx", "range range_push range_pop range_start range_end mark")
    yield from _inactive("torch.cuda.profiler", "start stop profile")
    yield from _inactive("torch.cuda", "_sleep _lazy_init")
    yield Rule("torch.autograd.profiler.emit_nvtx", MODIFIED, "Is disabled.")
    yield Rule("torch.profiler.profile", MODIFIED, "In place of CUDA, records all that torch can profile here.")
    flags = f"Flags can be set, and only allow_tf32 acts, where {t.name} has TF32."
    yield from _each("torch.backends", "cudnn cuda.matmul", MODIFIED, flags)
    yield from _each("torch.backends", "cudnn.is_available cuda.is_built", MODIFIED, "True.")
    yield Rule("torch.backends.cudnn.version", MODIFIED, "A fixed, recent version.")
    yield Rule("torch.version.cuda", MODIFIED, "Is never None, except to installed packages.")


def _any_accelerator(t: Target, cudas: dict[str, Rule]) -> Iterator[Rule]:
    for name, twin in ACCELERATOR_TWINS.items():
        yield replace(cudas[f"torch.cuda.{twin}"], call=f"torch.accelerator.{name}")
    yield replace(cudas["torch.cuda.device"], call="torch.accelerator.device_index")
    yield from (replace(cudas[f"torch.cuda.{name}"], call=f"torch.{name}") for name in ("Stream", "Event"))
    yield Rule("torch.accelerator.current_accelerator", MATCHED, "Is the CUDA device.")
    yield Rule("torch.accelerator.get_device_capability", MODIFIED, f"The real and integer dtypes that {t.name} has.")
    yield from _inactive("torch.accelerator", "empty_host_cache")


def _memory(t: Target) -> Iterator[Rule]:
    used, peak = "The memory in use, or 0 where unknown.", "The highest memory use known."
    for name, otherwise, to in (
        ("memory_allocated", used, ""),
        ("memory_reserved", used, ""),
        ("memory_cached", used, "memory_reserved"),
        ("max_memory_allocated", peak, ""),
        ("max_memory_reserved", peak, ""),
        ("max_memory_cached", peak, "max_memory_reserved"),
        ("mem_get_info", "The free and the total memory, or 0 where unknown.", ""),
        ("memory_stats", "The accelerator's statistics, with CUDA's keys for current and peak bytes, else 0.", ""),
        ("memory_summary", "The accelerator's statistics as text.", ""),
    ):
        yield _forwarded(t, f"torch.cuda.memory.{name}", otherwise, to=to)
    for name in ("reset_peak_memory_stats", "reset_max_memory_allocated"):
        yield _forwarded(t, f"torch.cuda.memory.{name}", "Does nothing.", IGNORED, "reset_peak_memory_stats")
    yield Rule("torch.cuda.memory.list_gpu_processes", MODIFIED, "Describes this process and its reserved memory.")
    for name in ("empty_cache", "set_per_process_memory_fraction"):
        if t.is_hpu:
            yield from _inactive("torch.cuda.memory", name)
        else:
            yield _forwarded(t, f"torch.cuda.memory.{name}", "Does nothing.", IGNORED)
    yield from _inactive(
        "torch.cuda.memory",
        "caching_allocator_alloc caching_allocator_delete memory_snapshot reset_max_memory_cached"
        " reset_accumulated_memory_stats _record_memory_history _dump_snapshot",
    )


def _random(t: Target) -> Iterator[Rule]:
    generator = f"the {t.name} generator"
    for name, effect in (
        ("manual_seed", f"Seeds {generator}"),
        ("seed", f"Gives a random seed to {generator}"),
        ("get_rng_state", f"Returns the state of {generator}"),
        ("set_rng_state", f"Restores the state of {generator}"),
    ):
        yield Rule(f"torch.cuda.random.{name}", MATCHED, f"{effect}.")
        yield Rule(f"torch.cuda.random.{name}_all", MATCHED, f"{effect} of each device.")
    yield Rule("torch.cuda.random.initial_seed", MATCHED, f"The seed of {generator}.")
    yield Rule("torch.cuda.default_generators", MATCHED, f"Each stands for {generator} of its device.")
    yield Rule("torch.manual_seed", MATCHED, f"Seeds {generator} too.")
    yield Rule("torch.random.fork_rng", MATCHED, f"Restores {generator} too.")
    yield Rule("torch.Generator", MATCHED, f"A CUDA generator becomes one that {t.name} accepts.")


def _streams(t: Target) -> Iterator[Rule]:
    has_streams = t.is_hpu or t.has("Stream")
    in_order = "There is one stream, on which work runs in order."
    for name in ("streams.Stream", "StreamContext", "current_stream", "default_stream", "set_stream"):
        yield _forwarded(t, f"torch.cuda.{name}", in_order)
    yield Rule("torch.cuda.stream", MODIFIED, "Returns a StreamContext.")
    yield Rule("torch.cuda.streams.ExternalStream", MODIFIED, "The stream with that cuda_stream, or else a new one.")
    if has_streams:
        yield Rule("torch.cuda.streams.Event", MATCHED, f"Calls torch.{t.name}.Event.")
    else:
        yield Rule("torch.cuda.streams.Event", MODIFIED, "A timing event waits for the device and reads the clock.")
    if has_streams and t.pins_memory and not t.is_hpu:
        yield Rule("torch.Tensor.record_stream", MATCHED, "Unchanged.")
    else:
        yield from _inactive("torch.Tensor", "record_stream")

    replayed = "replays the captured operators one by one, with no gain in speed"
    if t.is_hpu:
        verdict, effect = MATCHED, f"Uses HPUGraph in lazy mode. In eager mode it {replayed}."
    elif t.has("XPUGraph"):
        verdict, effect = MATCHED, "Uses XPUGraph."
    else:
        verdict, effect = MODIFIED, f"A graph {replayed}."
    yield from _each("torch.cuda.graphs", "CUDAGraph graph", verdict, effect)
    yield Rule("torch.cuda.graphs.is_current_stream_capturing", MATCHED, "Whether a graph is being captured.")
    effect = "Graphs the callables where the driver has graphs, and otherwise returns them as they are."
    yield Rule("torch.cuda.graphs.make_graphed_callables", verdict, effect)
    yield Rule("torch.cuda.graphs.graph_pool_handle", IGNORED, "Returns None.")


def _precision(t: Target) -> Iterator[Rule]:
    half = short(t.dtypes.get(torch.float16, torch.float16))
    autocasts = f"Autocasts on {t.name}, by default to {half}{', with the operator lists of CUDA' if t.is_cpu else ''}."
    yield from _each("torch", "autocast cuda.amp.autocast", MATCHED, autocasts)
    for home in ("torch.amp", "torch.cuda.amp"):
        yield from _each(home, "custom_fwd custom_bwd", MATCHED, f"Follows autocast on {t.name}.")
        if t.scaling_obstacle:
            yield Rule(f"{home}.GradScaler", MODIFIED, f"Is disabled: {t.scaling_obstacle}.")
        else:
            yield Rule(f"{home}.GradScaler", MATCHED, f"Scales the loss on {t.name}.")
    effect = "A scaler that migration disabled returns all the usual keys, with a scale of 1."
    yield Rule("torch.cuda.amp.GradScaler.state_dict", MATCHED, effect)
    asks = "is_autocast_enabled get_autocast_dtype get_autocast_gpu_dtype"
    yield from _each("torch", asks, MATCHED, f"Answers for {t.name}.")
    yield from _each("torch", "set_autocast_enabled set_autocast_dtype", MATCHED, f"Sets it for {t.name}.")


def _models(t: Target) -> Iterator[Rule]:
    yield from _each("torch.nn.Module", "cuda to", MATCHED, f"Moves to {t.name} and keeps tied weights{_casts(t)}.")
    yield Rule("torch.nn.Module.half", MATCHED, f"Gives {short(t.dtypes.get(torch.float16, torch.float16))}.")
    compiles = f"Compiles with the {t.accelerator.compile_backend} backend."
    yield from _each("torch", "compile nn.Module.compile", MATCHED, compiles)
    yield Rule("torch.lstm", MATCHED, "Under autocast on the CPU, runs without oneDNN." if t.is_cpu else "Unchanged.")
    if t.has_sparse:
        yield from _each("torch.nn", "Embedding EmbeddingBag", MATCHED, "Unchanged.")
    else:
        effect = f"With sparse=True the layer stays on the CPU, and its output moves to {t.name}."
        yield from _each("torch.nn", "Embedding EmbeddingBag", MODIFIED, effect)
    attention = "torch.nn.functional.scaled_dot_product_attention"
    if t.is_hpu:
        yield Rule(attention, MODIFIED, "Uses FusedSDPA without recompute, unless an attention backend is turned off.")
    else:
        yield Rule(attention, MATCHED, "Unchanged.")
    effect = "Also allows the math kernel, since the kernels named may be CUDA's alone."
    yield from _each("torch", "nn.attention.sdpa_kernel backends.cuda.sdp_kernel", MODIFIED, effect)
    yield Rule("torch.backends.cuda.enable_math_sdp", MODIFIED, "The math kernel stays allowed.")
    if t.accelerator.supports_inference_mode:
        yield Rule("torch.inference_mode", MATCHED, "Unchanged.")
    else:
        yield Rule("torch.inference_mode", MODIFIED, "Is torch.no_grad.")
    adam = "Keeps fused=True." if t.fuses_adam else "Drops fused=True."
    yield from _each("torch.optim", "Adam AdamW", MODIFIED, adam)
    yield from _each("torch.optim", "SGD Adagrad", MODIFIED, "Drops fused=True.")


def _distributed(t: Target) -> Iterator[Rule]:
    starts = "init_process_group new_group device_mesh.init_device_mesh"
    if t.backend:
        yield from _each("torch.distributed", starts, MATCHED, f"Uses {t.backend} where CUDA would use nccl.")
    else:
        fix = "Run one process, or use accel's Trainer."
        for name in starts.split():
            yield Rule(f"torch.distributed.{name}", BLOCKING, f"Raises NotImplementedError for nccl. {fix}", fix)
    for name, effect in (
        ("is_nccl_available", f"Whether {t.backend} is available." if t.backend else "False."),
        ("get_backend", "Returns nccl for a group that would have had it on CUDA."),
        ("device_mesh.DeviceMesh", f"A CUDA mesh becomes one of {t.name}."),
        ("barrier", "Drops device_ids."),
        *((name, "Computes ReduceOp.AVG as a sum and a division.") for name in REDUCTIONS),
    ):
        yield Rule(f"torch.distributed.{name}", MATCHED, effect)
    effect = "Drops device_ids and output_device. Inputs still move to the device."
    yield Rule("torch.nn.parallel.DistributedDataParallel", MATCHED, effect)
    yield Rule("torch.nn.SyncBatchNorm.forward", MATCHED, "Shares the batch statistics without CUDA's kernels.")
    yield from _each("torch.nn", "DataParallel parallel.data_parallel", MODIFIED, "Uses one device, with a notice.")
    yield from _each("torch.nn.parallel", "scatter gather replicate", MODIFIED, "Keeps all shares on one device.")
    yield Rule("torch.nn.parallel.parallel_apply", MODIFIED, "Runs the modules in turn.")
    yield Rule("torch.cuda.nccl.version", MODIFIED, "A fixed, recent version.")
    yield Rule("torch.nn.DataParallel.forward", MODIFIED, "Runs each device's share of the batch in turn.")
    for name in ("broadcast", "broadcast_coalesced", "gather", "reduce_add", "reduce_add_coalesced", "scatter"):
        yield _blocked(f"torch.cuda.comm.{name}", f"Use torch.distributed.{name.partition('_')[0]} instead.")


def _apex(t: Target) -> Iterator[Rule]:
    effect = f"From O1 to O3, runs each model's forward under autocast on {t.name}. Weights keep their dtype."
    yield Rule("apex.amp.frontend.initialize", MODIFIED, effect)
    effect = "Yields the loss unscaled." if t.scaling_obstacle else "Scales the loss, and skips steps that overflow."
    yield Rule("apex.amp.handle.scale_loss", MODIFIED if t.scaling_obstacle else MATCHED, effect)
    yield Rule("apex.amp.master_params", MATCHED, "The optimizer's parameters.")
    yield from _each("apex.amp.frontend", "state_dict load_state_dict", MATCHED, "The loss scales, in apex's format.")
    home = "apex.normalization.fused_layer_norm"
    for name in ("LayerNorm", "RMSNorm"):
        yield Rule(f"{home}.Fused{name}", MODIFIED, f"{name} in float32, returned in the input's dtype.")
        yield Rule(f"{home}.MixedFused{name}", MODIFIED, f"{name} in float32, returned in the weight's dtype.")
    for name, verdict, vendor in (
        ("Adam", MODIFIED, "AdamW"),
        ("SGD", MODIFIED, "SGD"),
        ("LAMB", MATCHED, "Lamb"),
        ("Adagrad", MODIFIED, ""),
    ):
        effect = "apex's update in plain torch."
        if t.is_hpu and vendor:
            effect = f"Habana's Fused{vendor} where that has the options given, and otherwise {effect}"
        yield Rule(f"apex.optimizers.Fused{name}", verdict, effect)
        yield Rule(f"apex.optimizers.Fused{name}.zero_grad", MATCHED, "Sets the gradients to None.")
    yield Rule("apex.parallel.DistributedDataParallel", MODIFIED, "Is torch's, with apex's options for averaging.")
    yield Rule("apex.parallel.convert_syncbn_model", MODIFIED, "Converts to torch's SyncBatchNorm.")


def _nvml(t: Target) -> Iterator[Rule]:
    fix = "Catch pynvml.NVMLError, or remove the call."
    for name in NVML_CALLS:
        call = f"pynvml.nvml.nvml{name}"
        if t.is_hpu:
            yield Rule(call, MATCHED, f"Calls pyhlml.hlml{name}.")
        elif name in NVML_ANSWERED:
            yield Rule(call, MATCHED, "Is answered by the accelerator.")
        else:
            yield Rule(call, BLOCKING, f"Raises NVMLError_NotSupported. {fix}", fix)
