"""Every key of a config. The checker, the JSON Schema and the manual's reference are all made from these classes."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from segue import protocols
from segue._utils.durations import COUNTED, SECONDS, Duration, Interval, Length, Position, Units, parse
from segue.config.catalog import PLUGINS
from segue.config.nodes import KeyPath, dotted
from segue.config.spec import Component, Section, Spec, walk
from segue.errors import suggest

Time = Annotated[Duration, Units(tuple(SECONDS))]
IntervalOrTime = Annotated[Duration, Units((*COUNTED, "%", *SECONDS))]
Share = Annotated[float, Field(gt=0, le=1)]
Schedule = Annotated[Any, Component("schedule")]
Optimizer = Annotated[Any, Component("optimizer")]
Transform = Annotated[Any, Component("transform")]

TRAIN: KeyPath = ("data", "train")


def key(
    about: str, default: Any = MISSING, *, incidental: bool = False, implied: str | None = None, ordered: bool = False
) -> Any:
    """Declare a setting.

    Args:
        about: Its description in the manual's reference.
        default: A value, or a class to call for one.
        incidental: It is no part of a stage's identity.
        implied: The component that None stands for.
        ordered: Its entries act in the order in which they are written, so that order is part of the identity.
    """
    metadata = {"about": about, "incidental": incidental, "implied": implied, "ordered": ordered}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class Range(Section):
    """A `subset` that is a range of indices."""

    start: int | None = key("The first index; a negative one counts from the end", None)
    stop: int | None = key("The index after the last", None)


@dataclass(kw_only=True)
class Split(Section):
    """The settings that every split and stream has."""

    dataset: Annotated[Any, Component("dataset")] = key("The samples")
    subset: PositiveInt | Share | list[NonNegativeInt] | Range | None = key(
        "A count or a fraction (the same spread-out samples for every seed), a list of indices, or a range", None
    )
    transforms: list[Transform] = key("Applied to each sample, in the workers", list)
    batch_transforms: list[Transform] = key("Applied to each batch, on the device", list)
    collate: Annotated[Any, Component("function")] | None = key(
        "Samples to a batch; `stack` by default", None, implied="stack"
    )
    workers: NonNegativeInt = key("Loading processes per rank", 0, incidental=True)
    micro_batch_size: PositiveInt | None = key("At most this many samples per forward pass", None, incidental=True)
    on_device: bool = key("Keep an in-memory dataset on the device", False, incidental=True)
    shards: PositiveInt | Literal["self"] = key("How an iterable dataset is split for reading", 1)
    skip_unreadable: bool = key("Leave out and count the samples that fail to load", False)


@dataclass(kw_only=True)
class Stream(Split):
    """A source of training batches: `data.train`, or an entry of its `streams`."""

    batch_size: PositiveInt = key("Samples per update, over all processes")
    shuffle: bool = key("A new order in every epoch", True)
    sampler: Annotated[Any, Component("sampler")] | None = key("Decides the order, in place of `shuffle`", None)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.sampler and not self.shuffle:
            yield "shuffle", "has no effect beside a `sampler`; remove one of the two"


@dataclass(kw_only=True)
class TrainSplit(Stream):
    """The `data.train` section."""

    drop_last: bool = key("Leave out an epoch's short last batch", False)
    streams: dict[str, Stream] = key("Further training data by name; a batch is then a mapping of batches", dict)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if "train" in self.streams:
            yield "streams.train", "this name is the main stream's"
        for name, stream in self.streams.items():
            if stream.micro_batch_size:
                yield f"streams.{name}.micro_batch_size", "a further stream is cut into as many parts as the main one"


@dataclass(kw_only=True)
class EvalSplit(Split):
    """An evaluation split, such as `data.val`."""

    batch_size: PositiveInt | None = key("Samples per batch, over all processes; by default as in training", None)
    metrics: dict[str, Annotated[Any, Component("metric")] | None] = key(
        "Added to the task's own; `null` removes one of those", dict
    )
    visualizers: dict[str, Annotated[Any, Component("visualizer")] | None] = key(
        "Added to the task's own; `null` removes one of those", dict
    )
    when: Literal["interval", "end", "manual"] = key(
        "With `evaluate.every`, only at the end, or only in `segue eval`", "interval"
    )
    loss: bool | None = key("Also call the task's `loss`; by default only where it is needed", None)
    shuffle: Literal[False] = key("Evaluation keeps the dataset's order", False)
    drop_last: Literal[False] = key("Evaluation counts every sample", False)


@dataclass(kw_only=True)
class Data(Section):
    """The `data` section."""

    others = "splits"
    train: TrainSplit = key("The training data")
    splits: dict[str, EvalSplit] = key("Every other key is an evaluation split", dict, incidental=True)


@dataclass(kw_only=True)
class NamedOptimizer(Section):
    """An entry of `optimizers`."""

    optimizer: Optimizer = key("The optimizer")
    parameters: list[str] = key("Patterns for its parameters; the first optimizer that matches one takes it")
    schedule: Schedule | None = key("Its rate's schedule, in place of the stage's", None)


@dataclass(kw_only=True)
class Phase(Section):
    """An entry of `phases`."""

    optimizers: list[str] = key("The optimizers that it steps; by default the one of its own name", list)
    every: PositiveInt = key("It runs in every Nth step", 1)


@dataclass(kw_only=True)
class GroupRule(Section):
    """An entry of `param_groups`."""

    match: list[str] = key("Patterns for the parameters")
    lr_scale: NonNegativeFloat | None = key("Multiplies the rate", None)
    decay_scale: NonNegativeFloat | None = key("Multiplies the weight decay", None)
    schedule: Schedule | None = key("The rate's schedule, in place of the optimizer's", None)
    options: dict[str, Any] = key("Any of the optimizer's settings, such as `momentum`", dict)
    optional: bool = key("Its patterns may match nothing", False, incidental=True)


@dataclass(kw_only=True)
class LayerDecay(Section):
    """The `layer_decay` section."""

    rate: Share = key("Each layer's rate is this times the next one's")
    layers: list[str] = key("Module patterns from the input up; each matching module is a layer")


@dataclass(kw_only=True)
class Schedules(Section):
    """The `schedules` section."""

    momentum: Schedule | None = key("Multiplies the momentum, or the first beta", None)
    weight_decay: Schedule | None = key("Multiplies the weight decay", None)


@dataclass(kw_only=True)
class Average(Section):
    """The `average` section."""

    shorthand = "method"
    method: Annotated[Any, Component("average")] = key("`ema` or `swa`")
    start: Position = key("Until here the average equals the live weights", parse(0))
    every: Interval = key("How often it is updated", parse(1))
    buffers: bool = key("Average floating-point buffers too; otherwise the live ones are used", True)


@dataclass(kw_only=True)
class Init(Section):
    """An entry of `init`."""

    match: list[str] = key("Patterns for the parameters")
    initializer: Annotated[Any, Component("initializer")] = key("How to fill them")


@dataclass(kw_only=True)
class Pretrained(Section):
    """The `pretrained` section, or one item if that is a list."""

    shorthand = "source"
    source: Path | Annotated[Any, Component("function")] = key(
        "A run (`RUN[:stage[:step]]`), a safetensors or weights-only `.pt` file, or a function that returns weights"
    )
    into: str = key("The module to load into, relative to the task", "model")
    rename: dict[str, str] = key("Prefixes in the source, each with the one to put in its place", dict)
    may_differ: list[str] = key("Patterns for keys that may be missing, left over or of another shape", list)


@dataclass(kw_only=True)
class Best(Section):
    """The `evaluate.best` section."""

    shorthand = "metric"
    metric: str = key("Such as `val/accuracy`")
    mode: Literal["min", "max"] | None = key("Needed if the metric has no direction of its own", None)


@dataclass(kw_only=True)
class LaterInterval(Section):
    """An item of `evaluate.then`."""

    start: Position = key("From here on")
    every: Interval = key("How often")


@dataclass(kw_only=True)
class Evaluate(Section):
    """The `evaluate` section."""

    every: Interval | None = key("How often, besides the end of the stage", None)
    start: Position = key("Nothing is evaluated before this", parse(0))
    then: list[LaterInterval] = key("Intervals that take the place of `every` later in the stage", list)
    best: Best | None = key("The metric whose best checkpoint is kept", None)
    weights: Literal["average", "live"] | None = key("What is scored and exported; the average if there is one", None)


@dataclass(kw_only=True)
class Checkpoint(Section):
    """The `checkpoint` section."""

    every: IntervalOrTime = key("How often, besides the end of the stage", parse("10 min", tuple(SECONDS)))
    keep: PositiveInt = key("How many of the latest stay, besides the best", 3)
    keep_every: Interval | None = key("Save at this interval too, and keep those for good", None)


@dataclass(kw_only=True)
class Log(Section):
    """The `log` section."""

    every: Interval = key("How often a training line is written", parse(50))
    timing: bool = key("Measure where each step's time goes; synchronises the device", False)


@dataclass(kw_only=True)
class Runtime(Section):
    """The `runtime` section."""

    device: Literal["auto", "cpu", "cuda", "mps"] = key("`auto` takes an accelerator if any", "auto", incidental=True)
    precision: Literal["fp32", "bf16", "fp16", "auto"] = key("`auto` is bf16 where the hardware has it", "fp32")
    strategy: Literal["auto"] | Annotated[Any, Component("strategy")] = key(
        "`single`, `ddp` or `fsdp`; `auto` is `ddp` on several processes", "auto", incidental=True
    )
    compile: bool = key("Compile the task's networks", False, incidental=True)
    channels_last: bool = key("Keep convolution weights in the channels-last layout", False, incidental=True)
    deterministic: bool = key("Use deterministic kernels only", False, incidental=True)
    cudnn_benchmark: bool = key("Let cuDNN time its kernels, unless deterministic", True, incidental=True)
    tf32: bool = key("Allow TF32 in matrix products and convolutions", False)
    sync_batchnorm: bool = key("BatchNorm uses the statistics of all processes", False)
    recompute: list[str] = key("Patterns for modules whose activations are recomputed", list, incidental=True)
    threads: PositiveInt | None = key("Threads per process; by default as at the first start", None, incidental=True)
    affinity: bool = key("Pin each process to its share of the cores, near its GPU", False, incidental=True)
    time_limit: Time | None = key("Save and stop, as on a signal, after this long", None, incidental=True)
    watchdog: Time | None = key("Print every thread's stack when a step takes this long", None, incidental=True)
    rollbacks: NonNegativeInt = key("How many non-finite steps to roll back and skip", 0, incidental=True)


@dataclass(kw_only=True)
class ClientTask(Section):
    """An item of a named client's `tasks`."""

    data: Data = key("Merged over the stage's, as the next four are", None)
    optimizer: Optimizer | None = key("Its own optimizer", None)
    schedule: Schedule | None = key("Its own schedule", None)
    param_groups: dict[str, GroupRule] = key("Its own rules", dict)
    gradient_transforms: list[Annotated[Any, Component("gradient_transform")]] = key("Its own", list)
    local_length: Length | None = key("In place of the federation's", None)
    rounds_per_task: PositiveInt | None = key("In place of the federation's", None)
    inherit: bool = key("Whether the stage's settings lie beneath these", True, incidental=True)


@dataclass(kw_only=True)
class Client(ClientTask):
    """An entry of `federation.clients`. Loading moves all its settings into its `tasks`."""

    tasks: list[ClientTask] = key("In order, each merged over the client's own settings", list)


@dataclass(kw_only=True)
class Federation(Section):
    """The `federation` section."""

    method: Annotated[Any, Component("federated_method")] | None = key("`fedavg` by default", None, implied="fedavg")
    partition: Annotated[Any, Component("partition")] | None = key("Shares `data.train` out among clients", None)
    clients: dict[str, Client] = key(
        "Named clients with their own settings, in place of a partition", dict, ordered=True
    )
    clients_per_round: PositiveInt | None = key("Picked at random; all by default", None)
    local_length: Length = key("How long a client trains in a round, in steps or epochs", parse("1 epoch"))
    rounds_per_task: PositiveInt | None = key("A client moves on after this many rounds of its own", None)
    dropout: Annotated[float, Field(ge=0, lt=1)] = key("The chance that a picked client does not turn up", 0.0)
    local: list[str] = key("Patterns for what stays with each client", list)
    server_optimizer: Optimizer | None = key("Steps against the mean change, in place of the method's", None)
    keep_optimizer: bool = key("A client keeps its optimizer's state between rounds", False)
    score_local: bool | None = key(
        "Also score each client's own model; by default on its own splits", None, incidental=True
    )
    memory_mb: NonNegativeFloat = key("Client state beyond this goes to disk", 1024, incidental=True)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        has_partition = self.partition is not None
        has_clients = bool(self.clients)
        if has_partition == has_clients:
            yield "partition", "a federation needs either a `partition` or named `clients`"
        if self.local_length.unit == "rounds":
            yield "local_length", "counts a client's steps or epochs within one round"
        for name, client in self.clients.items():
            if any(task.data and task.data.train.streams for task in client.tasks):
                yield f"clients.{name}", "a client reads one stream"


@dataclass(kw_only=True)
class Settings(Section):
    """The settings of one stage, which are the top-level keys of a config."""

    seed: int = key("Everything random derives from it", 0)
    task: Annotated[Any, Component("task")] = key("The networks and their losses; any task also takes `loss_weights`")
    data: Data = key("Training data and evaluation splits")
    length: Length | None = key("How long the stage trains", None)
    loop: Annotated[Any, Component("loop")] | None = key(
        "What one step does; `standard` by default", None, implied="standard"
    )
    optimizer: Optimizer | None = key("Takes the parameters that none of `optimizers` does", None)
    optimizers: dict[str, NamedOptimizer] = key("Further optimizers by name", dict, ordered=True)
    phases: dict[str, Phase] = key("The parts of a step in order, each with its own loss", dict, ordered=True)
    schedule: Schedule | None = key("Multiplies the rate; constant by default", None, implied="constant")
    schedules: Schedules = key("Schedules for the optimizer's other settings", Schedules)
    param_groups: dict[str, GroupRule] = key(
        "Rules by name; for each setting the last one that matches wins", dict, ordered=True
    )
    layer_decay: LayerDecay | None = key("Lower rates for earlier layers", None)
    gradient_transforms: list[Annotated[Any, Component("gradient_transform")]] = key("Such as `clip_norm`", list)
    average: Average | None = key("Keep an average of the weights", None)
    train_only: list[str] = key("Patterns for what trains; the rest is frozen", list)
    freeze: list[str] = key("Patterns for what does not train", list)
    start_from: str | None = key(
        "In place of the stage before: an earlier one (`NAME`, `NAME:best`), a run, or `scratch`", None
    )
    keep_optimizer: bool = key("Carry the optimizers' state into this stage", False)
    init: dict[str, Init] = key(
        "Initializers by name, applied in order after any weights are carried in", dict, ordered=True
    )
    pretrained: Pretrained | list[Pretrained] | None = key("Weights to load, after `init`", None)
    federation: Federation | None = key("Makes each step a round of a simulated federation", None)
    lifelong: Annotated[Any, Component("lifelong")] | None = key("A method against forgetting", None)
    hooks: dict[str, Annotated[Any, Component("hook")]] = key("Hooks by name, called in order", dict, ordered=True)
    evaluate: Evaluate = key("When to evaluate", Evaluate, incidental=True)
    checkpoint: Checkpoint = key("When to save", Checkpoint, incidental=True)
    log: Log = key("When to log", Log, incidental=True)
    loggers: dict[str, Annotated[Any, Component("logger")] | None] = key(
        "Loggers by name, beside `console`", dict, incidental=True
    )
    predictor: Annotated[Any, Component("predictor")] | None = key(
        "What `segue predict` gives; by default the task says", None, incidental=True
    )
    runtime: Runtime = key("Device, precision and processes", Runtime)
    restrictions: list[str] = key("Comparisons that must hold, such as `a.b <= c.d`", list, incidental=True)
    unsettled: dict[str, str] = key(
        "Open questions by name; nothing trains until each is removed", dict, incidental=True
    )

    @property
    def plugin_key(self) -> str | None:
        """The key whose plug-in changes how this stage trains, if one is set."""
        return next((name for name in PLUGINS if getattr(self, name)), None)

    @property
    def plugin_section(self) -> Section | None:
        """That plug-in's settings, unless its key holds just a component."""
        if self.plugin_key is None:
            return None
        value = getattr(self, self.plugin_key)
        return value if isinstance(value, Section) else None

    @property
    def pretrained_sources(self) -> list[Pretrained]:
        """`pretrained` as a list, however the config wrote it."""
        if isinstance(self.pretrained, list):
            return self.pretrained
        return [self.pretrained] if self.pretrained else []

    @property
    def schedule_supplies_length(self) -> bool:
        """Whether the schedule brings a length and a learning rate of its own."""
        if not isinstance(self.schedule, Spec):
            return False
        return protocols.ask(protocols.Factory, self.schedule.factory).supplies_length

    def all_splits(self) -> dict[KeyPath, Split]:
        """Every split and further stream by its key path, those of named clients included."""
        splits: dict[KeyPath, Split] = {TRAIN: self.data.train}
        for name, stream in self.data.train.streams.items():
            splits[*TRAIN, "streams", name] = stream
        for name, split in self.data.splits.items():
            splits["data", name] = split
        for path, task in self.client_tasks().items():
            splits[*path, *TRAIN] = task.data.train
            for name, split in task.data.splits.items():
                splits[*path, "data", name] = split
        return splits

    def client_tasks(self) -> dict[KeyPath, ClientTask]:
        """The tasks of all named clients, each by its path `federation.clients.<name>.tasks.<number>`."""
        if self.federation is None:
            return {}
        tasks: dict[KeyPath, ClientTask] = {}
        for name, client in self.federation.clients.items():
            for number, task in enumerate(client.tasks):
                tasks["federation", "clients", name, "tasks", number] = task
        return tasks

    def conflicts(self) -> Iterator[tuple[str, str]]:
        for name, question in self.unsettled.items():
            yield f"unsettled.{name}", f"{question.rstrip('.')}. Settle this, then remove the entry"
        if self.length is None and not self.schedule_supplies_length:
            yield "length", "missing; say how long to train, as in `length: 4 epochs`"
        if self.optimizer is None and not self.optimizers:
            yield "optimizer", "missing; name one, as in `optimizer: {type: adamw, lr: 1e-3}`"
        if "main" in self.optimizers:
            yield "optimizers.main", "this name is that of `optimizer`"
        if self.evaluate.weights == "average" and self.average is None:
            yield "evaluate.weights", "there is no `average` to evaluate"
        yield from self._conflicts_with_phases()
        if self.lifelong and self.data.train.streams:
            yield "lifelong", "works with one training stream"
        if self.lifelong and self._uses_fsdp():
            yield "lifelong", "needs the whole model on each process, so fsdp does not apply; use ddp"
        if self.federation:
            yield from self._conflicts_with_federation()
        for name in self.data.splits:
            if "/" in name or name in ("time", "data"):
                yield f"data.{name}", "a split's name has no '/', and is neither 'time' nor 'data'"

    def _uses_fsdp(self) -> bool:
        strategy = self.runtime.strategy
        return isinstance(strategy, Spec) and strategy.name == "fsdp"

    def _conflicts_with_phases(self) -> Iterator[tuple[str, str]]:
        known = list(self.optimizers)
        if self.optimizer:
            known.append("main")
        stepped = set()
        for name, phase in self.phases.items():
            optimizers = phase.optimizers or [name]
            for optimizer in optimizers:
                stepped.add(optimizer)
                if optimizer not in known:
                    yield f"phases.{name}", f"unknown optimizer {optimizer!r}.{suggest(optimizer, known)}"
        if self.phases and stepped < set(known):
            never_stepped = set(known) - stepped
            yield "phases", f"no phase steps the optimizer {min(never_stepped)!r}"

    def _conflicts_with_federation(self) -> Iterator[tuple[str, str]]:
        for path, value in walk(self):
            if isinstance(value, Duration) and value.unit == "epochs" and path[-1] != "local_length":
                yield dotted(path), "a federation counts rounds; only `federation.local_length` takes epochs"
        if self.data.train.streams:
            yield "data.train.streams", "a client reads one stream"
        if self.runtime.precision == "fp16":
            yield "runtime.precision", "a loss scale would carry over from client to client; use bf16"
        if self.runtime.sync_batchnorm or self._uses_fsdp():
            yield "runtime", "a client trains on one process, so neither fsdp nor sync_batchnorm applies"
