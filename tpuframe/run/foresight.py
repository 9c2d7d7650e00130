"""Tells `plan` and `config` what `train` would refuse, as far as that needs no data."""

import dataclasses
import logging

from tpuframe import hub
from tpuframe.errors import RunError, UserError
from tpuframe.tasks.config import RunConfig
from tpuframe.training.optimizer import make_optimizer

logger = logging.getLogger(__name__)


def warn_of_refusals(config: RunConfig, fetching: hub.Fetching) -> None:
    """Only a warning, since a plan of a shape is of use before its tokenizer is chosen."""
    try:
        # Where a schedule ends may depend on the data, and no refusal depends on it.
        make_optimizer(dataclasses.replace(config.optimizer, decay_steps=1))
        with hub.fetching(fetching):
            config.check_without_data()
    except UserError as error:
        logger.warning("`tpuframe train` would refuse this config: %s", error)
    except (RunError, OSError) as error:
        logger.info("left unchecked: whether the tokenizer suits the run, since %s", error)
