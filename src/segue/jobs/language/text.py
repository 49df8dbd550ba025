"""A text file as blocks of tokens."""

from pathlib import Path

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from segue import InputError, toolkit


class Tokens:
    """Turns a text or a text file into the ids of a Hugging Face tokenizer, and ids back into text."""

    def __init__(self, tokenizer: str) -> None:
        transformers = toolkit.require("transformers")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)

    def __call__(self, source: Path | str) -> Tensor:
        text = _read_text(source) if isinstance(source, Path) else source
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        return torch.tensor(ids, dtype=torch.long)

    def decode(self, ids: Tensor) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


class Text(Dataset[Tensor]):
    """A UTF-8 file, tokenised by a Hugging Face `tokenizer` and cut into blocks of `length` tokens.

    Args:
        path: The text file.
        tokenizer: The tokenizer's name on the Hub, or its folder.
        length: The tokens in each sample. Those after the last whole block are left out.

    Example:
        task:
          _delete_: true
          type: language_model
          model: {type: causal_lm, name: gpt2}
        data:
          train:
            dataset: {_delete_: true, type: text, path: train.txt, tokenizer: gpt2, length: 256}
          val:
            dataset: {_delete_: true, type: text, path: val.txt, tokenizer: gpt2, length: 256}
    """

    reader = Tokens

    def __init__(self, path: Path, tokenizer: str, length: PositiveInt = 128) -> None:
        tokenize = Tokens(tokenizer)
        ids = tokenize(Path(path))
        if len(ids) < length:
            raise InputError(f"{path} has {len(ids)} tokens, too few for one block of {length}")
        num_blocks = len(ids) // length
        self.blocks = ids[: num_blocks * length].view(-1, length)

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: int) -> Tensor:
        return self.blocks[index]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
