from .flash import flash_attention as flash_attention
from .flax_attention import flax_attention_fn as flax_attention_fn
from .ring import ring_attention as ring_attention
from .softmax import scaled_aligned_causal_masked_softmax as scaled_aligned_causal_masked_softmax
from .softmax import (
    scaled_aligned_causal_masked_softmax_backward as scaled_aligned_causal_masked_softmax_backward,
)
from .softmax import scaled_masked_softmax as scaled_masked_softmax
from .softmax import scaled_masked_softmax_backward as scaled_masked_softmax_backward
from .softmax import scaled_softmax as scaled_softmax
from .softmax import scaled_softmax_backward as scaled_softmax_backward
from .softmax import scaled_upper_triang_masked_softmax as scaled_upper_triang_masked_softmax
from .softmax import (
    scaled_upper_triang_masked_softmax_backward as scaled_upper_triang_masked_softmax_backward,
)
