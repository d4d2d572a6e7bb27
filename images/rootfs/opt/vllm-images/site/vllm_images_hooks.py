"""Calls before or after a module is first run, so that no file of a wheel has to be edited."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # typing takes longer to import than Python takes to start
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_before: dict[str, list[Callable[[], None]]] = {}
_after: dict[str, list[Callable[[Any], None]]] = {}


def before(module: str, hook: Callable[[], None]) -> None:
    _before.setdefault(module, []).append(hook)


def after(module: str, hook: Callable[[Any], None]) -> None:
    _after.setdefault(module, []).append(hook)


def apply_to_main() -> None:
    """`python -m` runs a module without importing it. Call this once its functions are defined."""
    main = sys.modules["__main__"]
    if main.__spec__ and not hasattr(main, "_vllm_images_hooked"):
        vars(main)["_vllm_images_hooked"] = True
        for hook in _after.get(main.__spec__.name, ()):
            hook(main)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls go to `wrapper(original, ...)`. Nothing happens in a release that lacks the name."""
    import functools

    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def wrapped(*others: Any, **named: Any) -> Any:
        return wrapper(original, *others, **named)

    setattr(owner, name, wrapped)


def vllm_version() -> tuple[Any, ...]:
    """Of the vLLM that is imported. Empty if there is none, or if it does not say."""
    return getattr(sys.modules.get("vllm"), "__version_tuple__", ())


class _AroundImport:
    """A finder that finds nothing of its own."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for early in _before.get(name, ()):
            early()
        if name not in _after:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            for hook in _after[name]:
                hook(module)

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AroundImport())
