"""Tiny Lightning jobs on the harness's ranks. Import this inside a test."""

import logging
import os

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.accelerators import CPUAccelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise.lightning  # noqa: F401
from tests.harness.devices import DEVICE
from tests.harness.oracle import full

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Started(LightningEnvironment):
    """The ranks exist already, as under torchrun."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class OfHarness(CPUAccelerator):
    """The device that the harness has given this rank. Lightning knows no simulated one."""

    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.empty(0, device=DEVICE).device] * devices


def job(plugins=()):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    plugins = [Started(), *plugins]
    return {"accelerator": "cpu", "devices": dist.get_world_size(), "plugins": plugins}


def trainer(strategy, plugins=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options, **quiet}
    return lightning.Trainer(strategy=strategy, **job(plugins) | defaults | options)


def fabric(strategy, **options):
    made = lightning.Fabric(strategy=strategy, **job(), **options)
    made.launch()
    return made


def loader(rows=12, batch=2):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.flip(1).sin()), batch_size=batch)


def network(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))


def weights(model):
    return {name: full(each).detach().cpu().clone() for name, each in model.state_dict().items()}


class Task(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.build()

    def build(self):
        self.net = network()
        self.scale = nn.Parameter(torch.ones(4))

    def loss(self, batch):
        return (self.net(batch[0]) * self.scale - batch[1]).pow(2).mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Late(Task):
    def build(self):
        pass

    def configure_model(self):
        if not hasattr(self, "net"):
            Task.build(self)


class Manual(Task):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()

    def configure_optimizers(self):
        parts = (self.net.parameters(), [self.scale])
        return [torch.optim.AdamW(each, self.hparams.lr) for each in parts]
