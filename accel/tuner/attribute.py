"""A hyperparameter that the Tuner sets, wherever the program keeps it."""

from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from accel.errors import MisconfigurationException


class Attribute:
    """The first of `names` that the module, the DataModule or their `hparams` have. It is set in all that have it."""

    def __init__(self, names: list[str], module: Any, datamodule: Any, way_out: str) -> None:
        self._module, self._datamodule = module, datamodule
        for self.name in names:
            if self._holders(module):
                return
        wanted = " or ".join(map(repr, names))
        raise MisconfigurationException(f"The model, DataModule and hparams have no {wanted} to set. {way_out}")

    def _holders(self, module: Any) -> list[Any]:
        owners = [owner for owner in (module, self._datamodule) if owner is not None]
        tables = [owner.hparams for owner in owners if self.name in owner.hparams]
        return [owner for owner in owners if self._is_settable(owner)] + tables

    def _is_settable(self, owner: Any) -> bool:
        declared = getattr(type(owner), self.name, None)
        return declared.fset is not None if isinstance(declared, property) else hasattr(owner, self.name)

    def set(self, value: Any) -> None:
        for holder in self._holders(self._module):
            self._assign(holder, value)

    @contextmanager
    def set_to(self, value: Any, module: Any) -> Iterator[None]:
        """For one trial, which may run a copy of the module."""
        with ExitStack() as stack:
            for holder in self._holders(module):
                old = holder[self.name] if isinstance(holder, MutableMapping) else getattr(holder, self.name)
                stack.callback(self._assign, holder, old)
                self._assign(holder, value)
            yield

    def _assign(self, holder: Any, value: Any) -> None:
        if isinstance(holder, MutableMapping):
            holder[self.name] = value
        else:
            setattr(holder, self.name, value)
