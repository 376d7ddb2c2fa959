"""State dicts under the plain module's names, whether it is compiled, sharded or neither."""

import textwrap
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from accel.checkpoint.empty import make_room
from accel.data.batches import map_tensors
from accel.errors import CheckpointError
from accel.internals import set_state_dict_metadata, state_dict_metadata


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """This rank's values of a tensor, outside autograd."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def laid_out_like(like: Any, local: Tensor) -> Tensor:
    """This rank's values as a sharded tensor, if `like` is one."""
    if not is_sharded(like):
        return local
    mesh, placements = like.device_mesh, like.placements
    return type(like).from_local(local.to(like.device), mesh, placements, shape=like.shape, stride=like.stride())


def whole(tensor: Any) -> Any:
    """For a sharded tensor, all ranks call this together."""
    if not is_sharded(tensor):
        return tensor
    kind = tensor.device_mesh.device_type  # An offloaded shard is on the host, where the mesh cannot send it from.
    return (tensor if tensor.device.type == kind else tensor.to(kind)).full_tensor()


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    plain = OrderedDict((plain_name(name), value) for name, value in state.items())
    if versions := state_dict_metadata(state):
        set_state_dict_metadata(plain, OrderedDict((plain_name(name), entry) for name, entry in versions.items()))
    return plain


def plain_parameters(module: nn.Module) -> dict[str, Tensor]:
    """A tied parameter stands under each of its names."""
    return {plain_name(name): parameter for name, parameter in module.named_parameters(remove_duplicate=False)}


def load_weights(
    module: nn.Module, saved: Mapping[str, Any], strict: bool, path: object, left_out: Collection[str] = ()
) -> None:
    """`left_out` names the weights that `saved` lacks on purpose."""
    live = module.state_dict()
    names = {plain_name(name): name for name in live}
    state = OrderedDict((names.get(plain_name(name), name), value) for name, value in saved.items())
    state.update({name: sharded_like(live[name], value) for name, value in state.items() if name in live})
    set_state_dict_metadata(state, state_dict_metadata(saved))
    make_room(module, state)
    try:
        result = module.load_state_dict(state, strict=strict and not left_out)
        if strict and left_out:
            missing = [name for name in result.missing_keys if plain_name(name) not in left_out]
            if missing or result.unexpected_keys:
                raise RuntimeError(f"\nMissing keys: {missing}.\nUnexpected keys: {result.unexpected_keys}.")
    except RuntimeError as error:
        faults = [textwrap.shorten(line, 200) for line in str(error).splitlines()[1:4]] or [str(error)]
        raise CheckpointError(
            f"The weights in {path} do not fit {type(module).__name__}. {' '.join(faults)} Build the model as it was "
            "saved or name another checkpoint; strict=False and `strict_loading = False` allow missing or extra keys."
        ) from error


def gathered(state: Any, keep: bool) -> Any:
    """Whole tensors for sharded ones. All ranks take part, but only one needs to `keep` them."""

    def gather(tensor: Any) -> Tensor | None:
        tensor = whole(tensor)
        return tensor.cpu() if keep else None

    return map_tensors(state, gather)


def sharded_like(like: Any, value: Any) -> Any:
    """This rank's shard of a whole tensor, if `like` is sharded."""
    if not is_sharded(like) or not isinstance(value, Tensor) or is_sharded(value) or value.shape != like.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return shard if like.is_meta else shard.to(like.device)
