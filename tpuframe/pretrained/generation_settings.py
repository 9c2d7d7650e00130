"""A model's generation settings, between transformers' keys and those of `generate`."""

import logging
from collections.abc import Mapping
from typing import Any

from tpuframe.pretrained.sources import places_of

logger = logging.getLogger(__name__)

SETTINGS_FILE = "generation_config.json"

# Our key, theirs, and the value at which it does nothing.
_KEYS = (
    ("max_new_tokens", "max_new_tokens", None),
    ("min_new_tokens", "min_new_tokens", 0),
    ("beams", "num_beams", 1),
    ("length_penalty", "length_penalty", 1.0),
    ("repetition_penalty", "repetition_penalty", 1.0),
    ("no_repeat_ngram_size", "no_repeat_ngram_size", 0),
)
# What transformers does and we do not, with the value at which each does nothing.
_OTHERS = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "diversity_penalty": 0,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_p": 0,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}
_DEFAULT_MAX_LENGTH = 20
_DEFAULT_TOP_K = 50


def read_generation_settings(name: str) -> dict[str, Any]:
    """Under the keys of the `generate` section. A run has none here: its config holds them."""
    values = _their_settings(name)
    ours = {
        key: values[theirs] for key, theirs, idle in _KEYS if values.get(theirs) not in (None, idle)
    }
    # Their lengths count the decoder's first input. Older releases wrote their default out.
    longest, shortest = values.get("max_length"), values.get("min_length")
    if isinstance(longest, int) and longest != _DEFAULT_MAX_LENGTH:
        ours.setdefault("max_new_tokens", longest - 1)
    if isinstance(shortest, int) and shortest > 1:
        ours.setdefault("min_new_tokens", shortest - 1)
    ignored = [key for key, idle in _OTHERS.items() if values.get(key) not in (None, idle)]
    if values.get("do_sample") and "beams" in ours:
        ignored.append("do_sample")
    elif values.get("do_sample"):
        ours["temperature"] = values.get("temperature") or 1.0
        sampling = {"top_k": values.get("top_k", _DEFAULT_TOP_K), "top_p": values.get("top_p")}
        ours |= {key: value for key, value in sampling.items() if value}
    if ignored:
        listed = ", ".join(f"{key}={values[key]}" for key in ignored)
        logger.warning("%s has generation settings that tpuframe does not apply: %s", name, listed)
    return ours


def their_settings(settings: Mapping[str, Any], source: str | None) -> dict[str, Any]:
    """For generation_config.json. What `source` had and we do not apply is handed on."""
    had = _their_settings(source) if source else {}
    values = {key: had[key] for key, idle in _OTHERS.items() if had.get(key) not in (None, idle)}
    values |= {
        theirs: settings[key] for key, theirs, idle in _KEYS if settings[key] not in (None, idle)
    }
    temperature, top_k, top_p = (settings[key] for key in ("temperature", "top_k", "top_p"))
    if temperature != 0 and any((temperature, top_k, top_p)):
        values |= {"do_sample": True, "temperature": temperature or 1.0}
        values |= {"top_k": top_k or 0, "top_p": top_p or 1.0}
    return values


def _their_settings(name: str) -> dict[str, Any]:
    """Before there was a file for them, they were kept in config.json."""
    for files in places_of(name):
        for file in (SETTINGS_FILE, "config.json"):
            if (values := files.read_json(file)) is not None:
                return values
    return {}
