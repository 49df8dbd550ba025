"""Keeping what `collate: pad` adds out of a language model's loss."""

from collections.abc import Callable
from typing import Any

import torch

from segue import toolkit
from segue.jobs.language.documents import IGNORE_INDEX, LENGTHS, fields_of

_FILLS = {"attention_mask": 0, "labels": IGNORE_INDEX, "shift_labels": IGNORE_INDEX}


def pad_tokens(pad: Callable[[list[Any]], Any], may_add_field: bool, samples: list[Any]) -> Any:
    """The batch that `pad` makes, with its padding marked.

    `may_add_field` says that no code of the user's reads the batch, so that its form may change.
    """
    batch = pad(samples)
    named = toolkit.branches(batch)
    if named and "input_ids" not in named and list(named) != [0]:
        return batch  # Only a subclass of the task knows what such fields mean.
    fields = fields_of(batch)
    ids = fields["input_ids"]
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return batch
    lengths = torch.tensor([len(fields_of(sample)["input_ids"]) for sample in samples], device=ids.device)
    is_padding = torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None]
    if not is_padding.any():
        return batch

    marked = [name for name in _FILLS if isinstance(fields.get(name), torch.Tensor) and fields[name].shape == ids.shape]
    for name in marked:
        # An unsigned or narrow type has no room for a negative fill.
        field = fields[name].long() if _FILLS[name] else fields[name]
        fields[name] = field.masked_fill(is_padding, _FILLS[name])
    if may_add_field:
        return fields if "attention_mask" in marked else fields | {LENGTHS: lengths}
    if marked:
        return toolkit.rebuild(batch, fields)
    toolkit.warn(
        "`collate: pad` pads token ids that have neither an `attention_mask` nor `labels`, so the padding is learnt "
        "unless your batch transform or task leaves it out. Give each sample an `attention_mask` of ones"
    )
    return batch
