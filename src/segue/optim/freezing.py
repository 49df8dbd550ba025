"""What trains and what stays still."""

from torch import nn

from segue._utils.patterns import covers, select


def train_only(task: nn.Module, patterns: list[str]) -> None:
    """Freeze all else. What was built frozen thaws only if a pattern names it, or a wholly frozen module around it."""
    chosen = {id(parameter) for parameter in select(task, patterns).values() if parameter.requires_grad}
    for pattern in patterns:
        matched = select(task, [pattern])
        by_name = not pattern.startswith(("kind:", "type:", "not ")) and not covers(pattern, "")
        if by_name and not any(parameter.requires_grad for parameter in matched.values()):
            chosen |= {id(parameter) for parameter in matched.values() if parameter.is_floating_point()}
    for parameter in task.parameters():
        parameter.requires_grad_(id(parameter) in chosen)


def freeze(task: nn.Module, patterns: list[str]) -> None:
    for parameter in select(task, patterns).values():
        parameter.requires_grad_(False)


def frozen_modules(root: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules that have parameters, none of which trains."""
    trains = [parameter.requires_grad for parameter in root.parameters()]
    if trains and not any(trains):
        return {prefix: root}
    found: dict[str, nn.Module] = {}
    for name, child in root.named_children():
        found |= frozen_modules(child, f"{prefix}.{name}".lstrip("."))
    return found


def frozen_keys(task: nn.Module) -> set[str]:
    """The keys of the task's state that training leaves alone."""
    prefixes = tuple(f"{name}." for name in frozen_modules(task))
    state = task.state_dict(keep_vars=True)
    return {
        key
        for key, value in state.items()
        if key.startswith(prefixes) or (isinstance(value, nn.Parameter) and not value.requires_grad)
    }


def start_training(task: nn.Module) -> None:
    """Training mode, but frozen modules stay in evaluation mode so that their statistics keep still."""
    task.train()
    for module in frozen_modules(task).values():
        module.eval()
        for inner in module.modules():
            if isinstance(inner, nn.RNNBase):
                inner.train()  # cuDNN passes gradients through an RNN only in training mode.
