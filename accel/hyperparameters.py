"""The type of `hparams`. Pickles in checkpoints name it by this module, so it must stay here."""

from typing import Any

from accel.errors import did_you_mean


class AttributeDict(dict):
    """A dict whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"There is no hyperparameter {key!r}.{did_you_mean(key, map(str, self))}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value
