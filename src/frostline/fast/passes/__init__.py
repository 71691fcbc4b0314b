"""The passes that rewrite a program, in place and in this order, before it is evaluated.

Every choice follows from shapes and values, never from timing, so a run repeats bit for bit. A pass
that changes a result's bits must come before the cache lookup, so that the key covers what it did.
"""

from collections.abc import Callable

from frostline.fast.passes.cache_lookup import look_up_in_cache
from frostline.fast.passes.fusion import check_finite, fuse_convolutions
from frostline.fast.passes.packing import pack_linear_layers
from frostline.fast.passes.program import Program
from frostline.fast.passes.slicing import slice_batch

Pass = Callable[[Program], None]
PASSES: list[Pass] = [
    fuse_convolutions,
    pack_linear_layers,
    look_up_in_cache,
    check_finite,
    slice_batch,
]
