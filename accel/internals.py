"""Every private torch API that the core uses. Each is looked up when it is needed, and most have a fall-back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary

from accel.errors import MisconfigurationException
from accel.notices import notice

_optimizer_module = import_module("torch.optim.optimizer")  # `torch.optim` deletes its attribute of that name.


# Modules and state dicts.


def child_modules(module: nn.Module) -> dict[str, nn.Module]:
    """A module's children by name, without calling any method that its class may override."""
    children = getattr(module, "_modules", None)
    if children is None:
        return dict(nn.Module.named_children(module))
    return {name: child for name, child in children.items() if child is not None}


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own buffers that belong in a state dict, by name. Not its children's."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    left_out = getattr(module, "_non_persistent_buffers_set", None)
    if left_out is None:
        left_out = buffers.keys() - module.state_dict().keys() if buffers else ()
    return {name: buffer for name, buffer in buffers.items() if name not in left_out}


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert each parameter, gradient and buffer in place, as `module.to` does."""
    if apply := getattr(module, "_apply", None):
        apply(convert)
        return
    for parameter in module.parameters():
        gradient, parameter.grad = parameter.grad, None
        parameter.data = convert(parameter.data)
        parameter.grad = None if gradient is None else convert(gradient)
    for layer in module.modules():
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(layer, name, convert(buffer))


def initializers(layer: nn.Module) -> tuple[Callable[[], Any] | None, Callable[[nn.Module], Any] | None]:
    """The method that initialises a layer, and for a transformers model the one that initialises each of its layers."""
    kind = type(layer)  # Wrappers such as peft's forward unknown attributes to the model inside.
    own = next(
        (getattr(layer, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(kind, name)), None
    )
    return own, getattr(layer, "_init_weights", None) if hasattr(kind, "base_model_prefix") else None


def uncompiled(model: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """For the result of `torch.compile(module)`: that module, and a function that compiles a callable in the same way.

    For anything else: the model itself, and None.
    """
    if not any(kind.__name__ == "OptimizedModule" for kind in type(model).__mro__):
        return model, None
    (original,) = nn.Module.children(model)
    if (compiler := getattr(model, "dynamo_ctx", None)) is None:
        notice("This torch does not tell which options torch.compile got, so the steps are compiled with its defaults.")
    return original, compiler or torch.compile


def state_dict_metadata(state: Mapping[str, Any]) -> Any:
    """The layer versions that `Module.state_dict` attaches to its result, or None."""
    return getattr(state, "_metadata", None)


def set_state_dict_metadata(state: Any, metadata: Any) -> None:
    """Attach layer versions to an OrderedDict. None attaches nothing."""
    if metadata is not None:
        state._metadata = metadata


# Tensors, autograd and devices.

set_grad_enabled: Callable[[bool], Any] = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
"""The public one also builds a context manager."""


def without_autograd() -> AbstractContextManager[Any]:
    """For a block without gradients: plain tensors' operators skip autograd's checks. Versions still rise."""
    try:  # A dispatch mode would see other operators than it does above autograd.
        return nullcontext() if torch._C._len_torch_dispatch_stack() else torch._C._AutoDispatchBelowAutograd()
    except AttributeError:
        return nullcontext()


def version(tensor: Tensor) -> int | None:
    """A counter that rises when the tensor is changed in place; None where torch keeps none.

    Writes through `.data` or NumPy do not raise it.
    """
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def replace_contents(tensor: Tensor, new: Tensor) -> None:
    """Make `tensor` hold what `new` holds, on any device. It keeps its identity, class, attributes and hooks."""
    swap = getattr(torch._C, "_swap_tensor_impl", None)
    if swap is not None and not hasattr(tensor, "device_mesh"):
        swap(tensor, new)  # Unlike the public function, it accepts the weak references that an LSTM keeps.
    else:
        new.__class__ = type(tensor)
        vars(new).update({**vars(tensor), **vars(new)})
        torch.utils.swap_tensors(tensor, new)
    carry_hooks(tensor, tensor)


def carry_hooks(old: Tensor, new: Tensor) -> None:
    """Have autograd call the hooks of `old` for `new`. They may be one tensor, whose contents have been swapped."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(old, name, None):
            setattr(new, name, hooks)


def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
    """`loss.backward(...)`. For a plain number, torch's Python around its engine is a tenth of a small model's step."""
    if args or kwargs or torch.compiler.is_dynamo_compiling() or not _goes_straight_to_the_engine(loss):
        return loss.backward(*args, **kwargs)
    ones = torch.ones_like(loss)
    torch.autograd._engine_run_backward(
        (loss,), (ones,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def _goes_straight_to_the_engine(loss: Tensor) -> bool:
    """Whether no subclass, mode, patch or error would come between. A patch copies names, but not globals."""
    try:
        return (
            type(loss) is Tensor
            and not has_torch_function_unary(loss)
            and loss.backward.__globals__ is vars(torch._tensor)
            and torch.autograd.backward.__globals__ is vars(torch.autograd)
            and not torch._C._are_functorch_transforms_active()
            and loss.requires_grad
            and loss.is_floating_point()
            and not loss.dim()
            and _engine_takes_these_arguments()
        )
    except AttributeError:
        return False


@cache
def _engine_takes_these_arguments() -> bool:
    try:
        torch.autograd.graph._engine_run_backward(
            (), (), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    except (AttributeError, TypeError):
        return False
    return hasattr(torch.autograd, "_engine_run_backward")


def after_backward(callback: Callable[[], None]) -> bool:
    """Queue `callback` for the end of the running backward pass. False if none is running, or torch cannot."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except (AttributeError, RuntimeError):
        return False
    return True


def custom_backend_name() -> str:
    """The device type of torch's slot for out-of-tree devices: "privateuseone" until a vendor's package renames it."""
    if name := getattr(torch._C, "_get_privateuse1_backend_name", None):
        return str(name())
    device = torch.accelerator.current_accelerator()
    built_in = ("cuda", "mps", "xpu", "hpu", "mtia")
    return "privateuseone" if device is None or device.type in built_in else device.type


# Modules that `fully_shard` has been called on.


class Sharding(NamedTuple):
    layers: list[nn.Module]
    """Those that were given to the one call."""
    reshards: bool
    offloads: bool
    is_tuned: bool
    """Whether it has lists to prefetch, or reshards to fewer ranks after forward."""


@contextmanager
def _without_a_fall_back() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ValueError) as error:
        raise MisconfigurationException(
            f"accel cannot follow the `fully_shard` of torch {torch.__version__} ({error}). Upgrade accel, install "
            "torch 2.13, or use strategy='ddp'."
        ) from error


def _parameter_groups(layer: Any) -> list[Any]:
    state = layer._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


@_without_a_fall_back()
def sharding_of(layer: Any) -> Sharding:
    state, groups = layer._get_fsdp_state(), _parameter_groups(layer)
    partly = any(group._use_post_forward_mesh for group in groups)
    return Sharding(
        list(state._modules),
        all(group.post_forward_mesh_info is not None for group in groups),
        any(hasattr(group.offload_policy, "pin_memory") for group in groups),
        bool(partly or state._states_to_forward_prefetch or state._states_to_backward_prefetch),
    )


@_without_a_fall_back()
def take_sharding_hooks(layer: nn.Module) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Remove the hooks that gather before forward and free after it, to be registered in another order or place."""

    def take(hooks: dict[int, Any]) -> Any:
        (key,) = (key for key, hook in hooks.items() if str(hook.__module__).startswith("torch.distributed.fsdp"))
        return hooks.pop(key)

    return take(layer._forward_pre_hooks), take(layer._forward_hooks)


def gather_targets(layer: Any) -> dict[Tensor, Tensor] | None:
    """For each shard, the parameter that gathers fill, made without memory. None: only a gather will tell."""
    targets = {}
    try:
        for group in _parameter_groups(layer):
            group.lazy_init()
            for each in group.fsdp_params:
                shard = each._sharded_param_data
                if type(shard) is not Tensor:  # A subclass may be gathered in a form of its own.
                    return None
                dtype, ranks = each.param_dtype or each.orig_dtype, each.mesh_info.shard_mesh_size
                each.init_all_gather_outputs([shard.numel()], [dtype], ranks, group.device)
                each.alloc_all_gather_outputs()
                each.init_unsharded_param()
                each.free_unsharded_param()
                targets[each.sharded_param] = each.unsharded_param
    except (AttributeError, TypeError):
        return None
    return targets


def replace_precision_policy(layer: Any, old: Any, new: Any) -> bool:
    """If the layer is gathered by `old`, use `new`, and other parameters to gather into. False if that cannot be."""
    try:
        state, groups = layer._get_fsdp_state(), _parameter_groups(layer)
        if state._mp_policy is not old:
            return True
        parameters = [each for group in groups for each in group.fsdp_params]
        is_known = all({"mp_policy", "all_gather_outputs", "_unsharded_param"} <= vars(p).keys() for p in parameters)
        if not is_known or not all(group.is_sharded and group.mp_policy is old for group in groups):
            return False
    except AttributeError:
        return False
    state._mp_policy = new
    for owner in (*groups, *parameters):
        owner.mp_policy = new
    for each in parameters:
        each.all_gather_outputs = []
        del each._unsharded_param
    return True


# Data loaders.


def stop_workers(loader: Any) -> None:
    """Drop the iterator that a DataLoader keeps for persistent workers. They end once nothing else refers to it."""
    attributes = getattr(loader, "__dict__", {})
    if "_iterator" in attributes and isinstance(loader, torch.utils.data.DataLoader):
        attributes["_iterator"] = None
        return
    for name, value in attributes.items():
        if isinstance(value, Iterator) and type(value).__module__ == torch.utils.data.DataLoader.__module__:
            attributes[name] = None


# Optimizers and schedulers.


def fused_adam_kernels() -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]] | None:
    """The kernels that add to a list of tensors, step Adam and step AdamW. None: call the optimizer's `step`."""
    try:
        return torch._foreach_add_, torch._fused_adam_, torch._fused_adamw_
    except AttributeError:
        return None


def step_observers(optimizer: Optimizer) -> int | None:
    """How many hooks and profilers would see a call of `optimizer.step`, or None if torch does not tell."""
    try:
        return (
            len(optimizer._optimizer_step_pre_hooks)
            + len(optimizer._optimizer_step_post_hooks)
            + len(_optimizer_module._global_optimizer_pre_hooks)
            + len(_optimizer_module._global_optimizer_post_hooks)
            + torch.autograd._profiler_enabled()
        )
    except AttributeError:
        return None


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell the optimizer's schedulers that it has stepped. If torch ignores the mark, they only warn."""
    vars(optimizer)["_opt_called"] = True


def track_steps(optimizer: Any) -> None:
    """Wrap `step` as a scheduler's constructor does. A scheduler whose optimizer lacks this warns of a wrong order."""
    step = optimizer.step
    if hasattr(step, "_wrapped_by_lr_sched"):
        return

    def tracked_step(*args: Any, **kwargs: Any) -> Any:
        mark_stepped(optimizer)
        return step(*args, **kwargs)

    vars(tracked_step)["_wrapped_by_lr_sched"] = True
    optimizer.step = tracked_step


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The schedulers that a SequentialLR or a ChainedScheduler holds, found by type in any list or tuple."""
    lists = (value for value in getattr(scheduler, "__dict__", {}).values() if isinstance(value, list | tuple))
    return [item for items in lists for item in items if isinstance(item, torch.optim.lr_scheduler.LRScheduler)]


# Compiling. torch's compiler is slow to import, so only these functions do.

_TRACING = {
    # By default Dynamo overlooks a hook added to a layer, and changes to a tensor whose dict has not changed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_numpy_random_stream": True,  # Else NumPy's draws would come from torch's generator.
    "allow_unspec_int_on_nn_module": True,  # A counter on a module becomes an input once it has changed.
    "use_lamba_guard_for_object_aliasing": False,  # torch's spelling. Else Python, not C++, checks each parameter.
    "record_runtime_overhead": False,  # Marks for the profiler, set at every call.
}


def traces_backward() -> bool:
    """Whether Dynamo can put `torch.autograd.grad` into a graph."""
    return hasattr(import_module("torch._dynamo").config, "trace_autograd_ops")


def tracing(**more: Any) -> AbstractContextManager[Any]:
    """A block in which Dynamo guards all that it reads, and Inductor draws the random numbers that eager code would."""
    dynamo, stack = import_module("torch._dynamo").config, ExitStack()
    stack.enter_context(dynamo.patch({key: value for key, value in (_TRACING | more).items() if hasattr(dynamo, key)}))
    stack.enter_context(import_module("torch._inductor.config").patch(fallback_random=True))
    # Dynamo would repeat the first draws of a `random.Random` for ever. This way they break the graph.
    generators = getattr(import_module("torch._dynamo.variables.misc"), "RandomVariable", None)
    if generators is not None and (accepts := vars(generators).get("is_supported_random_obj")):
        generators.is_supported_random_obj = staticmethod(lambda _: False)
        stack.callback(setattr, generators, "is_supported_random_obj", accepts)
    return stack


def deferred_effects() -> tuple[set[int], bool] | None:
    """For a backend: what the traced code does only after its graph has run. None if torch does not tell.

    That is the ids of the objects that it changes, and whether it puts a hook on an input's gradient.
    """
    try:
        effects = import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx().output.side_effects
        changed = {key for key, variable in effects.id_to_variable.items() if effects.is_modified(variable)}
        return changed, bool(effects.tensor_hooks)
    except AttributeError:
        return None


def compile_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile` raises when it cannot compile a function, before any of it has run."""
    errors = import_module("torch._dynamo.exc")
    return tuple(getattr(errors, name, RuntimeError) for name in ("TorchDynamoException", "FailOnRecompileLimitHit"))


def compile_graph(backend: Any, options: dict[str, Any], graph: Any, inputs: list[Any]) -> Callable[..., Any]:
    """Give one of Dynamo's graphs to a backend, as `torch.compile(backend=..., options=...)` does."""
    if backend == "inductor":
        with _trusting_guards():
            return torch._TorchCompileInductorWrapper(None, options, None)(graph, inputs)
    return import_module("torch._dynamo").lookup_backend(backend)(
        graph, inputs, **({"options": options} if options else {})
    )


@contextmanager
def _trusting_guards() -> Iterator[None]:
    """Leave out Inductor's slow check of each input's shape and strides, which Dynamo's guards have just made."""
    writer = getattr(import_module("torch._inductor.codegen.wrapper"), "PythonWrapperCodegen", None)
    with ExitStack() as stack:
        if writer is not None and (check := vars(writer).get("codegen_input_size_asserts")):
            writer.codegen_input_size_asserts = lambda _: None
            stack.callback(setattr, writer, "codegen_input_size_asserts", check)
        yield


def is_restart(error: Exception) -> bool:
    """Whether a backend raised this to make Dynamo trace again."""
    return isinstance(error, import_module("torch._dynamo.exc").RestartAnalysis)


@contextmanager
def marked(fixed_shapes: list[Tensor], fixed_addresses: list[Tensor]) -> Iterator[None]:
    """A trace in this block takes these shapes as constants, whatever earlier ones saw, and these addresses as lasting.

    The marks are attributes, which would be saved with the tensors, so they come off again.
    """
    dynamo = import_module("torch._dynamo")
    names = [(tensor, set(vars(tensor))) for tensor in (*fixed_shapes, *fixed_addresses)]
    for tensor in fixed_shapes:
        dynamo.mark_static(tensor)
    for tensor in fixed_addresses:
        dynamo.mark_static_address(tensor, guard=False)
    try:
        yield
    finally:
        for tensor, before in names:
            for name in [name for name in vars(tensor) if "_dynamo" in name and name not in before]:
                delattr(tensor, name)


def last_failed_guard(code: Any) -> str:
    """Why Dynamo last traced this code again."""
    failures = getattr(import_module("torch._dynamo.utils"), "guard_failures", {}).get(code, [])
    reason = str(failures[-1]).partition(": ")[2].partition("#")[0].strip() if failures else ""
    return reason or "TORCH_LOGS=recompiles names them"


def forget_programs(code: Any) -> None:
    """Free what Dynamo has compiled for this code."""
    if reset := getattr(import_module("torch._dynamo.eval_frame"), "reset_code", None):
        reset(code)


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made to run a compiled version whose guards hold, or else its own code.

    It leaves out `torch.compile`'s wrapper, which takes as long as a small model's step.
    """
    frames = import_module("torch._dynamo.eval_frame")
    set_callback = getattr(torch._C._dynamo.eval_frame, "set_eval_frame", None)
    if set_callback is None or not hasattr(frames, "_stance"):
        return function

    def run(*args: Any) -> Any:
        previous = set_callback(False if frames._stance.stance != "force_eager" else None)
        try:
            return function(*args)
        finally:
            set_callback(previous)

    return run


def gradient_hooks(parameters: list[Tensor]) -> list[Any]:
    """The functions that autograd calls with these parameters' gradients. [None] if torch does not tell."""
    try:
        hooked = [each for each in parameters if each._backward_hooks or each._post_accumulate_grad_hooks]
    except AttributeError:
        return [None]
    if not hooked:
        return []
    kinds = (hooks for each in hooked for hooks in (each._backward_hooks, each._post_accumulate_grad_hooks) if hooks)
    return [hook for hooks in kinds for hook in hooks.values()]
