"""Ops, and the tables in which back ends register their kernels for them."""

from collections.abc import Callable
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from llm.media import TEXT_ALONE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class ForwardContext:
    """What the ops of one forward pass share. Each back end adds its own inputs."""

    media = TEXT_ALONE

    def __init__(self, kernels: "OpTable") -> None:
        self.kernels = kernels
        self.rotations: dict[Any, Any] = {}  # Each token's cosines and sines, for each `Rope`.
        self.per_layer_inputs: Any = None


class Op(Generic[Arguments, Result]):
    """Calling it runs the kernel that the context's back end has for it."""

    def __init__(
        self, definition: Callable[Concatenate[Any, Arguments], Result], is_static: bool
    ) -> None:
        self.name = definition.__name__
        self.definition = definition
        self.is_static = is_static

    def __call__(
        self, context: ForwardContext, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        result: Result = context.kernels.find(self)(context, *args, **kwargs)
        return result


def op(definition: Callable[Concatenate[Any, Arguments], Result]) -> Op[Arguments, Result]:
    """Declares an op whose definition has static shapes, so a card's graph can capture it."""
    return Op(definition, is_static=True)


def dynamic_op(definition: Callable[Concatenate[Any, Arguments], Result]) -> Op[Arguments, Result]:
    """Declares an op whose definition loops over the step's chunks, or over a tensor's values."""
    return Op(definition, is_static=False)


class OpTable:
    """A back end's kernels. `definitions` says which definitions it runs where it has none."""

    def __init__(self, definitions: Literal["all", "static", "none"]) -> None:
        self._definitions = definitions
        self._kernels: dict[str, Callable[..., Any]] = {}

    def implements(self, op: Op[Any, Any]) -> Callable[[Kernel], Kernel]:
        """A decorator for a kernel. It takes the same arguments as the op's definition."""

        def register(kernel: Kernel) -> Kernel:
            self._kernels[op.name] = kernel
            return kernel

        return register

    def has(self, op: Op[Any, Any]) -> bool:
        if op.name in self._kernels or self._definitions == "all":
            return True
        return self._definitions == "static" and op.is_static

    def find(self, op: Op[Any, Any]) -> Callable[..., Any]:
        return self._kernels.get(op.name, op.definition)


class OpTrace(OpTable):
    """Runs nothing, and lists the ops that a forward pass calls. It needs no weights."""

    def __init__(self) -> None:
        super().__init__("none")
        self.ops: dict[str, Op[Any, Any]] = {}

    def find(self, op: Op[Any, Any]) -> Callable[..., Any]:
        self.ops[op.name] = op
        return lambda *_, **__: op.name
