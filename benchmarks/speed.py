"""Each public call beside its peers, interleaved in one run. Use an otherwise idle machine.

python -m benchmarks.speed [fit | generate | profile | evaluate | cli ...] [model ...]
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torchvision import models

import art_geometry as ag
from art_geometry.recipes.networks import lenet, small_net
from art_geometry.runtime.precision import has_bfloat16
from benchmarks import peers
from benchmarks.common import CACHE, DEVICE, images, seed_all, store, wrap
from benchmarks.timing import race


class Model(NamedTuple):
    build: object
    data: str
    eps: float
    batch_sizes: tuple
    evaluated_points: int
    classes: int = 10


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


TASKS = ("fit", "generate", "profile", "evaluate", "cli")
BFLOAT16 = has_bfloat16(torch.device(DEVICE))
# The transformer and the 1,000-class net were kept out of the tuning.
MODELS = {
    "lenet": Model(lenet, "mnist", 0.08, (8, 64), 80),
    "1000-classes": Model(partial(lenet, 1000), "mnist", 0.08, (8, 64), 8, 1000),
    "mlp": Model(mlp, "digits", 0.1, (32, 512), 250),
    "small": Model(small_net, "mnist", 0.08, (16, 256), 100),
    "resnet18": Model(partial(models.resnet18, num_classes=10), "cifar10", 2 / 255, (8, 64), 8),
    "transformer": Model(
        partial(models.VisionTransformer, 28, 7, 2, 4, 64, 128, num_classes=10), "colour", 0.02, (8, 64), 16
    ),
}


def data(name):
    if name == "digits":  # rows of 64 features, shaped so that the peers accept them
        x, y = load_digits(return_X_y=True)
        x = (x / 16).astype(np.float32).reshape(-1, 1, 8, 8)
        return x[:1200], y[:1200], x[1200:], y[1200:]
    x, y, x_test, y_test = images("mnist" if name == "colour" else name)
    x, x_test = (part[:8000].repeat(3 if name == "colour" else 1, 1) for part in (x, x_test))
    return x, y[:8000], x_test, y_test[:8000]


def trained(name):
    spec, path = MODELS[name], CACHE / f"speed-{name}.pt"
    x, y, _, _ = data(spec.data)
    seed_all(0)
    classifier = wrap(spec.build(), x.shape[1:], spec.classes)
    if not path.exists():
        ag.Trainer(classifier).fit(x, y, batch_size=64, nb_epochs=20 if name == "mlp" else 1, verbose=False)
        CACHE.mkdir(exist_ok=True)
        torch.save(classifier.model.state_dict(), path)
    classifier.model.load_state_dict(torch.load(path, map_location="cpu"))
    classifier.model.eval()
    return classifier


def fit(name, size):
    spec, (x, y, _, _) = MODELS[name], data(MODELS[name].data)

    def steps_of(train, model=name):
        classifier = trained(model)

        def call(steps):
            rows = np.arange(steps * size) % len(x)
            train(classifier, x[rows], y[rows], size)

        return call

    def ours(make, model=name, **options):
        return steps_of(
            lambda c, x, y, n: make(c).fit(x, y, batch_size=n, nb_epochs=1, verbose=False, **options), model
        )

    exact = partial(ag.PartialIsometryTrainer, condition="isometry")
    probe = partial(exact, probes=1)
    contenders = {
        "one probe": ours(probe),
        "ATRM": ours(partial(ag.ATRMTrainer, eps=spec.eps, max_iter=1)),
        "ART PGD-10": steps_of(partial(peers.art_pgd_training, eps=spec.eps)),
        "plain PyTorch": steps_of(peers.train),
    }
    if spec.classes > 10:
        return contenders | {"one probe, 10 classes": ours(probe, "lenet")}
    contenders["exact"] = ours(exact)
    if BFLOAT16:
        contenders["exact, bfloat16"] = ours(exact, mixed_precision=True)
    contenders["loop"] = steps_of(partial(peers.train, differentiate=peers.jacobian_by_loop))
    if name != "resnet18":  # per-sample copies of its weight gradients do not fit in memory
        contenders["jacrev"] = steps_of(partial(peers.train, differentiate=peers.jacobian_by_jacrev))
    return contenders


def generate(name, size):
    eps, classifier = MODELS[name].eps, trained(name)
    x, y = (part[: max(4 * size, 128)] for part in data(MODELS[name].data)[2:])

    def batches(attack):
        return lambda: np.concatenate(
            [attack(classifier.model, x[i : i + size], y[i : i + size], eps) for i in range(0, len(x), size)]
        )

    ours = partial(ag.ATRMAttack, classifier, eps=eps, max_iter=10, batch_size=size, verbose=False)
    attacks = {
        "euclidean": partial(ours(metric="euclidean").generate, x, y),
        "bfgs": partial(ours().generate, x, y),
        "ART": partial(peers.art_pgd(classifier, eps, size).generate, x, y),
        "torchattacks": batches(peers.torchattacks_pgd),
        "Foolbox": batches(peers.foolbox_pgd),
        "plain PyTorch": batches(peers.plain_pgd),
    }
    return {key: partial(_scored, attack, classifier, y) for key, attack in attacks.items()}


def _scored(attack, classifier, y, _):
    x_adv = attack()
    return lambda: f"{(classifier.predict(x_adv).argmax(1) != y).sum()}/{len(y)}"


def profile(name, size):
    classifier, x = trained(name), data(MODELS[name].data)[2][: 2 if name == "1000-classes" else 4 * size]

    def peer(differentiate):
        parts = np.array_split(x, max(1, len(x) // size))
        return lambda _: round(
            float(np.concatenate([peers.spectrum(classifier.model, part, differentiate) for part in parts]).sum()), 2
        )

    return {
        "ours": lambda _: round(float(ag.profile(classifier, x, batch_size=size, verbose=False).spectrum.sum()), 2),
        "loop": peer(peers.jacobian_by_loop),
        "jacrev": peer(peers.jacobian_by_jacrev),
    }


def evaluate(name):
    spec, classifier = MODELS[name], trained(name)
    x, y = (part[: spec.evaluated_points] for part in data(spec.data)[2:])

    def ours(**options):
        return lambda _: int(ag.evaluate(classifier, x, y, eps=spec.eps, verbose=False, **options).robust.sum())

    contenders = {"standard": ours(), "fast": ours(protocol="fast")}
    if name == "lenet" and BFLOAT16:
        contenders["standard, bfloat16"] = ours(mixed_precision=True)
    return contenders | {"pyautoattack": lambda _: peers.autoattack_survivors(classifier.model, x, y, spec.eps)}


_SCRIPT = """
import sys, numpy as np, torch, pyautoattack
from art_geometry.recipes.networks import small_net
model, data = small_net().eval().to(sys.argv[3]), np.load(sys.argv[2])
model.load_state_dict(torch.load(sys.argv[1]))
attack = pyautoattack.AutoAttack(model, eps=0.08, seed=0, device=sys.argv[3])
attack.run_standard_evaluation(torch.tensor(data["x"]), torch.tensor(data["y"]))
"""


def cli(folder):
    trained("small")
    weights, file = str(CACHE / "speed-small.pt"), f"{folder}/points.npz"
    np.savez(file, **dict(zip("xy", (part[:100] for part in data("mnist")[2:]), strict=True)))
    ours = ["-m", "art_geometry", "evaluate", "art_geometry.recipes.networks:small_net", "--weights", weights]
    ours += ["--data", file, "--eps", "0.08", "--device", DEVICE]
    commands = {"help": [*ours[:2], "--help"], "standard": ours, "fast": [*ours, "--protocol", "fast"]}
    commands["pyautoattack"] = ["-c", _SCRIPT, weights, file, DEVICE]
    run = partial(subprocess.run, check=True, capture_output=True)
    return {key: lambda _, words=words: run([sys.executable, *words]).returncode for key, words in commands.items()}


def main(words):
    tasks = [task for task in TASKS if task in words] or TASKS
    file = f"speed-{DEVICE}"
    for name in [name for name in MODELS if name in words] or MODELS:
        for size in MODELS[name].batch_sizes:
            # A call's first step maps its memory, so the headline case takes longer runs, as real training does.
            rounds, steps = (5, 12) if (name, size) == ("lenet", 64) else (3, 4)
            for task in (fit, generate, profile):
                if task.__name__ in tasks:
                    store(
                        file,
                        f"{task.__name__} {name} {size}",
                        race(task(name, size), rounds, scalable=task is fit, least_repeats=steps),
                    )
        if "evaluate" in tasks:
            store(file, f"evaluate {name} {MODELS[name].evaluated_points}", race(evaluate(name), 1, scalable=False))
    if "cli" in tasks:
        with tempfile.TemporaryDirectory() as folder:
            store(file, "cli small 100", race(cli(folder), 1, scalable=False))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
