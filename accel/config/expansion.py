"""Holding OmegaConf to the config's limits while it resolves: `${${name}}` and resolvers cannot be sized beforehand."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from accel.config.parsing import Size, wrap


class Expansion:
    """The size of all that interpolations have given so far."""

    def __init__(self) -> None:
        self.size = Size(0, 0, 0)
        self._depth = 0
        self._containers: dict[int, tuple[Any, Size]] = {}  # Each is kept, so that its id stays its own.

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Within this block, an interpolation that passes a limit raises."""
        from omegaconf.grammar_visitor import GrammarVisitor

        # OmegaConf has no hook, but evaluates every `${...}` in this method.
        visit = GrammarVisitor.visitInterpolation

        def counted(visitor: Any, context: Any) -> Any:
            before = self.size
            self._depth += 1
            try:
                self._reach(replace(before, depth=self._depth))
                result = visit(visitor, context)
                # The interpolations inside this one have been counted, and are usually part of its result.
                self._reach(replace(before.holding([self._size_of(result)]), depth=0))
            finally:
                self._depth -= 1
            return result

        GrammarVisitor.visitInterpolation = counted  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]

    def _reach(self, size: Size) -> None:
        old = self.size
        self.size = Size(max(old.values, size.values), max(old.depth, size.depth), max(old.characters, size.characters))
        self.size.check("")

    def _size_of(self, result: Any) -> Size:
        from omegaconf import OmegaConf, ValueNode

        if not OmegaConf.is_config(result):
            return wrap(str(result) if isinstance(result, ValueNode) else result, "").size
        if id(result) not in self._containers:
            self._containers[id(result)] = result, wrap(OmegaConf.to_container(result, resolve=True), "").size
        return self._containers[id(result)][1]
