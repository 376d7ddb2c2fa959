"""The name and status of each of the 162 calls in Intel's GPU migration table."""

_GROUPS = """
hpu_match apex.optimizers FusedLAMB
hpu_match apex.optimizers.FusedAdagrad zero_grad
hpu_match apex.optimizers.FusedAdam zero_grad
hpu_match apex.optimizers.FusedLAMB zero_grad
hpu_match apex.optimizers.FusedSGD zero_grad
hpu_match pynvml.nvml nvmlDeviceClearCpuAffinity nvmlDeviceGetClockInfo nvmlDeviceGetCount nvmlDeviceGetCpuAffinity
hpu_match pynvml.nvml nvmlDeviceGetCurrentClocksThrottleReasons nvmlDeviceGetHandleByIndex nvmlDeviceGetHandleByUUID
hpu_match pynvml.nvml nvmlDeviceGetMaxClockInfo nvmlDeviceGetMemoryErrorCounter nvmlDeviceGetMemoryInfo
hpu_match pynvml.nvml nvmlDeviceGetMinorNumber nvmlDeviceGetName nvmlDeviceGetPerformanceState
hpu_match pynvml.nvml nvmlDeviceGetPersistenceMode nvmlDeviceGetPowerManagementDefaultLimit nvmlDeviceGetPowerUsage
hpu_match pynvml.nvml nvmlDeviceGetSerial nvmlDeviceGetTemperature nvmlDeviceGetTemperatureThreshold
hpu_match pynvml.nvml nvmlDeviceGetTotalEnergyConsumption nvmlDeviceGetUUID nvmlDeviceGetUtilizationRates
hpu_match pynvml.nvml nvmlDeviceGetViolationStatus nvmlDeviceRegisterEvents nvmlDeviceSetCpuAffinity
hpu_match pynvml.nvml nvmlEventSetCreate nvmlEventSetFree nvmlEventSetWait nvmlInit nvmlShutdown
hpu_match torch autocast compile empty empty_like randn rand_like rand randint randn_like zeros zeros_like arange
hpu_match torch range full full_like eye empty_strided ones ones_like
hpu_match torch.Tensor cuda half pin_memory to type
hpu_match torch.cuda StreamContext can_device_access_peer current_stream default_stream get_device_name
hpu_match torch.cuda get_gencode_flags init is_available is_bf16_supported is_initialized memory_usage set_device
hpu_match torch.cuda set_stream set_sync_debug_mode synchronize utilization
hpu_match torch.cuda.amp.GradScaler state_dict
hpu_match torch.cuda.graphs CUDAGraph graph is_current_stream_capturing make_graphed_callables
hpu_match torch.cuda.memory max_memory_allocated max_memory_cached max_memory_reserved mem_get_info memory_allocated
hpu_match torch.cuda.memory memory_cached memory_reserved memory_stats memory_summary reset_max_memory_allocated
hpu_match torch.cuda.memory reset_peak_memory_stats
hpu_match torch.cuda.random get_rng_state get_rng_state_all initial_seed manual_seed manual_seed_all seed seed_all
hpu_match torch.cuda.random set_rng_state set_rng_state_all
hpu_match torch.cuda.streams Stream
hpu_match torch.distributed barrier get_backend init_process_group is_nccl_available
hpu_match torch.nn.parallel DistributedDataParallel
hpu_match torch.serialization load
hpu_match torch.utils.data DataLoader
hpu_mismatch apex.parallel DistributedDataParallel
hpu_mismatch torch.Tensor record_stream
hpu_mismatch torch.cuda.comm broadcast broadcast_coalesced gather reduce_add reduce_add_coalesced scatter
hpu_mismatch torch.cuda.graphs graph_pool_handle
hpu_mismatch torch.cuda.memory caching_allocator_alloc caching_allocator_delete empty_cache memory_snapshot
hpu_mismatch torch.cuda.memory reset_max_memory_cached set_per_process_memory_fraction
hpu_mismatch torch.cuda.nvtx range
hpu_mismatch torch.nn DataParallel
hpu_modified apex.amp.frontend initialize
hpu_modified apex.normalization.fused_layer_norm FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm
hpu_modified apex.optimizers FusedAdagrad FusedAdam FusedSGD
hpu_modified torch.Tensor numpy
hpu_modified torch.cuda BFloat16Tensor BoolTensor ByteTensor CharTensor CudaError DoubleTensor FloatTensor HalfTensor
hpu_modified torch.cuda IntTensor LongTensor ShortTensor check_error cudart current_blas_handle current_device
hpu_modified torch.cuda device_count get_arch_list get_device_capability get_device_properties get_sync_debug_mode
hpu_modified torch.cuda ipc_collect stream
hpu_modified torch.cuda.amp GradScaler
hpu_modified torch.cuda.memory list_gpu_processes
hpu_modified torch.cuda.streams ExternalStream
hpu_modified torch.nn Embedding EmbeddingBag
hpu_modified torch.nn.functional scaled_dot_product_attention
"""
STATUS = {
    f"{home}.{name}": status for status, home, *names in map(str.split, _GROUPS.strip().splitlines()) for name in names
}
