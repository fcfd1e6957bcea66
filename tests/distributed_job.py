"""One user's script, run alone or as one of several ranks: python -m tests.distributed_job FOLDER [die]"""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, TensorDataset

import art_geometry as ag
from art_geometry.runtime import ranks
from tests.support import DEVICE, digits, digits_classifier, mlp, weights, wrap

LOADER_ROWS = 24


class RepeatedAugmentation(Sampler):
    """As timm's: it splits the rows among the ranks itself, and is no DistributedSampler."""

    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3 * self.rows // ranks.count()

    def __iter__(self):
        order = torch.randperm(self.rows, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(3)[ranks.shard()].tolist())


def rows_seen(rank):
    """For each kind of loader, the rows that this rank trains on in each of two epochs."""
    data = TensorDataset(torch.arange(LOADER_ROWS)[:, None] / LOADER_ROWS, torch.arange(LOADER_ROWS) % 2)
    loaders = {
        "distributed sampler": DataLoader(data, 4, sampler=DistributedSampler(data)),
        "batch sampler": DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), 4, False)),
        "repeated augmentation": DataLoader(data, 4, sampler=RepeatedAugmentation(LOADER_ROWS)),
        "in order": DataLoader(data, 4),
        "shuffled": DataLoader(data, 4, shuffle=True),
        "shuffled by its own generator": DataLoader(data, 4, True, generator=torch.Generator().manual_seed(rank)),
    }
    return {name: train_and_watch(loader, rank) for name, loader in loaders.items()}


def train_and_watch(loader, rank):
    torch.manual_seed(rank)
    model, epochs = mlp(1, 2), [[]]

    def watch(_, inputs, output):
        rows = (LOADER_ROWS * inputs[0].flatten()).round().int().tolist()
        if output.requires_grad and not inputs[0].requires_grad:  # a trial differentiates the inputs too
            epochs[-1].extend(rows)

    model[1].register_forward_hook(watch)
    ag.Trainer(wrap(model, (1,), 2)).fit_generator(loader, 2, callback=lambda _: epochs.append([]), verbose=False)
    return epochs[:2]


def job(folder, rank=0, die=False):
    x, y, x_test, y_test = digits()
    torch.manual_seed(rank)  # the first rank's weights and shuffling must win
    loss = nn.CrossEntropyLoss(torch.linspace(0.5, 2, 10, dtype=torch.float64, device=DEVICE))
    classifier = wrap(mlp(64, 10).double(), (1, 8, 8), 10, loss=loss)

    def maybe_die(record):
        if die and rank == 1 and record["epoch"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = ag.PartialIsometryTrainer(classifier, condition="isometry")  # it draws no noise, so ranks can match
    held_out = DataLoader(TensorDataset(torch.tensor(x_test[:31]), torch.tensor(y_test[:31])), 8)
    options = {"validation_data": held_out, "checkpoint": folder / "run.pt", "callback": maybe_die}
    options |= {"average": 0.8, "clip_norm": 0.5, "patience": 4, "augment": lambda x: x.flip(3)}
    trainer.fit(x[:100], y[:100], batch_size=31, nb_epochs=4, **options)
    checking = ag.ATRMTrainer(digits_classifier(), eps=0.1)
    checking.fit(x[:41], y[:41], batch_size=1, nb_epochs=1, verbose=False)  # one rank has no rows at the check
    ag.Trainer(classifier).fit(x[:5], y[:5], batch_size=1, nb_epochs=1, verbose=False)  # a rank with no rows
    report = ag.evaluate(digits_classifier(), x_test[:45], y_test[:45], eps=0.1, protocol="fast", batch_size=4)
    report.save(folder / "report.json")
    for name, method in {"exact": {"eps": 0.05}, "smoothing": {"eps": 0.3, "sigma": 0.25, "max_draws": 500}}.items():
        ag.certify(digits_classifier(), x_test[:45], y_test[:45], batch_size=5, **method).save(folder / f"{name}.json")
    torch.save({"weights": weights(classifier), "history": trainer.history}, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with ranks.torchrun_group(ranks.start_device(DEVICE)):  # NCCL on GPUs, gloo on CPUs
        job(Path(sys.argv[1]), ranks.index(), "die" in sys.argv)
        torch.save(rows_seen(ranks.index()), Path(sys.argv[1]) / f"rows{ranks.index()}.pt")
