"""The fixed-step schedules of FlowNet and DispNet, which bring their own rate and length."""

from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from segue._utils.durations import Progress
from segue.errors import InputError
from segue.optim.schedule import Schedule


@dataclass(kw_only=True)
class FixedStep(Schedule):
    """Multiplied by `gamma` one update after each of `steps`. `stretch` scales all steps and the length."""

    base_lr: PositiveFloat
    steps: tuple[NonNegativeInt, ...]
    max_steps: PositiveInt
    gamma: PositiveFloat = 0.5
    stretch: PositiveFloat = 1.0

    starts_after_warmup = False
    supplies_length = True
    halved = False

    def __post_init__(self) -> None:
        # In binary, 100,000 x 0.0003 falls just short of 30.
        stretch = Decimal(str(self.stretch)) / (2 if self.halved else 1)
        self.drops = [int(step * stretch) for step in self.steps]
        self.length = int(self.max_steps * stretch)
        if not self.length:
            raise InputError(f"a stretch of {self.stretch} leaves no steps")

    def value(self, at: Progress) -> float:
        return self.gamma ** sum(drop < at.step for drop in self.drops)


# Rate, steps and end, the last two in thousands.
_PRESETS: dict[str, tuple[float, tuple[int, ...], int]] = {
    "S_pretrain": (1e-4, (), 100),
    "S_short": (1e-4, (300, 400, 500), 600),
    "S_long": (1e-4, (400, 500, 600, 800, 1000), 1200),
    "S_fine": (1e-5, (200, 300, 400), 500),
    "S_fine_sd": (1e-5, (150, 200, 250), 300),
    "S_refinement": (1e-4, (100, 125, 150, 175), 200),
    "S_experimental": (1e-4, (100, 150, 200, 250), 300),
    "S_experimental_init_phase": (1e-4, (100,), 100),
    "S_experimental_second_phase": (5e-5, (50, 100, 150, 200), 200),
    "S_none": (1e-4, (), 100_000),
}


def _preset(name: str) -> type:
    rate, steps, end = _PRESETS[name.removesuffix("_half")]
    defaults = {"base_lr": rate, "steps": tuple(1000 * step for step in steps), "max_steps": 1000 * end}
    fields = [(key, FixedStep.__annotations__[key], field(default=value)) for key, value in defaults.items()]
    halved = name.endswith("_half")
    about = f"The `fixed_step` preset of this name{', at half its length' if halved else ''}."
    preset = make_dataclass(
        name, fields, bases=(FixedStep,), namespace={"halved": halved, "__doc__": about}, kw_only=True
    )
    preset.__module__ = __name__
    return preset


globals().update({name + half: _preset(name + half) for name in _PRESETS for half in ("", "_half")})
