"""`plan --generate`: whether decoding fits on a slice, and what a token takes and costs."""

import dataclasses
import json
import logging
from typing import Any

import jax
from etils import epath
from flax import nnx

from tpuframe.errors import ConfigError
from tpuframe.generation.lowering import DecodeInputs, LoweredDecode, lower_decode
from tpuframe.parallel.chips import Chip, format_topology
from tpuframe.parallel.mesh_config import present_axes
from tpuframe.parallel.offline import named_chip
from tpuframe.parallel.sharding import bytes_per_device
from tpuframe.plan import report, text
from tpuframe.plan.absent import absent_devices
from tpuframe.plan.counts import count
from tpuframe.plan.roofline import roofline
from tpuframe.run import RunConfig
from tpuframe.storage import write_atomically

logger = logging.getLogger(__name__)

_MILLION = 1_000_000
_TIME_KEYS = (
    *("collective_bytes", "collective_bytes_by_kind", "counts"),
    *("compute_seconds", "collective_seconds", "collectives_hidden", "collectives_exposed"),
)
_NOTE = (
    "The times come from counting one pass of the decoding loop, with every slot busy. They leave "
    "out the encoder and the latency of collectives, and were not checked against the compiler. "
    "The HBM leaves out the encoder's activations and a step's temporary arrays."
)


@dataclasses.dataclass(frozen=True)
class GenerationPlan:
    decode: LoweredDecode
    summary: dict[str, Any]
    """What `--json` prints."""


def plan_generation(config: RunConfig, price: float | None = None) -> GenerationPlan:
    """Lowers and counts the loop that `generate` would run. `price` is that of a chip-hour."""
    if not config.tpu.enable_xla:
        raise ConfigError([("tpu.enable_xla", "false is for training only; remove it.")])
    jax.config.update("jax_platforms", "cpu")
    tpu = config.tpu.sized()
    chip = named_chip(tpu)
    devices = absent_devices(chip, (tpu.devices_per_slice or 1) * tpu.num_slices)
    inputs = dataclasses.replace(config, tpu=tpu).decode_inputs(devices)
    decode = lower_decode(inputs)
    rows, input_length = decode.shapes.inputs.shape
    summary = {
        "format_version": report.FORMAT_VERSION,
        "rough": True,
        "chip": chip.name,
        "topology": tpu.topology and format_topology(tpu.topology),
        "devices": len(devices),
        "mesh": report.mesh_sizes(decode.mesh),
        "global_batch_size": rows,
        "beams": inputs.config.beams,
        "input_length": input_length,
        "cache_length": decode.shapes.cache_length,
        "price": price,
        **_memory(inputs, decode, chip),
    }
    times = _times(decode, chip, price) if summary["fits"] else dict.fromkeys(_TIME_KEYS)
    return GenerationPlan(decode, summary | times)


def _memory(inputs: DecodeInputs, decode: LoweredDecode, chip: Chip) -> dict[str, Any]:
    parts = {
        "weights": bytes_per_device(nnx.state(inputs.model)),
        "self_attention_cache": bytes_per_device(decode.slots.cache),
        "encoded_inputs": bytes_per_device((decode.slots.inputs, decode.queue)),
    }
    peak, capacity = sum(parts.values()), chip.hbm_bytes_per_device
    advice = [
        "Lower train.global_batch_size, generate.beams, generate.max_new_tokens or "
        "data.input_length.",
        "Use a larger slice.",
    ]
    return {
        "fits": peak <= capacity,
        "peak_hbm_bytes": peak,
        "peak_is_lower_bound": True,
        "hbm_capacity_bytes": capacity,
        "hbm_shortfall_bytes": max(0, peak - capacity),
        "hbm_bytes": parts,
        "advice": [] if peak <= capacity else advice[parts["weights"] > capacity :],
    }


def _times(decode: LoweredDecode, chip: Chip, price: float | None) -> dict[str, Any]:
    """A step gives every row one token. The cost is that of a million tokens."""
    logger.info("counting the decoding loop for %d x %s", decode.mesh.size, chip.name)
    counts = count(decode.lowered).loop_body()
    estimate, rows = roofline(counts, chip), decode.shapes.inputs.shape[0]

    def speeds(seconds: float) -> dict[str, float | None]:
        cost = report.cost(seconds * _MILLION / rows, decode.mesh.size / chip.devices, price)
        per_million = {f"{key}_per_million_tokens": value for key, value in cost.items()}
        return {"step_seconds": seconds, "tokens_per_second": rows / seconds, **per_million}

    return {
        "collective_bytes": estimate.collective_bytes,
        "collective_bytes_by_kind": estimate.collective_bytes_by_kind,
        "counts": report.counts_summary(counts),
        "compute_seconds": estimate.compute_seconds,
        "collective_seconds": estimate.collective_seconds,
        "collectives_hidden": speeds(estimate.seconds_hidden),
        "collectives_exposed": speeds(estimate.seconds_exposed),
    }


def as_text(summary: dict[str, Any]) -> str:
    sizes = summary["hbm_bytes"].items()
    beams = f" with {summary['beams']} beams" * (summary["beams"] > 1)
    lines = {
        "HBM": ", ".join(f"{key.replace('_', ' ')} {text.hbm_size(size)}" for key, size in sizes),
        "Mesh": text.settings(present_axes(summary["mesh"])),
        "Batch": (
            f"{text.row_count(summary['global_batch_size'])}{beams}, with room for inputs of "
            f"{summary['input_length']:,} tokens and outputs of {summary['cache_length']:,}"
        ),
    }
    if not summary["fits"]:
        last = ["\n- ".join(["What to change:", *summary["advice"]])]
    else:
        lines |= text.cost_lines(summary, "token")
        last = [_speed_table(summary), text.wrapped(_NOTE)]
    return "\n\n".join([text.verdict(summary), text.labelled(lines), *last])


def _speed_table(summary: dict[str, Any]) -> str:
    price = f"Cost a million, at {text.money(summary['price'] or 0)} a chip-hour"
    rows = (
        ("Time to add a token to every row", "step_seconds", text.duration),
        ("Tokens a second", "tokens_per_second", "{:,.0f}".format),
        ("Chip-hours a million tokens", "chip_hours_per_million_tokens", text.amount),
        (price, "cost_per_million_tokens", text.money),
    )
    return text.speed_table(summary, rows)


def write_dump(folder: epath.Path, plan: GenerationPlan) -> None:
    write_atomically(folder / "plan.json", json.dumps(plan.summary, indent=2) + "\n")
    write_atomically(folder / "decode.mlir", plan.decode.lowered.as_text())
