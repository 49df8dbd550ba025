"""Retrieval scores."""

import torch
from torch import Tensor
from torch.nn import functional

RANKS = (1, 3, 5, 10)
_PAIRS = 2**21
"""Compared at a time, which bounds the memory."""


def ranking(embeddings: Tensor, identities: Tensor, cameras: Tensor, queries: Tensor) -> dict[str, float]:
    """Rank-1, 3, 5, 10 and mAP by cosine, with the rows that are no `queries` as the gallery.

    A query does not see its own identity from its own camera, unless that is negative, which means unknown. Queries
    that are left with no match count only in `unmatched`.
    """
    asking, gallery = queries.bool().nonzero()[:, 0], ~queries.bool()
    known = embeddings[gallery].float()
    functional.normalize(known, out=known)
    firsts, precisions = [torch.zeros(0)], [torch.zeros(0, dtype=torch.float64)]
    for rows in asking.split(max(_PAIRS // len(known), 1)) if len(known) and len(asking) else ():
        hits = identities[rows, None] == identities[gallery]
        hidden = hits & (cameras[rows, None] == cameras[gallery]) & (cameras[rows, None] >= 0)
        cosines = (embeddings[rows].float() @ known.T).nan_to_num_(-1e30).masked_fill_(hidden, -torch.inf)
        hits = (hits & ~hidden).gather(1, cosines.argsort(dim=1, descending=True, stable=True))
        query, place = (hits := hits[hits.any(1)]).nonzero().T
        counts = hits.sum(1)
        starts = counts.cumsum(0) - counts
        found = torch.arange(1, len(query) + 1) - starts[query]
        firsts.append(place[starts])
        precisions.append(
            torch.zeros(len(hits), dtype=torch.float64).index_add_(0, query, found.double() / (place + 1)) / counts
        )
    first = torch.cat(firsts)
    scores = {f"rank{rank}": (first < rank).double().mean().item() for rank in RANKS}
    return scores | {"mAP": torch.cat(precisions).mean().item(), "unmatched": len(asking) - len(first)}


ranking.higher_is_better = dict.fromkeys([*(f"rank{rank}" for rank in RANKS), "mAP"], True)  # type: ignore[attr-defined]
