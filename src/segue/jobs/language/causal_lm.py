"""Hugging Face's causal language models."""

from typing import Any

import torch
from torch import nn

from segue import toolkit


def causal_lm(name: str, pretrained: bool = True, options: dict[str, Any] | None = None) -> nn.Module:
    """A Hugging Face causal language model.

    Args:
        name: The model's name on the Hub, or its folder.
        pretrained: Start from its published weights. If not, only its architecture is used.
        options: Changes to its configuration.

    Example:
        task:
          _delete_: true
          type: language_model
          model: {type: causal_lm, name: gpt2, pretrained: false, options: {n_layer: 4}}
    """
    transformers = toolkit.require("transformers")
    transformers.utils.logging.disable_progress_bar()
    options = options or {}
    # Weights train in fp32, whatever they are published in; `runtime.precision` says how they compute.
    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    model_config = transformers.AutoConfig.from_pretrained(name, **options)
    return transformers.AutoModelForCausalLM.from_config(model_config, dtype=torch.float32)
