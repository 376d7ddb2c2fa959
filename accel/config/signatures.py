"""What a class takes: its parameters, and the types that their annotations allow."""

import inspect
import sys
import types
import typing
from typing import Any, Literal

from accel.config.parsing import Node


def parameters_of(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters with their annotations evaluated, and whether other names may be taken too."""
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    if not functions:
        return {}, target.__new__ is not object.__new__
    parameters: dict[str, inspect.Parameter] = {}
    takes_any = False
    for function in functions:
        try:
            own = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
        except ValueError:  # Written in C.
            return parameters, True
        namespace = vars(sys.modules.get(getattr(function, "__module__", ""), types))
        for parameter in own:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                parameter = parameter.replace(annotation=_evaluate(parameter.annotation, namespace))
                if takes_any and parameter.default is parameter.empty:
                    parameter = parameter.replace(default=None)  # The subclass may fill it in itself.
                parameters.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            break
        takes_any = True
    return parameters, takes_any


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), namespace)["it"]
    except Exception:  # Such as a name that is imported only under TYPE_CHECKING.
        return Any


def annotation_of(parameter: inspect.Parameter | None, node: Node) -> Any:
    if parameter is None:
        return Any
    if parameter.annotation is not parameter.empty:
        return parameter.annotation | None if parameter.default is None else parameter.annotation
    # A default is only a hint (`dropout=0` takes 0.1), so it judges nothing but text.
    hints: dict[type, Any] = {bool: bool, int: int | float, float: float}
    return hints.get(type(parameter.default), Any) if isinstance(node.value, str) else Any


def options_of(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(annotation) for option in options_of(member)]
    kind = kind_of(annotation)
    checkable = kind is Literal or (inspect.isclass(kind) and typing.Protocol not in kind.__bases__)
    return [annotation if checkable and kind is not object else Any]


def kind_of(option: Any) -> Any:
    return dict if typing.is_typeddict(option) else typing.get_origin(option) or option


def is_subclass(cls: Any, base: Any) -> bool:
    return inspect.isclass(cls) and inspect.isclass(base) and issubclass(cls, base)
