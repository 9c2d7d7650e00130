"""The compiled side of training: the state, where it lives, and the step that updates it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import ConfigError, UserError
from tpuframe.func import global_norm
from tpuframe.parallel.compiler import compiler_options
from tpuframe.parallel.memory import MemoryConfig
from tpuframe.parallel.sharding import spread
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.training.gradients import (
    SumFunction,
    Sums,
    checked_loss,
    compressed,
    in_microbatches,
)
from tpuframe.training.task import Loss, Task
from tpuframe.training.update import averaged, choose, guarded_update
from tpuframe.training.weights import Arrays, ModelLayout

State = dict[str, Any]
"""`model` (arrays by name), `optimizer` (optax's state) and `counters`."""

# Steps taken, those among them that were not finite, and how many such have come in a row.
_COUNTERS = ("step", "skipped", "streak")


class TrainProgram:
    """Builds no array until asked, so it can also be compiled for devices that are not there."""

    def __init__(
        self,
        task: Task,
        optimizer: optax.GradientTransformation,
        mesh: Mesh,
        tpu: TPUConfig,
        memory: MemoryConfig,
        microbatches: int = 1,
        seed: int = 0,
    ) -> None:
        self.task, self.optimizer, self.mesh, self.tpu = task, optimizer, mesh, tpu
        self._microbatches, self._seed = microbatches, seed
        self._is_sparse = hasattr(task, "apply_gradients")
        if self._is_sparse != hasattr(task, "lookup"):
            raise UserError("a task with embedding tables needs both lookup and apply_gradients.")
        if not hasattr(optimizer, "init"):
            raise UserError(f"expected an optimizer such as optax.adam(1e-3), got {optimizer!r}.")
        if self._is_sparse and (microbatches > 1 or tpu.gradient_compression):
            key = "train.microbatches" if microbatches > 1 else "tpu.gradient_compression"
            raise ConfigError([(key, "cannot be used with sparse embedding updates; remove it.")])
        self.layout = ModelLayout(task.build, mesh)
        self.trainable = self._find_trainable()
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.abstract_state = self._describe_state(memory.shard_optimizer_state)
        self.shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        platform = mesh.devices.flat[0].platform
        self._is_on_cpu = platform == "cpu"
        self.compiler_options = compiler_options(tpu.xla_optimization_level, platform)
        jit = functools.partial(jax.jit, compiler_options=self.compiler_options)
        outputs = self.shardings, self.replicated
        self._step = jit(self._train_step, donate_argnums=0, out_shardings=outputs)
        self._evaluate = jit(self._eval_step, out_shardings=self.replicated)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The mesh and precision under which the model is traced."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.set_mesh(self.mesh))
            if not self.tpu.mixed_precision:
                stack.enter_context(jax.default_matmul_precision("highest"))
            yield

    def initial_state(self) -> State:
        """Step 0, created in place on the mesh, with any weights that the task brings."""
        load = getattr(self.task, "initial_weights", None)
        given = load(self.abstract_state["model"]) if load else {}

        def create(given: Arrays) -> State:
            model = self.layout.create(jax.random.fold_in(jax.random.key(self._seed), 0)) | given
            return self._with_optimizer_state(model)

        with self.context():
            return jax.jit(create, donate_argnums=0, out_shardings=self.shardings)(given)

    def step(self, state: State, batch: Any) -> tuple[State, Arrays]:
        """One update. It returns before the device has finished, and uses `state` up."""
        return self._run(self._step, state, batch)

    def evaluate(self, state: State, batch: Any) -> Loss:
        return self._run(self._evaluate, state["model"], batch)

    def per_layer(self, state: State) -> State:
        """`state` in the form of `abstract_state`, as a user and a checkpoint see it."""
        return state

    def lower(self, batch: Any) -> jax.stages.Lowered:
        """The step, ready to compile, for a batch of sharded `ShapeDtypeStruct`s."""
        with self.context():
            return self._step.lower(self.abstract_state, batch)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.context(), contextlib.nullcontext() if self.tpu.enable_xla else jax.disable_jit():
            return function(*arguments)

    def _find_trainable(self) -> list[str]:
        is_chosen = nnx.filterlib.to_predicate(getattr(self.task, "trainable", nnx.Param))
        names = [
            name
            for name, variable in self.layout.variables.items()
            if is_chosen(self.layout.paths[name], variable)
            and not (self._is_sparse and getattr(variable, "sparse", False))
        ]
        if not names and not self._is_sparse:
            raise UserError("the model has nothing to train: Task.build made no nnx.Param.")
        return names

    def _with_optimizer_state(self, model: Arrays) -> State:
        optimizer = self.optimizer.init({name: model[name] for name in self.trainable})
        counters = {name: jnp.zeros((), jnp.int32) for name in _COUNTERS}
        return {"model": model, "optimizer": optimizer, "counters": counters}

    def _describe_state(self, shard_over_data: bool) -> State:
        model = dict(self.layout.shapes)
        for name in self.trainable if shard_over_data else ():
            spec = spread(model[name].sharding.spec, "data", model[name].shape, self.mesh)
            model[name] = model[name].update(sharding=NamedSharding(self.mesh, spec))

        def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            """An array as large as the weight that it is filed under lives with that weight."""
            weight = model.get(getattr(path[-1], "key", None))  # type: ignore[arg-type]
            follows = weight is not None and weight.shape == leaf.shape
            sharding = weight.sharding if weight is not None and follows else self.replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        with self.context():
            return jax.tree.map_with_path(place, jax.eval_shape(self._with_optimizer_state, model))

    def _for_compute(self, name: str, stored: jax.Array) -> jax.Array:
        """Gathers a weight from the replicas that share it, in the type that it is used in."""
        sharding = self.layout.shapes[name].sharding
        if sharding == self.shardings["model"][name]:
            return stored
        rounded = stored.astype(getattr(self.layout.variables[name], "compute_dtype", stored.dtype))
        rounded = jax.lax.with_sharding_constraint(rounded, self.shardings["model"][name])
        return jax.lax.with_sharding_constraint(rounded, sharding).astype(stored.dtype)

    def _loss(self, model: Any, batch: Any, activations: Any, key: jax.Array | None) -> Loss:
        batch = {**batch, "activations": activations} if self._is_sparse else batch
        return checked_loss(self.task.loss(model, batch, key))

    def _lookup(self, arrays: Arrays, batch: Any) -> Any:
        task: Any = self.task
        with jax.named_scope("embedding"):
            return task.lookup(self.layout.merge(arrays), batch) if self._is_sparse else None

    def _eval_step(self, stored: Arrays, batch: Any) -> Loss:
        arrays = {name: self._for_compute(name, array) for name, array in stored.items()}
        model = self.layout.merge(arrays)
        model.eval()
        return self._loss(model, batch, self._lookup(arrays, batch), None)

    def _sum_function(self, params: Arrays, activations: Any) -> SumFunction:
        def objective(inputs: Any, buffers: Arrays, batch: Any, key: jax.Array) -> Any:
            model = self.layout.merge(buffers | inputs[0])
            loss = self._loss(model, batch, inputs[1], key)
            after = self.layout.arrays(model)
            return loss.total, (loss, {name: after[name] for name in buffers})

        def local_sums(buffers: Arrays, batch: Any, key: jax.Array) -> tuple[Sums, Arrays]:
            differentiate = jax.grad(objective, has_aux=True)
            gradients, (loss, buffers) = differentiate((params, activations), buffers, batch, key)
            return Sums(loss, gradients), buffers

        global_sums: SumFunction = local_sums
        if self.tpu.gradient_compression and not getattr(self.task, "compresses_gradients", False):
            global_sums = compressed(local_sums, self.mesh.shape["data"])

        def placed_sums(buffers: Arrays, batch: Any, key: jax.Array) -> tuple[Sums, Arrays]:
            (loss, (dense, sparse)), buffers = global_sums(buffers, batch, key)
            homes = {name: self.shardings["model"][name] for name in dense}
            return Sums(loss, (jax.lax.with_sharding_constraint(dense, homes), sparse)), buffers

        count = self._microbatches
        return in_microbatches(placed_sums, count) if count > 1 else placed_sums

    def _train_step(self, state: State, batch: Any) -> tuple[State, Arrays]:
        stored, counters = state["model"], state["counters"]
        with jax.named_scope("optimizer"):
            params = {name: self._for_compute(name, stored[name]) for name in self.trainable}
        buffers = {name: array for name, array in stored.items() if name not in params}
        key = jax.random.fold_in(jax.random.key(self._seed), counters["step"] + 1)
        sums_of = self._sum_function(params, self._lookup(buffers | params, batch))
        (loss, gradients), new_buffers = sums_of(buffers, batch, key)

        with jax.named_scope("optimizer"):
            weight = jnp.where(loss.weight == 0, 1, loss.weight)
            grad_norm = global_norm(gradients) / jnp.abs(weight)
            is_finite = jnp.isfinite(loss.total) & jnp.isfinite(grad_norm)
            dense, sparse = gradients
            old = {name: stored[name] for name in self.trainable}
            model, optimizer, overflowed = guarded_update(
                self.optimizer, old, state["optimizer"], dense, weight, is_finite, self._is_on_cpu
            )
            model |= choose(is_finite, new_buffers, buffers)
        if self._is_sparse:
            task: Any = self.task
            module = self.layout.merge(model)
            with jax.named_scope("embedding"):
                task.apply_gradients(module, batch, averaged(sparse, weight), is_finite)
            model = self.layout.arrays(module)

        counters = {
            "step": counters["step"] + 1,
            "skipped": counters["skipped"] + ~is_finite,
            "streak": jnp.where(is_finite & ~overflowed, 0, counters["streak"] + 1),
        }
        metrics: Arrays = {"loss": loss.total / weight}
        metrics |= {name: value / weight for name, value in loss.metrics.items()}
        metrics |= {"grad_norm": grad_norm, "tokens": loss.metrics.get("tokens", loss.weight)}
        metrics |= {"skipped": counters["skipped"], "streak": counters["streak"]}
        return {"model": model, "optimizer": optimizer, "counters": counters}, metrics
