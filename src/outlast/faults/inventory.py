"""A table of what a model stores."""

import pandas as pd
from torch import nn

from outlast.faults.sites import require_reach, sites_of, stored


def inventory(model: nn.Module) -> pd.DataFrame:
    """All that a model stores: a row for each tensor, with its kind, its number format and its bits.

    Memory that several names share is listed once, and a graph's unused tensors not at all.

    Args:
        model: Any module. It may be quantised or hardened.

    >>> import outlast, torch
    >>> outlast.inventory(torch.nn.Linear(4, 3).half())
       tensor    kind   format  numbers  bits
    0  weight  weight  float16       12   192
    1    bias    bias  float16        3    48
    """
    sites = stored(sites_of(model))
    require_reach([site.name for site in sites if site.format is None], "memory")
    rows = [(site.name, site.kind, site.format.name, site.size, site.bits) for site in sites if site.format]
    return pd.DataFrame(rows, columns=["tensor", "kind", "format", "numbers", "bits"])
