"""An optimizer's state in a checkpoint, matched to the live parameters by name."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from accel.checkpoint.weights import sharded_like
from accel.data.batches import leaves, map_tensors
from accel.engine.fusion import IMPLEMENTATION_KEYS, load_portable_state
from accel.errors import CheckpointError
from accel.notices import notice

Names = list[list[str | None]]
Groups = list[list[Tensor]]

# State keys that tell torch's optimizers apart.
_OWN_KEYS: dict[Any, set[str]] = {
    (optim.Adam, optim.RAdam, optim.SparseAdam): {"exp_avg_sq"},
    optim.NAdam: {"mu_product"},
    optim.Adamax: {"exp_inf"},
    optim.SGD: {"momentum_buffer"},
    optim.RMSprop: {"square_avg"},
    optim.Adadelta: {"acc_delta"},
    optim.Adagrad: {"sum"},
    optim.Adafactor: {"row_var", "variance"},
    optim.ASGD: {"ax"},
    optim.Rprop: {"prev"},
    optim.LBFGS: {"n_iter"},
}
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"}
_ELEMENTWISE |= {"acc_delta", "sum", "variance", "ax", "prev", "step_size", "z"}
# Options that files from older torch releases lack.
_LATER_OPTIONS = {*IMPLEMENTATION_KEYS, "maximize", "differentiable", "decoupled_weight_decay"}


class _MismatchError(Exception):
    """Why a saved state does not fit the optimizer."""


def parameter_names(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Names:
    """For each group, its parameters' names; None for a tensor that `parameters` lacks."""
    names = _names_by_id(parameters)
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def restore_optimizer(
    optimizer: Optimizer, state: dict[str, Any], names: Names | None, parameters: Mapping[str, Tensor], path: object
) -> list[int]:
    """Load a state that was saved with `names`, or without any, from the file at `path`. `state` is left unchanged.

    The optimizer keeps its own order, and gains the groups and parameters that were added to the saved one.
    Returns, for `restore_scheduler`, the position at which each of its groups was saved.
    """
    live = [list(group["params"]) for group in optimizer.param_groups]
    labels = _names_by_id(parameters)
    if not parameters or not any(map(any, names or ())):  # Saved or loaded without its module.
        names = None
    try:
        saved, order = (live, list(range(len(live)))) if names is None else _match(live, names, parameters)
        groups = [_extended(own, saved[index]) for own, index in zip(live, order, strict=True)]
        order, groups = _with_added_groups(order, groups, saved)
        if isinstance(optimizer, optim.LBFGS):  # Its state is vectors over all parameters, in the saved order.
            groups = saved
        loadable = _Translation(optimizer, saved, order, groups, labels, by_name=names is not None).of(state)
        _regroup(optimizer, groups, loadable, labels)
        try:
            load_portable_state(optimizer, loadable)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise _MismatchError(f"loading it raised {type(error).__name__}: {error}") from error
    except _MismatchError as error:
        raise CheckpointError(
            f"The optimizer state in {path} does not fit this {type(optimizer).__name__}: {error}. Build the optimizer "
            "as it was saved. To keep only the weights, start a new run with load_from_checkpoint."
        ) from error
    return order


def restore_scheduler(scheduler: Any, state: dict[str, Any], order: list[int]) -> None:
    """Load a scheduler's state. Its values for each group follow the `order` that `restore_optimizer` returned."""

    def reordered(saved: Any, own: Any, key: str = "") -> Any:
        if isinstance(saved, dict) and isinstance(own, dict):
            return {name: reordered(value, own.get(name), str(name)) for name, value in saved.items()}
        if not isinstance(saved, list):
            return saved
        moved = [saved[index] for index in order if index < len(saved)]
        # A list has a value for each group if its name says so, or if the live scheduler has it in the new order.
        if len(moved) == len(saved) and (re.search(r"(lrs?|lr_lambdas|momentums)$", key) or repr(moved) == repr(own)):
            return moved
        is_parallel = isinstance(own, list) and len(own) == len(saved)
        return list(map(reordered, saved, own)) if is_parallel else saved

    scheduler.load_state_dict(state if order == sorted(order) else reordered(state, scheduler.state_dict()))


def _names_by_id(parameters: Mapping[str, Tensor]) -> dict[int, str]:
    return {id(parameter): name for name, parameter in reversed(list(parameters.items()))}


def _label(tensor: Tensor, labels: dict[int, str]) -> str:
    return repr(labels[id(tensor)]) if id(tensor) in labels else "a tensor outside the module"


def _match(live: Groups, names: Names, parameters: Mapping[str, Tensor]) -> tuple[Groups, list[int]]:
    """The live tensors in the saved arrangement, and the position at which each live group was saved."""
    labels = _names_by_id(parameters)
    if lost := [name for group in names for name in group if name is not None and name not in parameters]:
        raise _MismatchError(
            f"it has {lost[0]!r}, which the module lacks (if that was renamed, rename it in the checkpoint's "
            "'optimizer_parameter_names' too)"
        )
    homes = {id(parameters[name]): i for i, group in enumerate(names) for name in group if name is not None}
    claimed: dict[int, int] = {}  # From a saved group's position to the live group's.
    for position, group in enumerate(live):
        named = [tensor for tensor in group if id(tensor) in labels]
        for tensor in named:
            if (home := homes.get(id(tensor))) is None:
                raise _MismatchError(f"it lacks {_label(tensor, labels)}")
            if home != homes[id(named[0])] or claimed.setdefault(home, position) != position:
                raise _MismatchError(f"it has {_label(tensor, labels)} in a group with other parameters")
    # Tensors outside the module have no names. They go by their order in a group, and groups of only those by theirs.
    unnamed = [[tensor for tensor in group if id(tensor) not in labels] for group in live]
    for position in sorted(set(range(len(live))) - set(claimed.values())):
        free = [i for i, group in enumerate(names) if i not in claimed and group.count(None) == len(unnamed[position])]
        if not free:
            raise _MismatchError(f"it has nothing like group {position}, which holds no parameter of the module")
        claimed[free[0]] = position
    saved = []
    for index, row in enumerate(names):
        others = unnamed[claimed[index]] if index in claimed else []
        if len(others) != row.count(None):
            raise _MismatchError(
                f"its group {index} has {row.count(None)} tensor(s) that are not the module's parameters, and the "
                f"optimizer has {len(others)} there"
            )
        saved.append([others.pop(0) if name is None else parameters[name] for name in row])
    return saved, sorted(claimed, key=claimed.__getitem__)


def _extended(own: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
    present = set(map(id, own))
    return own + [tensor for tensor in saved if id(tensor) not in present]


def _with_added_groups(order: list[int], groups: Groups, saved: Groups) -> tuple[list[int], Groups]:
    """Groups that only the saved optimizer had return to their old places, or go last if the others have moved."""
    added = [index for index in range(len(saved)) if index not in order]
    by_index = dict(enumerate(saved)) | dict(zip(order, groups, strict=True))
    order = sorted(order + added) if order == sorted(order) else order + added
    return order, [by_index[index] for index in order]


def _regroup(optimizer: Optimizer, groups: Groups, state: dict[str, Any], labels: dict[int, str]) -> None:
    """Give the optimizer these groups. Each of its present groups is a part of one of them."""
    present = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    unplaced, placed = list(optimizer.param_groups), []
    for position, tensors in enumerate(groups):
        ids = set(map(id, tensors))
        matches = [
            i for i, g in enumerate(unplaced) if (id(g["params"][0]) in ids if g["params"] else not ids & present)
        ]
        if matches:
            placed.append(unplaced.pop(matches[0]))
            placed[-1]["params"][:] = tensors  # In place: LBFGS and wrappers keep a reference to the list.
            continue
        options = state["param_groups"][position] if _has_torchs_layout(state) else {}
        options = {key: value for key, value in options.items() if value is not None or key not in IMPLEMENTATION_KEYS}
        optimizer.add_param_group({**options, "params": tensors})
        placed.append(optimizer.param_groups[-1])
    optimizer.param_groups[:] = placed
    if gained := [tensor for tensors in groups for tensor in tensors if id(tensor) not in present]:
        notice(
            f"{type(optimizer).__name__} gets back {len(gained)} parameter(s) that it had when it was saved, "
            f"starting with {_label(gained[0], labels)}."
        )


def _has_torchs_layout(state: Any) -> bool:
    return isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and "param_groups" in state


class _Translation:
    """Checks a saved state, and copies it into the order of the live optimizer."""

    def __init__(
        self, optimizer: Any, saved: Groups, order: list[int], groups: Groups, labels: dict[int, str], by_name: bool
    ) -> None:
        self._optimizer, self._saved, self._order, self._groups = optimizer, saved, order, groups
        self._labels, self._by_name = labels, by_name
        pairs = (pair for i, group in zip(order, groups, strict=True) for pair in zip(saved[i], group, strict=False))
        moved = [new for old, new in pairs if old is not new]
        moved += [tensor for position, i in enumerate(order) if i != position for tensor in saved[i]]
        self._moved = _label(moved[0], labels) if moved else None
        self._is_torchs = type(optimizer).__module__.startswith(("torch.optim.", "accel.")) or any(
            group.get("fused") for group in optimizer.param_groups
        )

    def of(self, state: Any, is_outermost: bool = True) -> Any:
        """A wrapper has a format of its own, with the state of the optimizer that it wraps somewhere inside."""
        if _has_torchs_layout(state) and (is_outermost or self._sizes(state) == list(map(len, self._saved))):
            rest = {key: self.of(value, False) for key, value in state.items() if key not in ("state", "param_groups")}
            return {**rest, **self._rearranged(state, is_outermost)}
        if type(state) is dict:
            return {key: self.of(value, False) for key, value in state.items()}
        if self._moved and any(isinstance(leaf, Tensor) and leaf.numel() > 1 for leaf in leaves(state)):
            raise _MismatchError(f"{self._moved} has moved, and a part of the state has a format that cannot follow it")
        return map_tensors(state, Tensor.clone)

    @staticmethod
    def _sizes(state: Mapping[str, Any]) -> list[int]:
        return [len(group["params"]) for group in state["param_groups"]]

    def _rearranged(self, state: Mapping[str, Any], is_outermost: bool) -> dict[str, Any]:
        if (sizes := self._sizes(state)) != (wanted := list(map(len, self._saved))):
            raise _MismatchError(f"its groups have {sizes} parameters and not {wanted}, and no names tell which")
        owners: dict[Any, Tensor] = {}
        groups = []
        for index, tensors in zip(self._order, self._groups, strict=True):
            group = state["param_groups"][index]
            places = {id(tensor): place for place, tensor in enumerate(self._saved[index])}
            # torch pairs each key in "params" with the live parameter at the same place.
            lists = {k: [group[k][places[id(t)]] for t in tensors] for k in ("params", "param_names") if k in group}
            options = self.of({key: value for key, value in group.items() if key not in lists}, False)
            groups.append({**(self._completed(options) if is_outermost else options), **lists})
            owners.update(zip(lists["params"], tensors, strict=True))
        entries = {
            key: self._entry(entry, owners[key]) if key in owners else self.of(entry, False)
            for key, entry in state["state"].items()
        }
        return {"state": entries, "param_groups": groups}

    def _completed(self, options: dict[str, Any]) -> dict[str, Any]:
        """A group's options, and the optimizer's defaults for those that a later release of its library added."""
        defaults = getattr(self._optimizer, "defaults", {})
        lacking = defaults.keys() - options.keys() - _LATER_OPTIONS
        foreign = options.keys() - _LATER_OPTIONS - set(defaults).union(*self._optimizer.param_groups)
        if lacking and foreign:
            raise _MismatchError(f"it is another optimizer's, with the option {min(foreign)!r} and no {min(lacking)!r}")
        return {key: value for key, value in defaults.items() if key not in IMPLEMENTATION_KEYS} | options

    def _entry(self, entry: Any, parameter: Tensor) -> Any:
        if not isinstance(entry, Mapping):
            return map_tensors(entry, Tensor.clone)
        label = _label(parameter, self._labels)
        own = next((keys for kind, keys in _OWN_KEYS.items() if isinstance(self._optimizer, kind)), None)
        if own and self._is_torchs and not own & entry.keys() and entry.keys() & set().union(*_OWN_KEYS.values()):
            raise _MismatchError(f"it is another optimizer's, with {', '.join(map(str, entry))} for {label}")
        for key, value in entry.items():
            if isinstance(value, Tensor) and not self._fits(key, value, parameter):
                raise _MismatchError(
                    f"the {key} for {label} has the shape {tuple(value.shape)}, and not {self._shape(key, parameter)}"
                    + ("" if self._by_name else " (the file names no parameters, so their order must be as it was)")
                )
        return map_tensors(entry, lambda tensor: sharded_like(parameter, tensor).clone())

    def _fits(self, key: str, value: Tensor, parameter: Tensor) -> bool:
        if self._shape(key, parameter) in (None, value.shape):
            return True
        if self._is_torchs:
            return False
        # Other libraries also keep flat or low-rank state under these keys. That is wrong only if it was matched by
        # position and has another parameter's shape.
        if self._by_name and id(parameter) in self._labels:
            return True
        return all(self._shape(key, other) != value.shape for group in self._groups for other in group)

    def _shape(self, key: str, parameter: Tensor) -> tuple[int, ...] | None:
        """The shape that the state under `key` should have, where that is known."""
        shape = tuple(parameter.shape)
        if key in ("d", "prev_flat_grad") and isinstance(self._optimizer, optim.LBFGS):
            return (sum(tensor.numel() * (1 + tensor.is_complex()) for tensor in self._groups[0]),)
        rows, columns = shape[:-1], shape[:-2] + shape[-1:]
        factors = {"row_var": (*rows, 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
        return (
            shape if key in _ELEMENTWISE else (factors | {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}).get(key)
        )
