"""The arguments of Lightning's strategies that accel's lack. A saved config lists them all, at their idle defaults."""

from typing import Any

from accel.errors import MisconfigurationException

_DEVICES = "The Trainer's `accelerator` and `devices` choose the devices."
_HOOKS = "accel sums the gradients itself: `reduce_dtype` compresses them."
_INSTEAD = {
    **dict.fromkeys(("accelerator", "parallel_devices", "device_ids", "device_id", "output_device"), _DEVICES),
    **dict.fromkeys(("precision_plugin", "mixed_precision"), "Set the Trainer's `precision`."),
    **dict.fromkeys(("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period"), _HOOKS),
    "cluster_environment": "accel finds the cluster from the variables of torchrun, srun or mpirun.",
    "checkpoint_io": "Pass it as the Trainer's `plugins`.",
    "start_method": "accel starts the ranks in the way that suits a script or a notebook.",
}
_IDLE = {
    "start_method": "popen",
    "dim": 0,
    **dict.fromkeys(("init_sync", "limit_all_gathers"), True),
    **dict.fromkeys(("check_reduction", "skip_all_reduce_unused_params", "forward_prefetch"), False),
    **dict.fromkeys(("sync_module_states", "batched_grad_copy"), False),
}


def refuse(strategy: object, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and (name not in _IDLE or value != _IDLE[name]):
            advice = _INSTEAD.get(name, "The Trainer's arguments choose the devices and the precision.")
            raise MisconfigurationException(
                f"{type(strategy).__name__} has no argument {name!r}. {advice} Or subclass the strategy."
            )
