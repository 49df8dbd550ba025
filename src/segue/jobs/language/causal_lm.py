"""Hugging Face's causal language models."""

from typing import Any

import torch
from torch import nn

from segue._utils.extras import require


def causal_lm(name: str, pretrained: bool = True, options: dict[str, Any] | None = None) -> nn.Module:
    """The model of this name or folder. `options` change its configuration."""
    transformers = require("transformers")
    transformers.utils.logging.disable_progress_bar()
    # Weights train in fp32, whatever they are published in; `runtime.precision` says how they compute.
    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **(options or {}))
    settings = transformers.AutoConfig.from_pretrained(name, **(options or {}))
    return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
