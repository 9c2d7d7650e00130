"""All that tpuframe takes from JAX's private modules. Only a run on several hosts needs it."""

from typing import Any

from jax._src import distributed, xla_bridge
from jaxlib import _jax


def runtime() -> Any:
    """This host's place in the pod, and `client`, the coordinator's key-value store."""
    return distributed.global_state


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def bind_cpu_collectives(hostname: str) -> None:
    """Chooses the address that CPU collectives listen on. Call it before JAX starts."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(runtime().client, hostname=hostname)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client)
