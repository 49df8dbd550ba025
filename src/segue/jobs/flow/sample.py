"""The form of a sample, which every flow dataset gives and every flow transform keeps."""

from torch import Tensor

Sample = tuple[Tensor, Tensor, Tensor]
"""`(images, flow, known)`. A batch is the same, with a batch axis in front of each.

- `images` is `(6, height, width)`: the RGB of the first image and then of the second, from 0 to 1.
- `flow` is `(2, height, width)`: how many pixels each pixel of the first image moves to the right, and down.
- `known` is `(height, width)`: a boolean mask of the pixels whose flow is known.
"""
