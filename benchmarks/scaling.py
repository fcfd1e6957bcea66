"""How time and memory grow with the data. Use an otherwise idle machine.

python -m benchmarks.scaling
"""

import warnings
from functools import partial

import torch
from torchvision import models

import art_geometry as ag
from benchmarks.common import DEVICE, images, store
from benchmarks.timing import resident_mib, seconds, with_peak_mib
from benchmarks.zoo import load

record = partial(store, f"scaling-{DEVICE}")


def ten_times_the_data(name, counts, call):
    """`call` takes a number of points, and returns the size of its output in bytes."""
    call(counts[0])
    runs = [with_peak_mib(partial(seconds, partial(call, count))) for count in counts]
    times = [round(elapsed, 2) for (elapsed, _), _ in runs]
    memory = [peak - round(output / 2**20) for (_, output), peak in runs]
    record(name, {"points": counts, "seconds": times, "working_mib": memory})


def main():
    classifier, (x, y, _, _) = load("undefended")[0], images("mnist")
    attack = ag.ATRMAttack(classifier, eps=0.08, max_iter=3, verbose=False)
    evaluate = partial(ag.evaluate, classifier, eps=0.08, protocol="fast", verbose=False)
    fit = partial(ag.PartialIsometryTrainer(classifier, condition="isometry", probes=1).fit, nb_epochs=1, verbose=False)
    ten_times_the_data("generate", [1000, 10000], lambda n: attack.generate(x[:n], y[:n]).nbytes)
    ten_times_the_data("evaluate", [500, 5000, 50000], lambda n: evaluate(x[:n], y[:n]).x_adv.nbytes)
    ten_times_the_data("profile", [500, 5000], lambda n: ag.profile(classifier, x[:n], verbose=False).spectrum.nbytes)
    ten_times_the_data("fit", [2000, 20000], lambda n: fit(x[:n], y[:n]) or 0)
    resident = [(attack.generate(x[:32], y[:32]), resident_mib())[1] for _ in range(220)]
    record("200 calls of generate", {"growth_mib": round(resident[-1] - resident[19], 1)})
    imagenet, image = models.resnet18().eval().to(DEVICE), torch.rand(1, 3, 224, 224, device=DEVICE)
    (elapsed, result), peak = with_peak_mib(lambda: seconds(lambda: ag.geometry.jacobian(imagenet, image).nbytes))
    record("224 x 224 Jacobian", {"seconds": round(elapsed), "result_mib": result >> 20, "peak_mib": peak})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
