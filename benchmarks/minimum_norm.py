"""MinimumNormAttack beside Foolbox's DDN and FMN at 1,000 steps, on one thread, in CPU seconds.

python -m benchmarks.minimum_norm [name prefix ...]
"""

import json
import sys
import time

import foolbox
import numpy as np
import torch

from art_geometry import MinimumNormAttack
from benchmarks.common import CACHE, DEVICE, seed_all, store
from benchmarks.peers import tensors
from benchmarks.published import PUBLISHED, load_published

POINTS, STEPS = 100, 1000
PEERS = {
    np.inf: {"FMN": foolbox.attacks.LInfFMNAttack},
    2: {"FMN": foolbox.attacks.L2FMNAttack, "DDN": foolbox.attacks.DDNAttack},
    1: {"FMN": foolbox.attacks.L1FMNAttack},
}


def measured(attack, classifier, x, y, norm):
    seed_all(0)
    start = time.process_time()
    x_adv = attack()
    seconds = time.process_time() - start
    distances = np.linalg.norm((x_adv - x).reshape(len(x), -1), norm, axis=1)
    distances[classifier.predict(x_adv).argmax(1) == y] = np.inf
    return {"median": round(float(np.median(distances)), 6), "seconds": round(seconds, 2)}


def compared(name, norm):
    """On the first correctly classified points. The peers' results are cached."""
    classifier, x, y = load_published(name)
    rows = np.flatnonzero(classifier.predict(x[: 2 * POINTS]).argmax(1) == y[: 2 * POINTS])[:POINTS]
    x, y, path = x[rows], y[rows], CACHE / f"foolbox-{name}-L{norm:g}-{DEVICE}.json"
    if not path.exists():
        model = foolbox.PyTorchModel(classifier.model, (0, 1), DEVICE)

        def peer(attack):
            return lambda: attack(steps=STEPS)(model, *tensors(x, y), epsilons=None)[0].cpu().numpy()

        path.write_text(json.dumps({key: measured(peer(a), classifier, x, y, norm) for key, a in PEERS[norm].items()}))
    ours = MinimumNormAttack(classifier, norm, verbose=False)
    return {"ours": measured(lambda: ours.generate(x, y), classifier, x, y, norm), **json.loads(path.read_text())}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in PUBLISHED:
        for norm in PEERS:
            if (key := f"{name}-L{norm:g}").startswith(tuple(sys.argv[1:]) or ""):
                store("minimum-norm", key, compared(name, norm))
