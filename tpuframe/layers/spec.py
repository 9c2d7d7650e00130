"""Specs: frozen descriptions of which class to build, with which parts."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from tpuframe.errors import suggestion


@dataclasses.dataclass(frozen=True)
class ModuleSpec:
    """A module class, extra keyword arguments for it, and a dataclass of its parts' specs."""

    module: Callable[..., Any]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    submodules: Any = None

    def with_submodule(self, path: str, replacement: "Buildable") -> "ModuleSpec":
        """A copy with one part replaced, such as "mlp" or "self_attention.core_attention"."""
        name, _, rest = path.partition(".")
        parts = vars(self.submodules) if self.submodules is not None else {}
        if name not in parts:
            raise ValueError(
                f"{getattr(self.module, '__name__', self.module)} has no submodule {name!r}; "
                f"it has {', '.join(parts) or 'none'}.{suggestion(name, parts)}"
            )
        if rest:
            part = parts[name]
            if part is None:
                raise ValueError(f"this spec has no {name}, so {path!r} cannot be replaced.")
            inner = part if isinstance(part, ModuleSpec) else ModuleSpec(part)
            replacement = inner.with_submodule(rest, replacement)
        submodules = dataclasses.replace(self.submodules, **{name: replacement})
        return dataclasses.replace(self, submodules=submodules)


Buildable = ModuleSpec | Callable[..., Any]


def build_module(spec: Buildable, *args: Any, **kwargs: Any) -> Any:
    """Builds a spec, or a bare class, with these arguments and the spec's own."""
    if not isinstance(spec, ModuleSpec):
        spec = ModuleSpec(spec)
    if isinstance(spec.module, nnx.Module):
        name = type(spec.module).__name__
        raise TypeError(
            f"a spec needs a class or function that takes (config, rngs=...), not a built {name}."
        )
    if not callable(spec.module):
        raise TypeError(f"expected a ModuleSpec or a module class, got {spec.module!r}.")
    if spec.submodules is not None:
        kwargs["submodules"] = spec.submodules
    return spec.module(*args, **spec.params, **kwargs)
