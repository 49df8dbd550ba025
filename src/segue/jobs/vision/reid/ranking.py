"""Retrieval scores."""

import torch
from torch import Tensor
from torch.nn import functional

RANKS = (1, 3, 5, 10)
_PAIRS = 2**21
"""This many pairs of a query and a gallery image are compared at a time, which bounds the memory."""


def ranking(embeddings: Tensor, identities: Tensor, cameras: Tensor, queries: Tensor) -> dict[str, float]:
    """Rank-1, 3, 5, 10 and mAP by cosine, with the rows that are no `queries` as the gallery.

    A query does not see its own identity from its own camera. Queries that are left with no match count only in
    `unmatched`. The `reid` task has this metric by default, and its `evaluate` gives all four arguments.

    Args:
        embeddings: A vector for each sample of the split.
        identities: Each sample's identity number.
        cameras: Each sample's camera. A negative one is unknown, and hides nothing.
        queries: Whether each sample is a query.

    Example:
        task: {_delete_: true, type: reid, backbone: convnet}
        data:
          val:
            metrics:
              retrieval: {type: ranking, _partial_: true}
    """
    query_rows = queries.bool().nonzero()[:, 0]
    in_gallery = ~queries.bool()
    # Only the gallery is normalised, since a query's length does not change the order of its cosines.
    gallery = embeddings[in_gallery].float()
    functional.normalize(gallery, out=gallery)
    gallery_identities = identities[in_gallery]
    gallery_cameras = cameras[in_gallery]

    # The empty tensors let `cat` work where nothing is matched.
    first_places = [torch.zeros(0)]
    average_precisions = [torch.zeros(0, dtype=torch.float64)]
    if len(gallery) and len(query_rows):
        queries_at_a_time = max(_PAIRS // len(gallery), 1)
        for rows in query_rows.split(queries_at_a_time):
            query_cameras = cameras[rows, None]
            same_identity = identities[rows, None] == gallery_identities
            is_hidden = same_identity & (query_cameras == gallery_cameras) & (query_cameras >= 0)
            is_match = same_identity & ~is_hidden
            order = _most_similar_first(embeddings[rows], gallery, is_hidden)
            first_place, average_precision = _score_queries(is_match.gather(1, order))
            first_places.append(first_place)
            average_precisions.append(average_precision)

    first_place = torch.cat(first_places)
    scores = {f"rank{rank}": (first_place < rank).double().mean().item() for rank in RANKS}
    scores["mAP"] = torch.cat(average_precisions).mean().item()
    scores["unmatched"] = len(query_rows) - len(first_place)
    return scores


ranking.higher_is_better = {f"rank{rank}": True for rank in RANKS} | {"mAP": True}  # type: ignore[attr-defined]


def _most_similar_first(queries: Tensor, gallery: Tensor, is_hidden: Tensor) -> Tensor:
    """The gallery's indices in order, for each query. Similarities of NaN come late, and hidden images last."""
    similarities = queries.float() @ gallery.T
    similarities.nan_to_num_(-1e30)
    similarities.masked_fill_(is_hidden, -torch.inf)
    return similarities.argsort(dim=1, descending=True, stable=True)


def _score_queries(is_match: Tensor) -> tuple[Tensor, Tensor]:
    """The place of the first match, from 0, and the average precision, of each query that has a match.

    `is_match` has a row for each query, with the gallery in that query's order.
    """
    is_match = is_match[is_match.any(1)]
    # These two have an entry for each match, sorted by query and then by place.
    query, place = is_match.nonzero().T
    num_matches = is_match.sum(1)
    first_entry = num_matches.cumsum(0) - num_matches
    matches_so_far = torch.arange(1, len(query) + 1) - first_entry[query]
    precisions = matches_so_far.double() / (place + 1)
    precision_sums = torch.zeros(len(is_match), dtype=torch.float64).index_add_(0, query, precisions)
    return place[first_entry], precision_sums / num_matches
