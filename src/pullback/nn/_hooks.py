"""Functions that run before and after a module's `forward`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from pullback._tensor.hooks import RemovableHandle


class ModuleHook(partial[Any]):
    """A user's function, wrapped so that one which is a module does not become a member."""

    is_after: bool  # whether it follows `forward`
    with_kwargs: bool


Hooks: TypeAlias = tuple[ModuleHook, ...]  # an attribute, so that `jit` notices a change to it


def add_hook(
    module: Any, hook: Callable[..., Any], is_after: bool, prepend: bool, with_kwargs: bool
) -> RemovableHandle:
    if not callable(hook):
        raise TypeError(f"a hook must be a function, not {type(hook).__name__}")
    own = ModuleHook(hook)
    own.is_after, own.with_kwargs = is_after, with_kwargs
    module._hooks = (own, *module._hooks) if prepend else (*module._hooks, own)

    def remove() -> None:
        module._hooks = tuple(other for other in module._hooks if other is not own)
        if not module._hooks:
            del module._hooks

    return RemovableHandle(remove)


def run_hooks(hooks: Hooks, module: Any, args: Any, kwargs: Any) -> Any:
    """Call `module.forward` between its hooks."""
    for hook in hooks:
        if hook.is_after or (new := hook(module, args, *[kwargs] * hook.with_kwargs)) is None:
            continue
        if not hook.with_kwargs:
            args = new if isinstance(new, tuple) else (new,)
        elif isinstance(new, tuple) and len(new) == 2:
            args, kwargs = new
        else:
            raise TypeError("a pre-hook with with_kwargs must give None, or (args, kwargs)")
    output = module.forward(*args, **kwargs)
    for hook in (hook for hook in hooks if hook.is_after):
        if (new := hook(module, args, *[kwargs] * hook.with_kwargs, output)) is not None:
            output = new
    return output
