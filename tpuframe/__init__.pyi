from .generation.inference import generate as generate
from .models.loading import load_pretrained as load_pretrained
from .parallel.memory import MemoryConfig as MemoryConfig
from .parallel.mesh import create_mesh as create_mesh
from .parallel.readers import row_reader as row_reader
from .parallel.tpu_config import TPUConfig as TPUConfig
from .tasks.text.pipeline import pipeline as pipeline
from .tasks.text.saving import save_pretrained as save_pretrained
from .training.config import TrainConfig as TrainConfig
from .training.job import Job as Job
from .training.job import JobContext as JobContext
from .training.saved_weights import load_weights as load_weights
from .training.task import Loss as Loss
from .training.task import Task as Task
from .training.trainer import Trainer as Trainer

__version__: str
