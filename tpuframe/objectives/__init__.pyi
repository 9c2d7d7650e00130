from .base import FeatureGroup as FeatureGroup
from .base import Field as Field
from .base import Framing as Framing
from .base import Objective as Objective
from .base import Ragged as Ragged
from .context import LossContext as LossContext
