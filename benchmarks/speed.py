"""Each public call beside its peers, interleaved in one run. Use an otherwise idle machine.

python -m benchmarks.speed [generate | fit | profile | standard | cli | ablation ...] [model or speed-up ...]

With no task named, all but the ablation run. That one times each speed-up alone, and only prints.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from unittest import mock

import numpy as np

import art_geometry as ag
from art_geometry.runtime.switch import SWITCH, Speedup
from benchmarks import peers
from benchmarks.common import CACHE, DEVICE, store
from benchmarks.speed_models import MODELS, load
from benchmarks.timing import OwnClock, race, ratio

PAPERS_PENALTY = partial(ag.PartialIsometryTrainer, condition="isometry")
# For each speed-up, the model and the call on which it should matter.
ABLATIONS = {
    Speedup.CHANNELS_LAST: ("lenet", "float32"),
    Speedup.FOLDING: ("resnet50", "euclidean"),
    Speedup.THIN_GRADIENT: ("small", "float32"),
    Speedup.DOUBLE_BACKWARD: ("lenet", "exact"),
    Speedup.DENSE: ("vit-tiny", "float32"),
    Speedup.ATTENTION: ("vit-tiny", "euclidean"),
    Speedup.BFLOAT16: ("resnet18-32", "euclidean"),
    Speedup.CHUNKS: ("lenet", "large batch"),
}


def generate(name):
    classifier, x, y = load(name)
    eps, size = MODELS[name].eps, min(len(x), 128)

    def in_batches(attack):
        starts = range(0, len(x), size)
        return lambda: np.concatenate([attack(classifier.model, x[i : i + size], y[i : i + size], eps) for i in starts])

    def ours(**options):
        return partial(ag.ATRMAttack(classifier, eps=eps, max_iter=10, verbose=False, **options).generate, x, y)

    def scored(attack, _):
        x_adv = attack()
        return lambda: int((classifier.predict(x_adv).argmax(1) != y).sum())

    attacks = {
        "euclidean": ours(metric="euclidean"),
        "float32": ours(metric="euclidean", mixed_precision=False),
        "large batch": ours(metric="euclidean", mixed_precision=False, batch_size=len(x)),
        "ART": partial(peers.art_pgd(classifier, eps, size).generate, x, y),
        "torchattacks": in_batches(peers.torchattacks_pgd),
        "bare loop": in_batches(peers.plain_pgd),
    }
    return {key: partial(scored, attack) for key, attack in attacks.items()}


def fit(name):
    spec, (_, x, y) = MODELS[name], load(name)
    rows = np.arange(spec.training_batch * spec.training_steps) % len(x)

    def steps_of(train):
        classifier = load(name)[0]
        classifier.optimizer.param_groups[0]["lr"] = 1e-6  # every round then does the same work
        return lambda _: train(classifier, x[rows], y[rows], spec.training_batch)

    def ours(make):
        def train(classifier, x, y, size):
            trainer = make(classifier)
            trainer.fit(x, y, batch_size=size, nb_epochs=1, verbose=False)
            return OwnClock(trainer.history[0]["seconds"])  # without the search that follows each epoch

        return steps_of(train)

    contenders = {
        "exact": ours(PAPERS_PENALTY),
        "loop": steps_of(partial(peers.train, differentiate=peers.jacobian_by_loop)),
        "PGD-10": ours(partial(ag.ATRMTrainer, eps=spec.eps, max_iter=10, metric="euclidean")),
        "ART PGD-10": steps_of(partial(peers.art_pgd_training, eps=spec.eps)),
    }
    if name != "resnet18-32":  # per-sample copies of its weight gradients do not fit in memory
        contenders["jacrev"] = steps_of(partial(peers.train, differentiate=peers.jacobian_by_jacrev))
    return contenders


def profile(name):
    classifier, x, _ = load(name)

    def peer(differentiate):
        parts = np.array_split(x, max(1, len(x) // 64))
        return lambda _: round(float(sum(peers.spectrum(classifier.model, p, differentiate).sum() for p in parts)), 2)

    return {
        "ours": lambda _: round(float(ag.profile(classifier, x, verbose=False).spectrum.sum()), 2),
        "loop": peer(peers.jacobian_by_loop),
        "jacrev": peer(peers.jacobian_by_jacrev),
    }


def standard(name):
    classifier, x, y = load(name)
    points, eps = MODELS[name].evaluated, MODELS[name].eps
    x, y = x[:points], y[:points]

    def survivors(protocol, _):
        return int(ag.evaluate(classifier, x, y, eps=eps, protocol=protocol, verbose=False).robust.sum())

    return {
        "ours": partial(survivors, "standard"),
        "fast": partial(survivors, "fast"),
        "pyautoattack": lambda _: peers.autoattack_survivors(classifier.model, x, y, eps),
    }


def ablation(speedup):
    name, call = ABLATIONS[speedup]
    run = (fit if call == "exact" else generate)(name)[call]
    others = ",".join(other.value for other in Speedup if other is not speedup)
    return {"with": run, "without": mock.patch.dict(os.environ, {SWITCH: others})(run)}


_CLI_SCRIPT = """
import sys, numpy as np, torch, pyautoattack
from art_geometry.recipes.networks import small_net
model, data = small_net().eval().to(sys.argv[3]), np.load(sys.argv[2])
model.load_state_dict(torch.load(sys.argv[1]))
attack = pyautoattack.AutoAttack(model, eps=0.08, seed=0, device=sys.argv[3])
attack.run_standard_evaluation(torch.tensor(data["x"]), torch.tensor(data["y"]))
"""


def cli(folder):
    _, x, y = load("small")
    weights, file = str(CACHE / "undefended.pt"), f"{folder}/points.npz"
    np.savez(file, x=x[:100], y=y[:100])
    ours = ["-m", "art_geometry", "evaluate", "art_geometry.recipes.networks:small_net", "--weights", weights]
    ours += ["--data", file, "--eps", "0.08", "--device", DEVICE]
    commands = {"help": [*ours[:2], "--help"], "thorough": ours, "fast": [*ours, "--protocol", "fast"]}
    commands["pyautoattack"] = ["-c", _CLI_SCRIPT, weights, file, DEVICE]
    run = partial(subprocess.run, check=True, capture_output=True)
    return {key: lambda _, words=words: run([sys.executable, *words]).returncode for key, words in commands.items()}


TASKS = ("generate", "fit", "profile", "standard", "cli", "ablation")


def main(words):
    tasks, record = [task for task in TASKS if task in words] or TASKS[:-1], partial(store, f"speed-{DEVICE}")
    for name in [name for name in MODELS if name in words] or MODELS:
        spec = MODELS[name]
        if "generate" in tasks:
            contenders = {key: call for key, call in generate(name).items() if key != "large batch"}
            record(f"generate {name}", race(contenders, spec.rounds))
        for task in (fit, profile):
            if task.__name__ in tasks and spec.training_batch:
                record(f"{task.__name__} {name}", race(task(name), spec.rounds))
        if "standard" in tasks and spec.evaluated:
            record(f"standard {name}", race(standard(name), rounds=1))
    ablated = [speedup for speedup in ABLATIONS if speedup.value in words] or list(ABLATIONS)
    for speedup in ablated if "ablation" in tasks else ():
        print(speedup.value, ratio(race(ablation(speedup), rounds=3), "with", "without"))
    if "cli" in tasks:
        with tempfile.TemporaryDirectory() as folder:
            record("cli small", race(cli(folder), rounds=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
