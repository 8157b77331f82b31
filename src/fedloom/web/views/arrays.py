"""Encode the arrays that are too large to send as JSON lists."""

import base64

import numpy as np
from numpy.typing import ArrayLike


def encode_array(values: ArrayLike) -> str:
    """Return an array as the page decodes it: little-endian fp32, row by row, in base64."""
    return base64.b64encode(np.ascontiguousarray(values, "<f4").tobytes()).decode()
