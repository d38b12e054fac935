"""The first points of Sobol's sequence, without the second that importing `scipy.stats` takes."""

import numpy as np
from jaxtyping import Float

BITS = 8
# The first direction numbers of Joe and Kuo (2008), as SciPy has them: a group for each dimension.
_DIRECTIONS = bytes.fromhex(
    "8040201008040201 80c0a0f088ccaaff 80c06090e85c8ec5 80c02050f874a293"
    "804020b0f8dc7a9d 80406030c82456fb 80c0a0d058943ee3 8040a0508824122d"
    "8040a05028d46a71 8040e0b098948a5b 8040a010086c9e23 8040203058ac962b"
    "80c0a050f88ce233 80c0609038c442a3 804020f0a8549a9d 80c020d0d8c44685"
    "804020f03814f667 80c020f06864366d 8040a05098f4aebb 80c0e0b0b83cce41"
    "80c0e0d0683c8a51 804060d0388c7e71 80c0a09008646a89 80c020d0488cd639"
    "80c02050d8f43e95 8040a0b098a47ad5 80c0a03018348a9d 8040e0d0084c02b5"
    "80c0e050684c76f7 80406090c8745203 80c0a0d0b8046e97 80c0e03068ec222b"
    "80c0203028d48aff 8040a050b8841aaf 8040e07008f4f68b 8040e09068f462df"
    "80c0605018dc4237 80c020f0f83462f5 80c0a0f0f8ec7e61 80c020b0582c9af9"
    "80c020b0d8ac8e09 8040e0f0a82ca22d 80c0e030c87c824f 80c02010982c06cd"
    "8040a09098543a9d 80c0e0b00884b2b9 80c0603078249e47 80c0e0b0789cee1b"
)


def sobol(dimensions: int, count: int) -> Float[np.ndarray, "count dimensions"]:
    """The first `count` points, unscrambled."""
    directions = np.frombuffer(_DIRECTIONS, np.uint8).reshape(-1, BITS)
    if dimensions > len(directions) or count > 2**BITS:
        from scipy.stats import qmc

        return qmc.Sobol(dimensions, scramble=False).random_base2(count.bit_length())[:count]
    gray = np.arange(count) ^ (np.arange(count) >> 1)
    digits = (gray[:, None, None] >> np.arange(BITS)) & 1
    return np.bitwise_xor.reduce(digits * directions[:dimensions], axis=-1) / 2**BITS
