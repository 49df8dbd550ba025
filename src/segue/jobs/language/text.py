"""A text file as blocks of tokens."""

from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from segue._utils.extras import require
from segue.errors import InputError


class Tokens:
    """Between text and the ids of a Hugging Face tokenizer."""

    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = require("transformers").AutoTokenizer.from_pretrained(tokenizer)

    def __call__(self, source: Path | str) -> Tensor:
        try:
            text = source.read_text(encoding="utf-8-sig") if isinstance(source, Path) else source
        except UnicodeDecodeError as error:
            raise InputError(f"{source} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}") from error
        return torch.tensor(self.tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)

    def decode(self, ids: Any) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


class Text(Dataset[Tensor]):
    """A UTF-8 file, tokenised by a Hugging Face `tokenizer` and cut into blocks of `length` tokens."""

    reader = Tokens

    def __init__(self, path: Path, tokenizer: str, length: PositiveInt = 128) -> None:
        ids = Tokens(tokenizer)(Path(path))
        if len(ids) < length:
            raise InputError(f"{path} has {len(ids)} tokens, too few for one block of {length}")
        self.blocks = ids[: len(ids) // length * length].view(-1, length)

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: int) -> Tensor:
        return self.blocks[index]
