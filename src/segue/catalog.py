"""The kinds of component, and where the built-in ones live. Only strings, so that listing imports nothing."""

from dataclasses import dataclass
from pathlib import Path

_MODULE = "torch.nn.modules.module.Module"


@dataclass(frozen=True)
class Kind:
    about: str
    base: str | None = None
    """An argument annotated with this class expects a component of this kind."""
    injected: tuple[str, ...] = ()
    """Arguments that the engine passes to a factory that names them. Configuring one is an error."""
    called_with: int = 0
    """A plain function that leaves this many arguments open is the component itself, and not its factory."""
    deferred: bool = False
    """The component that takes one of these gets a function, and calls it with the injected arguments."""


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
    "gradient_transform": Kind("Changes the gradients before an update", called_with=1),
    "schedule": Kind("A function of progress", base="segue.optim.schedules.Schedule", called_with=1),
    "initializer": Kind("Fills a parameter with its first values", called_with=1),
    "average": Kind("How much of the newest weights a weight average takes", called_with=1),
    "hook": Kind("Watches the events of a stage"),
    "logger": Kind("Receives every logged line"),
    "visualizer": Kind("Draws an evaluation's first batch", called_with=3),
    "predictor": Kind("Turns a trained model's outputs into results", called_with=2),
    "loop": Kind("What one step does", called_with=1),
    "partition": Kind("Shares a dataset out among clients", called_with=1),
    "federated_method": Kind("What clients and server send, and how it is merged"),
    "lifelong": Kind("A method against forgetting"),
    "strategy": Kind("How processes share the work"),
    "function": Kind("A collate function or any other helper", called_with=1),
}

RECIPES = Path(__file__).with_name("recipes")

# Per kind and module: "name=attribute", where further names before the "=" are aliases.
_BUILT_IN = {
    "experiment": {"recipes": " ".join(f"{path.stem}={path.stem}" for path in sorted(RECIPES.glob("*.yaml")))},
    "task": {
        "tasks.supervised": "supervised=Supervised classification,video_classification=Classification",
        "flow.task": "flow=Flow",
        "radiance.task": "radiance=Radiance",
        "tasks.reid": "reid=ReId",
        "tasks.segmentation": "segmentation=Segmentation",
        "tasks.language_model": "language_model=LanguageModel",
    },
    "model": {
        "models.simple": "mlp=MLP convnet=ConvNet",
        "models.composed": "composed=Composed",
        "flow.network": "flow/pyramid=Pyramid",
        "radiance.field": "radiance/grid=Grid",
        "models.causal_lm": "causal_lm=causal_lm",
    },
    "backbone": {"models.backbones": "convnet=ConvNet resnet=ResNet timm=Timm torchvision=Torchvision"},
    "decoder": {"models.decoders": "fpn=FPN aspp=ASPP unet=UNet"},
    "head": {"models.heads": "classification=Classification segmentation=Segmentation embedding=Embedding"},
    "metric": {
        "metrics.accuracy": "accuracy=accuracy",
        "metrics.ranking": "ranking=ranking",
        "flow.task": "flow/epe=EndPointError flow/outliers=Outliers",
        "metrics.iou": "miou=MeanIoU",
    },
    "dataset": {
        "datasets.small_images": "digits=Digits mnist=MNIST fashion_mnist=FashionMNIST",
        "datasets.arrays": "arrays=Arrays",
        "datasets.image_folder": "image_folder=ImageFolder",
        "datasets.image_masks": "image_masks=ImageMasks",
        "datasets.clip_folder": "clip_folder=ClipFolder",
        "flow.datasets": "flow/pairs=pairs flow/chairs=flying_chairs flow/things=flying_things flow/sintel=sintel "
        "flow/kitti=kitti flow/middlebury=middlebury",
        "flow.generated": "flow/shapes=FlyingShapes",
        "radiance.datasets": "radiance/rays=Rays radiance/views=Views",
        "datasets.text": "text=Text",
        "datasets.shapes": "shapes=Shapes moving_shapes=MovingShapes",
        "datasets.combined": "concat=Concat repeat=Repeat mixture=Mixture only_classes=OnlyClasses",
        "datasets.reid": "market1501=Market1501 reid_tasks=ReIdTasks omniglot=Omniglot",
    },
    "sampler": {
        "data.samplers": "shuffled=Shuffled sequential=Sequential weighted=Weighted "
        "class_balanced=ClassBalanced identities,pk=Identities grouped=Grouped "
        "repeated_augmentation=RepeatedAugmentation"
    },
    "transform": {
        "transforms.geometry": "random_flip=RandomFlip random_crop=RandomCrop random_resized_crop=RandomResizedCrop",
        "transforms.colour": "normalize,normalise=Normalize color_jitter,colour_jitter=ColorJitter "
        "random_erasing=RandomErasing",
        "transforms.mixing": "mixup=MixUp cutmix=CutMix",
        "flow.transforms": "flow/crop=crop flow/flip=flip flow/scale=scale",
        "transforms.fields": "pick=pick",
    },
    "gradient_transform": {"optim.clipping": "clip_norm=clip_norm clip_value=clip_value"},
    "schedule": {
        "optim.schedules": "constant=Constant linear=Linear step=Step multistep=MultiStep exponential=Exponential "
        "polynomial=Polynomial cosine=Cosine cosine_restarts=CosineRestarts one_cycle=OneCycle "
        "warmup_stable_decay,wsd=WarmupStableDecay chain=Chain product=Product",
        "optim.fixed_step": "fixed_step=FixedStep "
        + " ".join(
            f"S_{preset}{half}=S_{preset}{half}"
            for preset in (
                *("pretrain", "short", "long", "fine", "fine_sd", "refinement", "none"),
                *("experimental", "experimental_init_phase", "experimental_second_phase"),
            )
            for half in ("", "_half")
        ),
        "hooks.plateau": "plateau,reduce_on_plateau=Plateau",
    },
    "initializer": {
        "optim.initializers": "constant=constant normal=normal truncated_normal=truncated_normal uniform=uniform "
        "xavier=xavier kaiming=kaiming orthogonal=orthogonal prior_bias=prior_bias"
    },
    "average": {"optim.averaging": "ema=ema swa=swa"},
    "hook": {"hooks.plateau": "early_stopping=EarlyStopping", "hooks.profiler": "profiler=Profiler"},
    "logger": {
        "loggers.console": "console=Console",
        "loggers.trackers": "tensorboard=TensorBoard wandb=WandB mlflow=MLflow",
    },
    "visualizer": {"visualizers.drawing": "labels=labels masks=masks"},
    "predictor": {
        "predictors.results": "outputs=outputs classes=classes masks=masks continuation=continuation",
        "flow.task": "flow=between_frames",
        "radiance.task": "radiance/views=views",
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
        "lifelong.ewc": "ewc=EWC",
        "lifelong.mas": "mas=MAS",
        "lifelong.replay": "replay=Replay",
        "lifelong.icarl": "icarl=ICaRL",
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
