import numpy as np
import pytest
import torch
from art.defences.preprocessor import Mixup
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import art_geometry as ag
from art_geometry.evaluation.effort import Effort
from tests.support import DEVICE, Apply, digits, digits_classifier, weights, wrap

X, Y = (part[:200] for part in digits()[:2])


class Fuse:
    """Interrupts after so many passes."""

    def __init__(self, passes=np.inf):
        self.left, self.used = passes, 0

    def __call__(self, x):
        self.used += 1
        if self.used > self.left:
            raise KeyboardInterrupt
        return x


def train(make, path, fuse, seed=0, *, by_loader=False, hidden=16, x=X):
    torch.manual_seed(seed)
    np.random.seed(seed)
    layers = [
        Apply(fuse),
        nn.Flatten(),
        nn.Linear(64, hidden),
        nn.BatchNorm1d(hidden),
        nn.Dropout(0.2),
        nn.Linear(hidden, 10),
    ]
    classifier = wrap(nn.Sequential(*layers), (1, 8, 8), 10, preprocessing_defences=Mixup(10, 0.2))
    scheduler = torch.optim.lr_scheduler.LambdaLR(classifier.optimizer, lambda step: np.cos(step / 30))
    options = {
        "nb_epochs": 6,
        "scheduler": scheduler,
        "scheduler_interval": "batch",
        "checkpoint": path,
        "verbose": False,
    }
    trainer = make(classifier)
    if by_loader:
        data = TensorDataset(torch.tensor(x), torch.tensor(Y))
        trainer.fit_generator(DataLoader(data, 50, True, generator=torch.Generator().manual_seed(0)), **options)
    else:
        trainer.fit(x, Y, batch_size=50, validation_data=(X[:20], Y[:20]), keep_best=True, **options)
    return trainer


@pytest.mark.parametrize("by_loader", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda c: ag.ATRMTrainer(c, eps=0.1, ramp=5),
        lambda c: ag.PartialIsometryTrainer(c, probes=1),
        ag.DistillationTrainer,
    ],
)
def test_a_killed_run_resumes_bit_for_bit(make, by_loader, tmp_path):
    counter, remainder, path = Fuse(), Fuse(), tmp_path / "run.pt"
    whole = train(make, None, counter, by_loader=by_loader)
    with pytest.raises(KeyboardInterrupt):
        train(make, path, Fuse(0.8 * counter.used), by_loader=by_loader)
    resumed = train(make, path, remainder, seed=5, by_loader=by_loader)
    torch.testing.assert_close(
        weights(resumed.classifier), weights(whole.classifier), rtol=0, atol=1e-3 * (DEVICE != "cpu")
    )
    assert remainder.used < 0.7 * counter.used and len(resumed.history) == 6
    assert torch.load(path, weights_only=True)["version"] == 2


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (lambda c: ag.ATRMTrainer(c, eps=0.2), {}, "method"),
        (ag.PartialIsometryTrainer, {}, "method"),
        (lambda c: ag.ATRMTrainer(c, eps=0.1), {"hidden": 8}, "model"),
        (lambda c: ag.ATRMTrainer(c, eps=0.1), {"x": X / 2}, "data set"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_left_intact(make, change, cause, tmp_path):
    path = tmp_path / "run.pt"
    train(lambda c: ag.ATRMTrainer(c, eps=0.1), path, Fuse())
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"different {cause}"):
        train(make, path, Fuse(), **change)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"notes", {"weight": torch.ones(1)}, {"format": "art_geometry.checkpoint", "version": 3}]
)
def test_a_foreign_file_is_refused_and_left_intact(content, tmp_path):
    path = tmp_path / "run.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="checkpoint"):
        train(ag.Trainer, path, Fuse())
    assert path.read_bytes() == before


def test_a_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    classifier, path = digits_classifier(), tmp_path / "run.pt"
    ag.Trainer(classifier).fit(X, Y, nb_epochs=1, checkpoint=path, verbose=False)
    before = path.read_bytes()

    def full_disk(content, file):
        file.write(b"half")
        raise OSError("No space left")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        ag.Trainer(classifier).fit(X, Y, nb_epochs=2, checkpoint=path, verbose=False)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_an_interrupted_evaluation_resumes(tmp_path):
    def run(fuse, path):
        options = {"eps": [0.05, 0.1], "protocol": "fast", "batch_size": 10, "checkpoint": path, "verbose": False}
        return ag.robustness_curve(digits_classifier([fuse]), X, Y, **options)

    counter, remainder = Fuse(), Fuse()
    whole = run(counter, None)
    with pytest.raises(KeyboardInterrupt):
        run(Fuse(0.8 * counter.used), tmp_path / "run.pt")
    for resumed, expected in zip(run(remainder, tmp_path / "run.pt").reports, whole.reports, strict=True):
        assert (resumed.x_adv == expected.x_adv).all() and (resumed.broken_by == expected.broken_by).all()
    assert remainder.used < 0.5 * counter.used


def test_stages_that_another_rule_chose_are_not_replayed_and_their_examples_are_kept(tmp_path, monkeypatch):
    options = {"eps": [0.05, 0.1], "protocol": "fast", "checkpoint": tmp_path / "run.pt", "verbose": False}
    with monkeypatch.context() as earlier:
        earlier.setattr("art_geometry.evaluation.resuming._RULE", 1)
        earlier.setattr("art_geometry.evaluation.protocols._FAST", Effort(scouts=0.5, near=0.5))
        before = ag.robustness_curve(digits_classifier(), X, Y, **options)
    after = ag.robustness_curve(digits_classifier(), X, Y, **options)
    for resumed, expected in zip(after.reports, before.reports, strict=True):
        assert (resumed.robust == expected.robust).all()
    assert after.reports[1].attacks["earlier run"]["broken"] == (before.reports[1].outcome == "broken").sum() > 0


def test_an_evaluation_refuses_another_model_data_set_or_threat(tmp_path):
    base = {"classifier": digits_classifier(), "x": X[:9], "y": Y[:9], "eps": 0.5, "checkpoint": tmp_path / "run.pt"}
    ag.evaluate(**base, verbose=False)
    retrained, before = digits_classifier(), base["checkpoint"].read_bytes()
    retrained.model[1].weight.data[0, 0] += 1e-3
    changes = [({"classifier": c}, "model") for c in (retrained, digits_classifier(preprocessing=(0.0, 1.01)))]
    changes += [
        ({"y": Y[1:10]}, "data set"),
        ({"eps": 0.4}, "threat"),
        ({"norm": 2}, "threat"),
        ({"seed": 1}, "protocol"),
    ]
    for change, cause in changes:
        with pytest.raises(ValueError, match=f"different {cause}"):
            ag.evaluate(**base | change)
    assert base["checkpoint"].read_bytes() == before
