"""A file that is ranked by a score holds the weights that got it, which hooks may have swapped in for validation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from accel.checkpoint.weights import plain_name, plain_parameters, plain_state_dict
from accel.notices import warn
from accel.strategies.base import parameters_of
from accel.trainer.probes import Probe, before_forward
from accel.trainer.rollback import on_any_rank
from accel.trainer.snapshots import TensorCopy, is_copyable

if TYPE_CHECKING:
    from accel.trainer.run_state import RunState

SCORED_KEY = "accel_scored"
"""In a checkpoint: the names of the weights that are not those that training goes on from."""
_HOOKS_AROUND_A_SCORE = (
    *(f"on_validation_{name}" for name in ("model_eval", "start", "epoch_start", "batch_start", "epoch_end", "end")),
    *("on_validation_model_train", "on_train_epoch_end"),
)
_TWO_SETS = (
    "validation_step runs the model on two sets of weights, so accel cannot tell which got the monitored score. Ranked "
    "checkpoints hold the trained ones. To rank an average, swap it in for the whole step."
)


class ScoredWeights:
    """The weights that the latest validation scored, where hooks may have swapped others in or changed them since."""

    def __init__(self, run: "RunState") -> None:
        self._run, self._strategy = run, run.strategy
        self._copies: dict[str, TensorCopy] = {}
        self._buffers_before: dict[str, TensorCopy] | None = None
        self._wanted = False
        self._probes = ExitStack()
        self._watched: tuple[nn.Module, str, Probe] | None = None
        self._loaded: dict[str, TensorCopy] = {}

    @contextmanager
    def validating(self) -> Iterator[None]:
        run = self._run
        ranks_files = any(getattr(saver, "monitor", None) for saver in run.trainer.checkpoint_callbacks)
        writes = self._strategy.is_global_zero or self._strategy.sharded
        self.forget()
        if not (ranks_files and writes):
            yield
        elif run.hooks.of_users(*_HOOKS_AROUND_A_SCORE):
            parameters = plain_parameters(run.module)
            self._buffers_before = {name: TensorCopy(each) for name, each in self._tensors() if name not in parameters}
            with self._probing():
                yield
            self._buffers_before = None
            # A buffer that validation itself has set, such as a threshold, belongs with the score.
            self._copies.update({name: TensorCopy(each) for name, each in self._tensors() if name not in self._copies})
        else:
            with self._probing():
                yield

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """A step may swap weights in and out by itself, so the first one's forward pass looks at a layer's."""
        run = self._run
        layers = [] if run.compiler or self._strategy.sharded else self._trained_layers().values()
        layer = next((each for each in layers if not isinstance(each, torch.jit.ScriptModule)), None)
        if layer is not None:
            name, weight = next(entry for entry in layer.named_parameters(recurse=False) if entry[1].requires_grad)
            self._watched = layer, name, Probe([weight])
        try:
            yield
        finally:
            self._watched = None
            self._probes.close()

    def before_step(self) -> None:
        """The layer is watched only during the step, since hooks may save, script or copy it."""
        if self._watched is None:
            return
        (layer, name, probe), self._watched, seen = self._watched, None, set()

        def look() -> None:
            weight = getattr(layer, name, None)
            if weight is None or torch.func.debug_unwrap(weight) is not weight:  # Under `vmap` it has no one value.
                return
            seen.add(swapped := probe.differs([weight]))
            if swapped and not self._copies:
                self._copies = {key: TensorCopy(tensor) for key, tensor in self._tensors()}
            if len(seen) > 1:
                self._probes.close()
                self.forget()
                warn(_TWO_SETS)

        self._probes.enter_context(before_forward(layer, look))

    def after_step(self) -> None:
        """Called after each validation step. The first one has seen the weights that are scored."""
        self._probes.close()
        before, self._buffers_before = self._buffers_before, None
        if before is not None and not self._copies:
            swapped = (
                entry for entry in self._tensors() if not (entry[0] in before and before[entry[0]].equals(entry[1]))
            )
            self._copies = {name: TensorCopy(tensor) for name, tensor in swapped}

    def forget(self) -> None:
        self._copies = {}

    @contextmanager
    def in_files(self, wanted: bool) -> Iterator[None]:
        """Checkpoints that are written in this block hold the scored weights."""
        self._wanted = wanted
        try:
            yield
        finally:
            self._wanted = False

    def replacements(self, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """All ranks call this together."""
        if not self._wanted:
            return {}
        changed = [
            name for name, old in self._copies.items() if name in state_dict and not old.equals(state_dict[name])
        ]
        changed = on_any_rank(self._strategy, changed)
        # Where the module holds the average too, a swap has put the trained weights there. That half stays as it is,
        # so that the file gets its score whether or not it is swapped again.
        trained, layers = self._trained_layers(), dict(_named_layers(self._run.module))
        if any(_layer_of(name) in trained for name in changed):
            changed = [name for name in changed if _layer_of(name) in trained or _only_counts(layers, name)]
        merged = _merged_into(trained)
        return {name: self._copies[name].tensor() for name in changed if name not in merged}

    def note_loaded(self, names: list[str]) -> None:
        """These weights come from a ranked file, and hooks that prepare an evaluation must not move them again."""
        self._loaded = {name: TensorCopy(tensor) for name, tensor in self._tensors() if name in set(names)}

    def put_back_loaded(self) -> None:
        loaded, self._loaded = self._loaded, {}
        for name, tensor in self._tensors() if loaded else ():
            if name in loaded:
                loaded[name].copy_to(tensor)

    def _trained_layers(self) -> dict[str, nn.Module]:
        trained = {each for each in parameters_of(*self._run.trainer.optimizers) if each.requires_grad}
        layers = _named_layers(self._run.module)
        return {name: layer for name, layer in layers if trained & set(layer.parameters(recurse=False))}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        return (entry for entry in plain_state_dict(self._run.module).items() if is_copyable(entry[1]))


def _named_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((plain_name(f"{name}.").rstrip("."), layer) for name, layer in module.named_modules(remove_duplicate=False))


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _only_counts(layers: dict[str, nn.Module], name: str) -> bool:
    """Whether it belongs to a norm layer that has statistics and no weights."""
    layer = layers.get(_layer_of(name))
    return hasattr(layer, "running_mean") and not getattr(layer, "affine", True)


def _merged_into(trained: dict[str, nn.Module]) -> set[str]:
    """The frozen weights to which a layer's own `train` may add its update, as LoRA's does, and will after loading."""
    own = {name: layer for name, layer in trained.items() if name and type(layer).train is not nn.Module.train}
    return {key for name, layer in own.items() for key, each in layer.named_parameters(name) if not each.requires_grad}
