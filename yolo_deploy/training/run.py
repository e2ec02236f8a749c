"""A training run: it keeps the best epoch, and can be interrupted and resumed."""

import copy
import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import structs
from torch import nn

from yolo_deploy.backends import driver
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.pytorch import best_device, torch_device
from yolo_deploy.datasets.sample import are_unnamed, class_names
from yolo_deploy.errors import InputError, RuntimeFailure, option
from yolo_deploy.files import require_file, require_writable, staged
from yolo_deploy.images.find import spread
from yolo_deploy.images.read import read_picture
from yolo_deploy.measure.accuracy import accuracy_of
from yolo_deploy.measure.evaluation import best_conf
from yolo_deploy.networks import trained
from yolo_deploy.networks.checkpoint import open_checkpoint
from yolo_deploy.networks.trained import DIALECT, PAPER_BACKBONE, ModelConfig
from yolo_deploy.spec.names import read_names
from yolo_deploy.spec.spec import Size, Spec
from yolo_deploy.training.finetune import start_empty, start_from
from yolo_deploy.training.holdout import TrainingData
from yolo_deploy.training.options import DEFAULT_BACKBONE, TrainOptions
from yolo_deploy.training.trainer import Hyperparameters, Trainer

log = logging.getLogger(__name__)

WATCHED_IMAGES = 200  # of the training images, where none are held out


class Epoch(NamedTuple):
    """The figures of one epoch."""

    number: int
    loss: float
    map_11point: float
    conf: float  # the threshold with the best F1


class Run:
    """Checks the data and the output, and then `epochs` trains.

    After each epoch, `output` holds the best weights so far and `output`.resume all that the same
    run needs to go on. Without validation images, the best is the last. An interruption in
    the first epoch writes the weights as they are, but never in place of an existing `output`.
    """

    def __init__(self, data: TrainingData, output: Path, options: TrainOptions) -> None:
        self.data, self.output, self.options = data, output, options
        self.resume_file = output.with_name(output.name + ".resume")
        self.watched = data.validation or spread(data.training, WATCHED_IMAGES)
        self.blueprint = _blueprint(data, options)
        self.settings = _hyperparameters(options, self.blueprint)
        self.device = torch_device(RunOptions(options.device or _default_device(), "fp32"))
        self.identity = self._identify()
        self.best: Epoch | None = None
        self.stored = False  # whether this run has written `output`
        self._check_output()
        for sample in [*data.training, *data.validation]:  # a bad file should not wait to be drawn
            sample.class_ids(self.blueprint.spec.names)
            read_picture(sample.image)

    def epochs(self, on_step: Callable[[int, int], None]) -> Iterator[Epoch]:
        """Train, and yield each epoch. `on_step` gets the steps done and the steps in all."""
        state = self._read_resume_file()
        spec, network = self.blueprint.spec, self._first_network(resuming=bool(state))
        trainer = Trainer(network, spec, self.settings, self.data.training, self.device)
        if state:
            log.info("Resuming after epoch %d", state["epoch"])
            trainer.restore(state)
            self.best = Epoch(*state["best"])

        for number in range(state.get("epoch", 0) + 1, self.settings.epochs + 1):
            try:
                epoch = self._run_epoch(trainer, number, on_step)
            except (KeyboardInterrupt, SystemExit):
                if trainer.steps_taken and not self.output.exists():
                    self._store_weights(network.state_dict())
                raise
            best = self._better(epoch)
            if best is epoch:
                state["weights"] = copy.deepcopy(network.state_dict())
            state |= trainer.state() | {"run": self.identity, "epoch": number, "best": [*best]}
            self._store(state)
            self.best = best
            yield epoch
        trained.save(state["weights"], self.blueprint, self.output)
        self.resume_file.unlink()

    def _run_epoch(
        self, trainer: Trainer, number: int, on_step: Callable[[int, int], None]
    ) -> Epoch:
        with RuntimeFailure.explaining(
            f"epoch {number} failed (try another {option('batch')})", RuntimeError, ValueError
        ):
            loss = trainer.run_epoch(number, on_step)
        found = map(trainer.detect, self.watched)
        accuracy = accuracy_of(self.watched, self.blueprint.spec.names, found)
        return Epoch(number, loss, accuracy.map_11point, best_conf(accuracy.pooled))

    def _better(self, latest: Epoch) -> Epoch:
        if self.best and self.data.validation and self.best.map_11point > latest.map_11point:
            return self.best
        return latest

    def _first_network(self, *, resuming: bool) -> nn.Module:
        torch.manual_seed(self.settings.seed)
        logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the classifier that we drop
        download = self.settings.pretrained and not (resuming or self.options.start)
        network = self.blueprint.build(pretrained=download)
        start_empty(network, self.blueprint.spec)
        if self.options.start and not resuming:
            source = open_checkpoint(self.options.start, {})
            start_from(network, self.blueprint.spec, source.network.state_dict(), source.spec)
        return network

    def _identify(self) -> str:
        """A digest of all that decides the result, so that only the same run resumes."""
        labels = [
            [(ascii(sample.image.name), sample.labels, sample.boxes.tolist()) for sample in side]
            for side in (self.data.training, self.data.validation)
        ]
        inputs = [self.blueprint.backbone, self.blueprint.spec, self.settings, labels]
        start = self.options.start.read_bytes() if self.options.start else b""
        return hashlib.sha256(msgspec.json.encode(inputs) + start).hexdigest()

    def _check_output(self) -> None:
        output, weights = self.output, self.options.start
        if output.suffix.lower() != ".safetensors":
            raise InputError(f"the output must end in .safetensors, not {output}")
        require_writable(output)
        if not output.exists():
            return
        if weights and output.samefile(weights):
            raise InputError(f"{output} is the checkpoint to start from; write to another file")
        if self.options.overwrite or (run := _unfinished_run(output)) == self.identity:
            return
        cause = "is from an unfinished run with other data or settings" if run else "already exists"
        raise InputError(f"{output} {cause}. Write to another file, or pass {option('overwrite')}.")

    def _read_resume_file(self) -> dict[str, Any]:
        """The state to go on from, which is empty for a new run."""
        if not self.resume_file.exists():
            return {}
        step = f"cannot resume from {self.resume_file} ({option('overwrite')} starts again)"
        try:
            with InputError.explaining(step, Exception):
                state = dict(torch.load(self.resume_file, "cpu", weights_only=True))
            if "best" not in state:
                raise InputError(
                    f"{step}: an earlier release wrote it, and only that one can finish it"
                )
            if state.get("run") != self.identity:
                raise InputError(f"{step}: it is from a run with other data or settings")
        except InputError:
            if self.options.overwrite:
                return {}
            raise
        return state

    def _store(self, state: dict[str, Any]) -> None:
        with (
            staged(self.resume_file) as scratch,
            RuntimeFailure.explaining(f"cannot write the temporary file {scratch}", RuntimeError),
        ):
            torch.save(state, scratch)
        self._store_weights(state["weights"])

    def _store_weights(self, weights: trained.Weights) -> None:
        unfinished = structs.replace(self.blueprint, unfinished_run=self.identity)
        trained.save(weights, unfinished, self.output)
        self.stored = True


def _default_device() -> str:
    device = best_device()
    if device == "cpu" and driver.gpu_present():
        log.warning(
            "PyTorch cannot use this machine's GPU, so training runs on the CPU. "
            "`yolo-deploy doctor` looks for the cause."
        )
    return device


def _unfinished_run(path: Path) -> str | None:
    try:
        blueprint = trained.read_model_config(path)
    except InputError:  # whatever it is, it is not ours to replace
        return None
    return blueprint.unfinished_run if blueprint else None


def _read_start(path: Path) -> ModelConfig:
    require_file(path)
    if not (blueprint := trained.read_model_config(path)):
        raise InputError(
            f"{option('weights')} takes a checkpoint that `train` wrote, and {path} is not one"
        )
    return blueprint


def _blueprint(data: TrainingData, options: TrainOptions) -> ModelConfig:
    if options.start:
        start = _read_start(options.start)
        backbone, usual = start.backbone, start.spec
        side, grid, boxes = usual.size.width, usual.columns, usual.dialect.boxes
    else:
        backbone = options.backbone or DEFAULT_BACKBONE
        side, grid, boxes = 448 if backbone == PAPER_BACKBONE else 224, 7, 2
    side = options.imgsz or side
    samples = [*data.training, *data.validation]
    if not options.names and are_unnamed(samples):
        log.info(
            "The labels have no class names, so the classes are numbered. %s gives some.",
            option("names"),
        )
    spec = Spec(
        dialect=structs.replace(DIALECT, boxes=options.boxes or boxes),
        names=read_names(options.names) if options.names else class_names(samples),
        grid=options.grid or grid,
        size=Size(side, side),
    )
    return ModelConfig(backbone=backbone, spec=spec)


def _hyperparameters(options: TrainOptions, blueprint: ModelConfig) -> Hyperparameters:
    return Hyperparameters(
        epochs=options.epochs,
        batch=options.batch,
        lr=options.lr or (1e-4 if blueprint.backbone == PAPER_BACKBONE else 2e-3),
        seed=options.seed,
        pretrained=options.pretrained,
        augment=options.augment,
    )
