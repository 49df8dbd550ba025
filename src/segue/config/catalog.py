"""The kinds of component, and where the built-in ones live. Only strings, so that listing imports nothing."""

from dataclasses import dataclass
from pathlib import Path

_MODULE = "torch.nn.modules.module.Module"


@dataclass(frozen=True)
class Kind:
    about: str
    base: str | None = None
    """An argument annotated with this class, as `qualified_name` gives it, expects a component of this kind."""
    injected: tuple[str, ...] = ()
    """Arguments that the engine passes to a factory that names them. Configuring one is an error."""
    called_with: int = 0
    """A plain function that leaves this many arguments open is the component itself, and not its factory."""
    deferred: bool = False
    """The component that takes one of these gets a function, and calls it with the injected arguments."""
    checkpointed: bool = False
    """A component of this kind is checkpointed if it has a `state_dict`, wherever in the config it stands."""


KINDS = {
    "experiment": Kind("A function that returns a config"),
    "task": Kind("Turns a batch into losses and outputs", base="segue.engine.task.Task"),
    "model": Kind("A network", base=_MODULE),
    "backbone": Kind("Turns an input into maps by level", injected=("input_shape", "layers"), deferred=True),
    "decoder": Kind("Turns maps into other maps", injected=("input_specs", "layers"), deferred=True),
    "head": Kind("Turns maps into a model's output", injected=("input_specs", "layers"), deferred=True),
    "loss": Kind("Compares an output with a target", base=_MODULE, called_with=2),
    "metric": Kind(
        "Scores an evaluation split", base="torchmetrics.metric.Metric", injected=("scored_dataset",), called_with=2
    ),
    "dataset": Kind("Samples, by index or as an iterable", base="torch.utils.data.dataset.Dataset"),
    "sampler": Kind(
        "The order of one epoch",
        base="torch.utils.data.sampler.Sampler",
        injected=("dataset", "data_source", "batch_size"),
    ),
    "transform": Kind("Changes a sample or a batch", base=_MODULE, called_with=1),
    "optimizer": Kind("Updates parameters", injected=("params",)),
    "gradient_transform": Kind("Changes the gradients before an update", called_with=1, checkpointed=True),
    "schedule": Kind("A function of progress", base="segue.optim.schedules.Schedule", called_with=1),
    "initializer": Kind("Fills a parameter with its first values", called_with=1),
    "average": Kind("How much of the newest weights a weight average takes", called_with=1, checkpointed=True),
    "hook": Kind("Watches the events of a stage"),
    "logger": Kind("Receives every logged line"),
    "visualizer": Kind("Draws an evaluation's first batch", called_with=3),
    "predictor": Kind("Turns a trained model's outputs into results", called_with=2),
    "loop": Kind("What one step does", called_with=1),
    "partition": Kind("Shares a dataset out among clients", called_with=1),
    "federated_method": Kind("What clients and server send, and how it is merged", checkpointed=True),
    "lifelong": Kind("A method against forgetting"),
    "strategy": Kind("How processes share the work", checkpointed=True),
    "function": Kind("A collate function or any other helper", called_with=1),
}

PLUGINS = {
    "federation": "segue.federated.plugin:FederationPlugin",
    "lifelong": "segue.lifelong.plugin:LifelongPlugin",
}
"""Config keys that change how a stage trains, each with its `build.plugin.Plugin`. The first that is set applies."""

RECIPES = Path(__file__).parent.parent / "recipes"

# Per kind and module: "name=attribute", where further names before the "=" are aliases.
_BUILT_IN = {
    "experiment": {"recipes": " ".join(f"{path.stem}={path.stem}" for path in sorted(RECIPES.glob("*.yaml")))},
    "task": {
        "parts.supervised": "supervised=Supervised classification,video_classification=Classification",
        "jobs.flow.task": "flow=Flow",
        "jobs.radiance.task": "radiance=Radiance",
        "jobs.vision.reid.task": "reid=ReId",
        "jobs.vision.segmentation.task": "segmentation=Segmentation",
        "jobs.language.task": "language_model=LanguageModel",
    },
    "model": {
        "parts.models": "mlp=MLP convnet=ConvNet",
        "jobs.vision.models.composed": "composed=Composed",
        "jobs.flow.network": "flow/pyramid=Pyramid",
        "jobs.radiance.field": "radiance/grid=Grid",
        "jobs.language.causal_lm": "causal_lm=causal_lm",
    },
    "backbone": {"jobs.vision.models.backbones": "convnet=ConvNet resnet=ResNet timm=Timm torchvision=Torchvision"},
    "decoder": {"jobs.vision.models.decoders": "fpn=FPN aspp=ASPP unet=UNet"},
    "head": {"jobs.vision.models.heads": "classification=Classification segmentation=Segmentation embedding=Embedding"},
    "metric": {
        "parts.accuracy": "accuracy=accuracy",
        "jobs.vision.reid.ranking": "ranking=ranking",
        "jobs.flow.task": "flow/epe=EndPointError flow/outliers=Outliers",
        "jobs.vision.segmentation.iou": "miou=MeanIoU",
    },
    "dataset": {
        "jobs.vision.datasets.small_images": "digits=Digits mnist=MNIST fashion_mnist=FashionMNIST",
        "parts.datasets.arrays": "arrays=Arrays",
        "jobs.vision.datasets.image_folder": "image_folder=ImageFolder",
        "jobs.vision.datasets.image_masks": "image_masks=ImageMasks",
        "jobs.vision.datasets.clip_folder": "clip_folder=ClipFolder",
        "jobs.flow.datasets": "flow/pairs=pairs flow/chairs=flying_chairs flow/things=flying_things flow/sintel=sintel "
        "flow/kitti=kitti flow/middlebury=middlebury",
        "jobs.flow.generated": "flow/shapes=FlyingShapes",
        "jobs.radiance.datasets": "radiance/rays=Rays radiance/views=Views",
        "jobs.language.text": "text=Text",
        "jobs.vision.datasets.shapes": "shapes=Shapes moving_shapes=MovingShapes",
        "parts.datasets.combined": "concat=Concat repeat=Repeat mixture=Mixture only_classes=OnlyClasses",
        "jobs.vision.reid.datasets": "market1501=Market1501 reid_tasks=ReIdTasks omniglot=Omniglot",
    },
    "sampler": {
        "data.samplers": "shuffled=Shuffled sequential=Sequential weighted=Weighted "
        "class_balanced=ClassBalanced identities,pk=Identities grouped=Grouped "
        "repeated_augmentation=RepeatedAugmentation"
    },
    "transform": {
        "jobs.vision.transforms.geometry": "random_flip=RandomFlip random_crop=RandomCrop random_resized_crop=RandomResizedCrop",
        "jobs.vision.transforms.colour": "normalize,normalise=Normalize color_jitter,colour_jitter=ColorJitter "
        "random_erasing=RandomErasing",
        "jobs.vision.transforms.mixing": "mixup=MixUp cutmix=CutMix",
        "jobs.flow.transforms": "flow/crop=crop flow/flip=flip flow/scale=scale",
        "parts.transforms": "pick=pick",
    },
    "gradient_transform": {"parts.clipping": "clip_norm=clip_norm clip_value=clip_value"},
    "schedule": {
        "parts.schedules.curves": "constant=Constant linear=Linear step=Step multistep=MultiStep exponential=Exponential "
        "polynomial=Polynomial cosine=Cosine cosine_restarts=CosineRestarts one_cycle=OneCycle "
        "warmup_stable_decay,wsd=WarmupStableDecay chain=Chain product=Product",
        "parts.schedules.fixed_step": "fixed_step=FixedStep "
        + " ".join(
            f"S_{preset}{half}=S_{preset}{half}"
            for preset in (
                *("pretrain", "short", "long", "fine", "fine_sd", "refinement", "none"),
                *("experimental", "experimental_init_phase", "experimental_second_phase"),
            )
            for half in ("", "_half")
        ),
        "parts.schedules.plateau": "plateau,reduce_on_plateau=Plateau",
    },
    "initializer": {
        "parts.initializers": "constant=constant normal=normal truncated_normal=truncated_normal uniform=uniform "
        "xavier=xavier kaiming=kaiming orthogonal=orthogonal prior_bias=prior_bias"
    },
    "average": {"parts.averages": "ema=ema swa=swa"},
    "hook": {"parts.hooks.early_stopping": "early_stopping=EarlyStopping", "parts.hooks.profiler": "profiler=Profiler"},
    "logger": {
        "run.console": "console=Console",
        "parts.trackers": "tensorboard=TensorBoard wandb=WandB mlflow=MLflow",
    },
    "visualizer": {"parts.visualizers": "labels=labels", "jobs.vision.segmentation.visualizer": "masks=masks"},
    "predictor": {
        "parts.predictors": "outputs=outputs classes=classes",
        "jobs.vision.segmentation.predictor": "masks=masks",
        "jobs.language.predictor": "continuation=continuation",
        "jobs.flow.task": "flow=between_frames",
        "jobs.radiance.task": "radiance/views=views",
    },
    "loop": {"engine.step": "standard=StandardStep"},
    "partition": {"federated.partitions": "iid=iid dirichlet=dirichlet shards=shards by_key=ByKey"},
    "federated_method": {
        "federated.method": "fedavg=FederatedMethod",
        "federated.methods.fedavg": "fedavgm=FedAvgM fedadam=FedAdam fedbn=FedBN",
        "federated.methods.local": "local=Local",
        "federated.methods.fedprox": "fedprox=FedProx",
        "federated.methods.fedcurv": "fedcurv=FedCurv",
        "federated.methods.fedweit": "fedweit=FedWeIT",
        "federated.methods.fedstil": "fedstil=FedSTIL",
    },
    "lifelong": {
        "lifelong.methods.ewc": "ewc=EWC",
        "lifelong.methods.mas": "mas=MAS",
        "lifelong.methods.replay": "replay=Replay",
        "lifelong.methods.icarl": "icarl=ICaRL",
    },
    "strategy": {"runtime.strategy": "single=Strategy", "runtime.ddp": "ddp=DDP", "runtime.fsdp": "fsdp=FSDP"},
    "function": {"data.collation": "stack=stack pad=pad ragged=ragged"},
}

BUILT_IN = {
    kind: {
        name: f"segue.{module}:{entry.partition('=')[2]}"
        for module, entries in _BUILT_IN.get(kind, {}).items()
        for entry in entries.split()
        for name in entry.partition("=")[0].split(",")
    }
    for kind in KINDS
}

# Libraries whose public classes go by their own names, with the base class that marks them.
LIBRARIES = {
    "optimizer": (("torch.optim",), "Optimizer"),
    "loss": (("torch.nn",), "_Loss"),
    "transform": (("torchvision.transforms.v2",), "Module"),
    "dataset": (("torchvision.datasets",), "Dataset"),
    "model": (("torchvision.models",), None),
    "metric": (
        tuple(f"torchmetrics{part}" for part in ("", ".classification", ".regression", ".image", ".segmentation")),
        "Metric",
    ),
}
