"""The compiled side of training: the state, where it lives, and the step that updates it."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import ConfigError, UserError
from tpuframe.func import global_norm
from tpuframe.layers.scan import StackedWeights, remembering_stacks
from tpuframe.parallel.compiler import compiler_options
from tpuframe.parallel.memory import MemoryConfig
from tpuframe.parallel.sharding import AxisRules, batch_sharding, logical_axis_rules, spread
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.training.creation import Creation
from tpuframe.training.gradient_buffers import GradientBuffers
from tpuframe.training.gradients import (
    Microbatches,
    SumFunction,
    Sums,
    checked_loss,
    compressed,
    in_microbatches,
)
from tpuframe.training.optimizer import StackingOptimizer
from tpuframe.training.spikes import SPIKES, detect_spike, empty_history
from tpuframe.training.task import Loss, Rollout, Task
from tpuframe.training.update import averaged, choose, given_loss, guarded_update
from tpuframe.training.weights import Arrays, ModelLayout, adopted

State = dict[str, Any]
"""`model` (arrays by name), `optimizer` (optax's state), `counters`, and perhaps `spikes`.

Between steps, the weights of scanned layers are stacked; `TrainProgram.per_layer` undoes that.
"""

# Steps taken, those among them that made no update, and how many in a row were not finite.
_COUNTERS = ("step", "skipped", "streak")
# Folded into a step's key for sampling. No microbatch has this number.
_SAMPLING = 2**31 - 1
# What a model writes for itself. A filter such as `nnx.Not(...)` selects these without meaning to.
_NEVER_TRAINED = (nnx.RngState, nnx.BatchStat, nnx.Cache, nnx.Intermediate)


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
        axis_rules: AxisRules | None = None,
        spike_sigmas: float | None = None,
    ) -> None:
        self.task, self.optimizer, self.mesh, self.tpu = task, optimizer, mesh, tpu
        self._microbatches, self._seed, self._spike_sigmas = microbatches, seed, spike_sigmas
        # A sparse task has embedding tables, whose rows it reads and updates outside optax.
        self._is_sparse = hasattr(task, "apply_gradients")
        if self._is_sparse != hasattr(task, "lookup"):
            raise UserError("a task with embedding tables needs both lookup and apply_gradients.")
        if not hasattr(optimizer, "init"):
            raise UserError(f"expected an optimizer such as optax.adam(1e-3), got {optimizer!r}.")
        if self._is_sparse and (microbatches > 1 or tpu.gradient_compression):
            key = "train.microbatches" if microbatches > 1 else "tpu.gradient_compression"
            raise ConfigError([(key, "cannot be used with sparse embedding updates; remove it.")])
        self._axis_rules = {**getattr(task, "axis_rules", {}), **(axis_rules or {})}
        with self.context():
            self.layout = ModelLayout(task.build, mesh)
        self.trainable = self._find_trainable()
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.abstract_state = self._describe_state(memory.shard_optimizer_state)
        """By layer, as a checkpoint holds it."""
        self._stack_scanned_layers()
        platform = mesh.devices.flat[0].platform
        self._is_on_cpu = platform == "cpu"
        self.compiler_options = compiler_options(tpu.xla_optimization_level, platform)
        jit = functools.partial(jax.jit, compiler_options=self.compiler_options)
        trained = {name: self._stacked_state["model"][name] for name in self._trained}
        self._buffers = GradientBuffers(trained, self._is_on_cpu and mesh.size == 1)
        outputs = self._shardings, self._buffers.shardings, self.replicated
        self._step = jit(
            self._train_step,
            donate_argnums=(0, 1),
            out_shardings=outputs,
            keep_unused=bool(self._buffers.shapes),
        )
        self._evaluate = jit(self._eval_step, out_shardings=self.replicated)
        rollout = getattr(task, "rollout", None)
        self.rollout = rollout if isinstance(rollout, Rollout) else None
        self._sample = jit(self._sample_step, out_shardings=batch_sharding(mesh))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The mesh, axis rules and precision under which the model is traced."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.set_mesh(self.mesh))
            stack.enter_context(logical_axis_rules(self._axis_rules, self.mesh))
            if not self.tpu.mixed_precision:
                stack.enter_context(jax.default_matmul_precision("highest"))
            yield

    def initial_state(self) -> State:
        """Step 0, created in place on the mesh, with any weights that the task brings."""
        targets = self.abstract_state["model"]
        load = getattr(self.task, "initial_weights", None)
        model = adopted(load(dict(targets)), targets) if load else {}
        with self.context():
            key = jax.random.fold_in(jax.random.key(self._seed), 0)
            model |= self.layout.create(key, {n: x for n, x in targets.items() if n not in model})
            jaxpr, (targets, structure) = self._rest.jaxpr, jax.tree.flatten(self._abstract_rest)
            weights = jax.tree.leaves({name: model[name] for name in self.trainable})
            creation = Creation(self._rest, dict(zip(jaxpr.invars, weights, strict=True)))
            rest = jax.tree.unflatten(structure, creation.make(jaxpr.outvars, targets))
        return {"model": model, **rest}

    def step(self, state: State, batch: Any) -> tuple[State, Arrays]:
        """One update. It returns before the device has finished, and uses `state` up."""
        self._stacks.stack_in_place(state)
        if self.rollout:  # If it raises, `state` is still whole, and can be saved.
            steps_done = state["counters"]["step"]
            sample = functools.partial(self._run, self._sample, state["model"], steps_done)
            batch = self.rollout.step_batch(int(steps_done) + 1, batch, sample)
        state, gradients, metrics = self._run(self._step, state, self._buffers.take(), batch)
        self._buffers.keep(gradients)
        return state, metrics

    def evaluate(self, state: State, batch: Any) -> Loss:
        self._buffers.free()
        self._stacks.stack_in_place(state["model"])
        return self._run(self._evaluate, state["model"], batch)

    def per_layer(self, state: State) -> State:
        """Puts `state` in the form of `abstract_state`, in place. All hosts must call it."""
        self._buffers.free()
        self._stacks.unstack_in_place(state)
        return state

    def lower(self, batch: Any) -> jax.stages.Lowered:
        """The step, ready to compile, for a batch of sharded `ShapeDtypeStruct`s."""
        if self.rollout:
            sampled, rows = self.lower_sampling(batch).out_info, batch_sharding(self.mesh)
            batch = jax.tree.map(lambda x: x.update(sharding=rows), sampled)
        return self._lower(self._step, self._stacked_state, self._buffers.shapes, batch)

    def lower_sampling(self, batch: Any) -> jax.stages.Lowered:
        """The program that samples before the step, for a task with a rollout."""
        state = self._stacked_state
        return self._lower(self._sample, state["model"], state["counters"]["step"], batch)

    def _lower(self, function: Any, *arguments: Any) -> jax.stages.Lowered:
        # JAX would take the platform from the devices' client, which for absent TPUs is the CPU's.
        platforms = ("tpu",) if self.mesh.devices.flat[0].platform == "tpu" else None
        with self.context():
            return function.trace(*arguments).lower(lowering_platforms=platforms)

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
            and not isinstance(variable, _NEVER_TRAINED)
            and jnp.issubdtype(self.layout.shapes[name].dtype, jnp.inexact)
        ]
        if not names and not self._is_sparse:
            has_filter = hasattr(self.task, "trainable")
            cause = (
                "`trainable` selects no weight" if has_filter else "Task.build made no nnx.Param"
            )
            raise UserError(f"the model has nothing to train: {cause}.")
        return names

    def _initial_rest(self, weights: Arrays) -> State:
        """The "rest" is all of the state except the model."""
        counters = {name: jnp.zeros((), jnp.int32) for name in _COUNTERS}
        spikes = {SPIKES: empty_history()} if self._spike_sigmas else {}
        return {"optimizer": self.optimizer.init(weights), "counters": counters, **spikes}

    def _describe_state(self, shard_over_data: bool) -> State:
        """The state as sharded `ShapeDtypeStruct`s. It also traces `_rest`, for `initial_state`."""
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
            weights = {name: model[name] for name in self.trainable}
            self._rest, shapes = jax.make_jaxpr(self._initial_rest, return_shape=True)(weights)
        self._abstract_rest = jax.tree.map_with_path(place, shapes)
        return {"model": dict(sorted(model.items())), **self._abstract_rest}

    def _stack_scanned_layers(self) -> None:
        """Sets up the form in which the step takes the state."""
        optimizer, trainable = self.optimizer, set(self.trainable)

        def kind(name: str) -> Hashable | None:
            """What the weights of one stack must have in common. None keeps a weight apart."""
            variable, used = self.layout.variables[name], self.layout.shapes[name]
            # Another optimizer may go by a weight's name, shape or norm, so it gets each layer's.
            is_foreign = name in trainable and not isinstance(optimizer, StackingOptimizer)
            if is_foreign or getattr(variable, "sparse", False):
                return None
            compute_dtype = getattr(variable, "compute_dtype", None)
            return name in trainable, used.shape, used.dtype, used.sharding, compute_dtype

        self._stacks = stacks = StackedWeights(self.layout.shapes, self.layout.scanned, kind)
        self._trained = stacks.names(self.trainable)
        self._stacked_state = stacks.described(self.abstract_state)
        self._shardings = jax.tree.map(lambda x: x.sharding, self._stacked_state)
        self._computed_on = stacks.described(self.layout.shapes)
        self._update = optimizer
        if isinstance(optimizer, StackingOptimizer):
            depths = {name: len(members) for name, members in stacks.members.items()}
            self._update = optimizer.for_stacks(depths)

    def _merge(self, arrays: Arrays) -> Any:
        return self.layout.merge(self._stacks.sliced(arrays))

    def _arrays(self, model: nnx.Module) -> Arrays:
        return self._stacks.joined(self.layout.arrays(model))

    def _for_compute(self, name: str, stored: jax.Array) -> jax.Array:
        """Gathers a weight from the replicas that share it, in the type that it is used in."""
        sharding, home = self._computed_on[name].sharding, self._shardings["model"][name]
        if sharding == home:
            return stored
        variable = self.layout.variables[self._stacks.first(name)]
        rounded = stored.astype(getattr(variable, "compute_dtype", stored.dtype))
        rounded = jax.lax.with_sharding_constraint(rounded, home)
        return jax.lax.with_sharding_constraint(rounded, sharding).astype(stored.dtype)

    def _loss(self, model: Any, batch: Any, activations: Any, key: jax.Array | None) -> Loss:
        batch = {**batch, "activations": activations} if self._is_sparse else batch
        return checked_loss(self.task.loss(model, batch, key))

    def _lookup(self, arrays: Arrays, batch: Any) -> Any:
        """The "activations": what a sparse task reads from its tables. None for any other task."""
        task: Any = self.task
        with jax.named_scope("embedding"):
            return task.lookup(self._merge(arrays), batch) if self._is_sparse else None

    def _before_microbatches(self, arrays: Arrays, batch: Any, key: jax.Array | None) -> Any:
        """The batch, with what the task works out from all of its microbatches at once."""
        prepare = getattr(self.task, "before_microbatches", None)
        if prepare is None or self._microbatches == 1:
            return batch

        @remembering_stacks()
        def call(function: Callable[..., Any], part: Any, key: jax.Array | None) -> Any:
            model = self._merge(arrays)
            if key is None:
                model.eval()
            return function(model, part, key)

        return prepare(Microbatches(self._microbatches, batch, key, call))

    @remembering_stacks()
    def _eval_step(self, stored: Arrays, batch: Any) -> Loss:
        arrays = {name: self._for_compute(name, array) for name, array in stored.items()}
        model = self._merge(arrays)
        model.eval()
        batch = self._before_microbatches(arrays, batch, None)
        return self._loss(model, batch, self._lookup(arrays, batch), None)

    @remembering_stacks()
    def _sample_step(self, stored: Arrays, steps_done: jax.Array, batch: Any) -> Any:
        assert self.rollout is not None
        model = self._merge({name: self._for_compute(name, x) for name, x in stored.items()})
        model.eval()
        key = jax.random.fold_in(jax.random.key(self._seed), steps_done + 1)
        return self.rollout.sample(model, batch, jax.random.fold_in(key, _SAMPLING))

    def _sum_function(self, params: Arrays, activations: Any) -> SumFunction:
        """Its gradients are a pair: dense ones of `params`, and sparse ones of `activations`."""

        @remembering_stacks()
        def objective(inputs: Any, buffers: Arrays, batch: Any, key: jax.Array) -> Any:
            weights, looked_up = inputs
            model = self._merge(buffers | weights)
            loss = self._loss(model, batch, looked_up, key)
            after = self._arrays(model) if buffers else {}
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
            homes = {name: self._shardings["model"][name] for name in dense}
            return Sums(loss, (jax.lax.with_sharding_constraint(dense, homes), sparse)), buffers

        count = self._microbatches
        return in_microbatches(placed_sums, count) if count > 1 else placed_sums

    @remembering_stacks()
    def _train_step(self, state: State, reused: Arrays, batch: Any) -> tuple[State, Arrays, Arrays]:
        """The new state, the gradients that take the place of `reused`, and the metrics."""
        stored, counters = state["model"], state["counters"]
        with jax.named_scope("optimizer"):
            params = {name: self._for_compute(name, stored[name]) for name in self._trained}
        buffers = {name: array for name, array in stored.items() if name not in params}
        key = jax.random.fold_in(jax.random.key(self._seed), counters["step"] + 1)
        batch = self._before_microbatches(buffers | params, batch, key)
        sums_of = self._sum_function(params, self._lookup(buffers | params, batch))
        (loss, gradients), new_buffers = sums_of(buffers, batch, key)

        with jax.named_scope("optimizer"):
            weight = jnp.where(loss.weight == 0, 1, loss.weight)
            grad_norm = global_norm(gradients) / jnp.abs(weight)
            is_finite = jnp.isfinite(loss.total) & jnp.isfinite(grad_norm)
            is_taken, spikes = is_finite, {}
            if sigmas := self._spike_sigmas:
                is_spike, spikes[SPIKES] = detect_spike(state[SPIKES], grad_norm, is_finite, sigmas)
                is_taken &= ~is_spike
            dense, sparse = gradients
            old = {name: stored[name] for name in self._trained}
            update = given_loss(self._update, loss.total / weight)
            on_cpu = self._is_on_cpu
            may_overflow = not (on_cpu and getattr(self.optimizer, "is_bounded", False))
            model, optimizer, overflowed = guarded_update(
                update, old, state["optimizer"], dense, weight, is_taken, on_cpu, may_overflow
            )
            model |= choose(is_taken, new_buffers, buffers)
        if self._is_sparse:
            task: Any = self.task
            module = self._merge(model)
            with jax.named_scope("embedding"):
                task.apply_gradients(module, batch, averaged(sparse, weight), is_taken)
            model = self._arrays(module)

        counters = {
            "step": counters["step"] + 1,
            "skipped": counters["skipped"] + ~is_taken,
            "streak": jnp.where(is_finite & ~overflowed, 0, counters["streak"] + 1),
        }
        metrics: Arrays = {"loss": loss.total / weight}
        metrics |= {name: value / weight for name, value in loss.metrics.items()}
        metrics |= {"grad_norm": grad_norm, "tokens": loss.metrics.get("tokens", loss.weight)}
        metrics |= {"skipped": counters["skipped"], "streak": counters["streak"]}
        if spikes:
            metrics |= {"is_spike": is_spike, "spikes_skipped": spikes[SPIKES]["skipped"]}
        state = {"model": model, "optimizer": optimizer, "counters": counters, **spikes}
        return state, {name: dense[name] for name in reused}, metrics
