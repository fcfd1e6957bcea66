"""One user's script, run alone or as one of several ranks: python -m tests.distributed_job FOLDER [die]"""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import art_geometry as ag
from art_geometry.runtime import ranks
from tests.support import DEVICE, digits, digits_classifier, mlp, weights, wrap


def job(folder, rank=0, die=False):
    x, y, x_test, y_test = digits()
    torch.manual_seed(rank)  # the first rank's weights and shuffling must win
    loss = nn.CrossEntropyLoss(torch.linspace(0.5, 2, 10, dtype=torch.float64, device=DEVICE))
    classifier = wrap(mlp(64, 10).double(), (1, 8, 8), 10, loss=loss)

    def maybe_die(record):
        if die and rank == 1 and record["epoch"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = ag.PartialIsometryTrainer(classifier)
    options = {"validation_data": (x_test[:31], y_test[:31]), "checkpoint": folder / "run.pt", "callback": maybe_die}
    trainer.fit(x[:100], y[:100], batch_size=31, nb_epochs=4, **options)
    ag.Trainer(classifier).fit(x[:5], y[:5], batch_size=1, nb_epochs=1, verbose=False)  # a rank with no rows
    report = ag.evaluate(digits_classifier(), x_test[:45], y_test[:45], eps=0.1, protocol="fast", batch_size=4)
    report.save(folder / "report.json")
    torch.save({"weights": weights(classifier), "history": trainer.history}, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with ranks.torchrun_group(ranks.start_device(DEVICE)):  # NCCL on GPUs, gloo on CPUs
        job(Path(sys.argv[1]), ranks.index(), "die" in sys.argv)
