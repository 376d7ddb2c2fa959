"""`save_hyperparameters`, and building a class again from what it saved."""

import copy
import functools
import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from torch import nn

from accel.checkpoint.constructor import Call, Construction, arguments_with_secrets, repeat
from accel.checkpoint.credentials import without_url_passwords
from accel.checkpoint.values import UNKNOWN, contents, data_size, describe, digest, has_secret
from accel.errors import MisconfigurationException, did_you_mean
from accel.hyperparameters import AttributeDict
from accel.notices import warn

T = TypeVar("T", bound="HyperparametersMixin")

_MOST_DIFFERENCES = 20

_constructions: dict[int, Construction] = {}
"""By the id of each object whose constructor is running."""


class Saved(NamedTuple):
    """What `save_hyperparameters` knows besides the values."""

    argument: str | None
    is_logged: bool
    record: dict[str, Any]


class Entries(NamedTuple):
    """The keys under which a checkpoint has an object's hyperparameters and the parts of `Saved`."""

    hparams: str
    argument: str
    record: str


class HyperparametersMixin:
    _hparams_name: str | None = None
    _log_hyperparams = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wraps `__init__` to note its arguments: by the time it saves them, it may have changed or renamed them."""
        super().__init_subclass__(**kwargs)
        if not inspect.isfunction(init := vars(cls).get("__init__")):
            return
        signature = inspect.signature(init)

        @functools.wraps(init)
        def noting_arguments(self: HyperparametersMixin, /, *args: Any, **kwargs: Any) -> None:
            try:
                given = signature.bind(self, *args, **kwargs).arguments
            except TypeError:
                given = None  # The call below says what is wrong, or a decorator of the user's mends it.
            is_outermost = id(self) not in _constructions
            construction = _constructions.setdefault(id(self), Construction())
            try:
                if given is not None:
                    construction.calls.append(Call(cls, signature, given))
                init(self, *args, **kwargs)
                if is_outermost and "_hparams_initial" in vars(self):
                    self._record_construction(construction)
            finally:
                if is_outermost:
                    del _constructions[id(self)]

        noting_arguments.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = noting_arguments  # type: ignore[method-assign, assignment]

    @property
    def hparams(self) -> Any:
        """What `save_hyperparameters` kept, as keys and as attributes. Checkpoints and loggers get them."""
        if "_hparams" not in self.__dict__:
            self._hparams = AttributeDict()
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        """`hparams` as `save_hyperparameters` left them. It is a copy, down to the models and datasets in it."""
        return _copy_of_data(self.__dict__.get("_hparams_initial", AttributeDict()))

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Keep the constructor's arguments in `hparams`. Call it in the constructor.

        Args:
            *args: The names to keep, or one dict, namespace or dataclass whose entries to keep. By default all.
            ignore: The names to leave out.
            frame: The constructor's stack frame, if that is not the caller's.
            logger: Whether the loggers get them too.
        """
        frames = list(_constructor_frames(self, frame or inspect.stack(0)[1].frame))
        arguments, own = _arguments(self, frames), _arguments(self, frames[:1])
        construction = _constructions.get(id(self)) or Construction()
        self._hparams_name = "kwargs" if arguments else None
        if len(args) == 1 and not isinstance(args[0], str):
            self._hparams_name = next((name for name, value in arguments.items() if value is args[0]), None)
            values = dict(args[0]) if isinstance(args[0], Mapping) else contents(args[0])
            if values is None:
                raise MisconfigurationException(
                    "save_hyperparameters takes names, or one dict, namespace or dataclass, "
                    f"not a {type(args[0]).__name__}."
                )
        else:
            for name in args:
                if name not in arguments:
                    hint = did_you_mean(str(name), arguments)
                    raise MisconfigurationException(f"{type(self).__name__} has no argument {name!r} to save.{hint}")
            values = {name: arguments[name] for name in args or arguments}
            construction.saves_all |= not args
            construction.excluded.update({name: value for name, value in own.items() if name not in values})
        for name in [ignore] if isinstance(ignore, str) else ignore or ():
            earlier = self.hparams.pop(name, None)  # A parent class may have saved it already.
            construction.excluded[name] = values.pop(name, arguments.get(name, earlier))
        self.hparams.update(values)
        if not args:
            for name in [name for name, value in values.items() if name not in own and construction.is_excluded(value)]:
                del self.hparams[name]  # A subclass's name for an ignored argument.
        self._log_hyperparams = logger
        self._hparams_initial = _copy_of_data(AttributeDict(self.hparams.items()))
        noted = {call.cls for call in construction.calls}
        construction.calls[:0] = [call for call in _unwrapped_calls(self, frames) if call.cls not in noted]
        if frames and id(self) not in _constructions:
            self._record_construction(construction)

    def remove_ignored_hparams(self, ignore_list: Sequence[str]) -> None:
        """Take these names out of `hparams`."""
        for name in ignore_list:
            self.hparams.pop(name, None)

    def saved_hyperparameters(self) -> Saved:
        """For checkpoints and loggers. Programs read `hparams`."""
        return Saved(self._hparams_name, self._log_hyperparams, vars(self).get("_hparams_record", {}))

    def _record_construction(self, construction: Construction) -> None:
        first = vars(self).get("_hparams_initial", {})
        for name in first.keys() - self.hparams.keys():  # The constructor took it out again.
            construction.excluded[name] = first[name]
        self._hparams_record = {**construction.record(self.hparams), "first": _checksums(describe(self.hparams))}


def _checksums(texts: dict[str, str]) -> dict[str, str]:
    """Enough to tell whether a value has changed, and no copy of one that the user later removes."""
    return {name: digest(text) for name, text in texts.items()}


def _copy_of_data(value: Any) -> Any:
    """A deep copy of containers and configs. Any other object is shared, since it may be a whole model or dataset."""
    kept: dict[int, Any] = {}
    queue, seen = [value], set()
    for item in queue:
        if id(item) in seen or type(item).__module__.startswith("omegaconf."):
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            queue += item.values()
        elif isinstance(item, list | tuple | set):
            queue += item
        elif isinstance(item, Namespace | SimpleNamespace) or (is_dataclass(item) and not callable(item)):
            queue += getattr(item, "__dict__", {}).values()
        else:
            kept[id(item)] = item
    try:
        return copy.deepcopy(value, kept)
    except Exception:  # A container's own copying code can raise anything.
        return copy.copy(value)


def _constructor_frames(instance: object, frame: FrameType | None) -> Iterator[FrameType]:
    """Every `__init__` that is running for `instance`, the innermost first."""
    while frame is not None:
        names, _, _, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is instance:
            yield frame
        frame = frame.f_back


def _arguments(instance: object, frames: list[FrameType]) -> dict[str, Any]:
    """The constructors' arguments by name, as they are now; a subclass's win."""
    if is_dataclass(instance):
        return {field.name: getattr(instance, field.name) for field in fields(instance) if field.init}
    found: dict[str, Any] = {}
    for names, _, keywords, values in map(inspect.getargvalues, frames):
        found.update({name: values[name] for name in names[1:] if name in values})
        found.update(values.get(keywords or "", {}))
    return found


def _unwrapped_calls(instance: object, frames: list[FrameType]) -> Iterator[Call]:
    """The calls of constructors that `__init_subclass__` never sees: a dataclass's, and a plain mixin's."""
    inits: dict[type, Callable[..., None]] = {
        cls: init for cls in type(instance).__mro__ if inspect.isfunction(init := vars(cls).get("__init__"))
    }
    for cls, init in inits.items():
        for frame in frames:
            if frame.f_code is init.__code__:
                signature, given = inspect.signature(init), dict(frame.f_locals)
                for field in fields(cls) if is_dataclass(cls) else ():
                    parameter = signature.parameters.get(field.name)
                    if parameter and field.default is MISSING and given[field.name] is parameter.default:
                        given[field.name] = getattr(instance, field.name)  # The field's factory made it.
                yield Call(cls, signature, given)


def entries_of(cls: Any, checkpoint: Container[str] = ()) -> Entries:
    """A subclass may choose its own keys. A file that was saved before it did has the usual ones."""
    prefix = "" if issubclass(cls, nn.Module) else "datamodule_"
    usual = Entries(f"{prefix}hyper_parameters", f"{prefix}hparams_name", f"accel_{prefix}constructor")
    own = Entries(cls.CHECKPOINT_HYPER_PARAMS_KEY, cls.CHECKPOINT_HYPER_PARAMS_NAME, usual.record)
    return Entries(*(b if b in checkpoint and a not in checkpoint else a for a, b in zip(own, usual, strict=True)))


def to_checkpoint(owner: HyperparametersMixin) -> dict[str, Any]:
    saved, keys = owner.saved_hyperparameters(), entries_of(type(owner))
    entries: dict[str, Any] = {}
    if owner.hparams:
        entries = {keys.hparams: dict(owner.hparams), keys.argument: saved.argument}
    # The constructor may need the whole URL again, so a checkpoint keeps what a log leaves out.
    secret = {name for name, value in owner.hparams.items() if has_secret(None, {name: value})}
    secret |= arguments_with_secrets(saved.record or {})
    if names := sorted(map(without_url_passwords, map(str, secret))):
        warn(
            f"A URL in the hyperparameter {', '.join(names)} has a password or token. Logs leave it out, but "
            "checkpoints hold it, for `load_from_checkpoint`. If you share or upload them, take the secret from the "
            f"environment, or use `save_hyperparameters(ignore={names})`."
        )
    if saved.record and "_instantiator" not in owner.hparams:  # LightningCLI builds its modules again itself.
        first = saved.record["first"].items()
        changed = [name for name, value in owner.hparams.items() if _checksums(describe({name: value})).items() - first]
        # A safe load leaves objects pickled, so only their descriptions can be compared.
        objects = {name: value for name, value in owner.hparams.items() if data_size(value) == math.inf}
        entries[keys.record] = {**saved.record, "changed": changed, "objects": describe(objects)}
    return entries


def to_log(owner: HyperparametersMixin) -> dict[str, Any] | None:
    """What the loggers are to record, if anything."""
    return owner.hparams_initial if owner.saved_hyperparameters().is_logged else None


def differences(owner: HyperparametersMixin, checkpoint: Mapping[str, Any]) -> str:
    """Names the hyperparameters whose value the checkpoint's run had neither at its start nor when it saved."""
    keys = entries_of(type(owner), checkpoint)
    record, last = checkpoint.get(keys.record, {}), describe(checkpoint.get(keys.hparams, {}))
    last.update({name: text for name, text in record.get("objects", {}).items() if name in last})
    return _differences(describe(owner.hparams), record.get("first", _checksums(last)), last) if last else ""


def warn_of_differences(owner: HyperparametersMixin, checkpoint: Mapping[str, Any], path: object) -> None:
    if found := differences(owner, checkpoint):
        kind = "" if isinstance(owner, nn.Module) else "data "
        warn(
            f"{path} was saved with other {kind}hyperparameters: {found}. Training goes on "
            "from its weights and optimizer state. If it belongs to another job, give each job its own "
            "`default_root_dir` and checkpoint folder."
        )


def _differences(here: dict[str, str], first: dict[str, str], last: dict[str, str]) -> str:
    unknown = tuple(f"{name}." for name, text in last.items() if text == UNKNOWN)
    checksums = _checksums(here)
    found = [
        f"{name} ({last.get(name, 'not set')} there, {here.get(name, 'not set')} here)"
        for name in {**last, **here}
        if here.get(name) not in (last.get(name), UNKNOWN)
        and checksums.get(name) != first.get(name)
        and not f"{name}.".startswith(unknown)
    ]
    more = f" and {len(found) - _MOST_DIFFERENCES} more" if len(found) > _MOST_DIFFERENCES else ""
    return ", ".join(found[:_MOST_DIFFERENCES]) + more


def instantiate(cls: type[T], checkpoint: Mapping[str, Any], overrides: dict[str, Any]) -> T:
    """Build `cls` as the checkpoint's object was built, with `overrides` in place of the arguments that they name."""
    keys = entries_of(cls, checkpoint)
    saved, record = checkpoint.get(keys.hparams, {}), checkpoint.get(keys.record, {})
    argument = checkpoint.get(keys.argument)
    if "_instantiator" in saved:
        from accel.compat import adapters, switch

        if switch.is_on():
            return adapters.build_as_cli(cls, {**saved, **overrides})
    guess = dict(saved)
    if argument and argument != "kwargs" and argument in inspect.signature(cls).parameters:
        guess = {argument: AttributeDict(saved) if isinstance(saved, dict) else saved}
    instance = repeat(cls, record, saved, guess, overrides)
    if record and argument not in overrides:
        # The run may have changed or added hyperparameters that are no argument of this constructor.
        changed = (name for name in record["changed"] if name in saved and name not in overrides)
        instance.hparams.update({name: saved[name] for name in changed})
    return instance
