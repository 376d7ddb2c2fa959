"""What the strategies refuse before any rank starts."""

import pytest
import torch

from accel.strategies import DDPStrategy, FSDPStrategy
from accel.utilities import MisconfigurationException


@pytest.mark.parametrize(("kind", "dtype"), [(DDPStrategy, "int8"), (DDPStrategy, 16), (FSDPStrategy, torch.bfloat16)])
def test_a_reduce_dtype_that_cannot_be_used(kind, dtype):
    with pytest.raises(MisconfigurationException, match="reduce_dtype"):
        kind(reduce_dtype=dtype)
