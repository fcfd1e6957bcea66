import numpy as np
import pytest
import torch
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from art.estimators.classification import PyTorchClassifier, SklearnClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

import art_geometry as ag
from tests.support import Apply, digits, digits_classifier, mlp, weights, wrap

X, Y = (part[:20] for part in digits()[:2])
CALLS = {
    "attack": lambda c, x, y, **options: ag.ATRMAttack(c, **{"eps": 0.1} | options).generate(x, y),
    "autoattack": lambda c, x, y, **options: ag.StandardAutoAttack(c, **{"eps": 0.1} | options).generate(x, y),
    "trainer": lambda c, x, y, **options: ag.ATRMTrainer(c, **{"eps": 0.1} | options).fit(x, y),
    "evaluate": lambda c, x, y, **options: ag.evaluate(c, x, y, **{"eps": 0.1} | options),
}


def with_value(value):
    x = X.copy()
    x[-1, 0, 3, 3] = value
    return x


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": with_value(np.nan)}, "x holds NaN"),
        ({"x": with_value(-np.inf)}, "x holds NaN or infinite"),
        ({"x": X[:, 0]}, "x has shape"),
        ({"x": X * 255}, "x holds 255.*clip_values.*divide by 255"),
        ({"x": X.astype(str)}, "x must be"),
        ({"y": Y[:-1]}, "y has shape"),
        ({"y": Y - 1}, "y runs from -1"),
        ({"y": Y + 5}, "y runs from"),
        ({"y": Y / 2}, "y must hold whole"),
        ({"y": np.eye(11)[Y]}, "y has 11 columns"),
        ({"y": np.zeros((20, 10))}, "row of y"),
        ({"eps": -0.1}, "eps must be"),
        ({"eps": np.nan}, "eps must be"),
        ({"eps": np.ones(3)}, "eps has shape"),
        ({"norm": 0.5}, "norm must be"),
        ({"mask": np.ones((7, 7))}, "mask has shape"),
        ({"mask": -np.ones((8, 8))}, "mask must be"),
        ({"nrom": 2}, "no option 'nrom'. Did you mean 'norm'"),
        ({"random_eps": True}, "random_eps.*ramps"),
        ({"outputs": "probs"}, "outputs must be"),
        ({"outputs": "probabilities"}, "outside 0 to 1"),
        ({"threshold": 0.2}, "threshold is for binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_any_work(call, change, message):
    rows = []
    classifier = digits_classifier([lambda x: rows.append(len(x)) or x])
    before = weights(classifier)
    with pytest.raises(ValueError, match=message):
        CALLS[call](classifier, **{"x": X, "y": Y} | change)
    assert sum(rows) <= 4 and torch.equal(weights(classifier), before)


@pytest.mark.parametrize("call", CALLS)
def test_other_kinds_of_classifier_are_refused(call):
    model = mlp(64, 10)
    smoothed = PyTorchRandomizedSmoothing(model, nn.CrossEntropyLoss(), (1, 8, 8), 10)
    other = SklearnClassifier(LogisticRegression().fit(X.reshape(20, -1), Y))
    for classifier, message in (
        (other, "must be an ART PyTorchClassifier"),
        (smoothed, "certify"),
        *[(model, "Wrap the model")] * (call != "evaluate"),
    ):
        with pytest.raises(TypeError, match=message):
            CALLS[call](classifier, X, Y)
    with pytest.raises(ValueError, match="nb_classes=12"):
        CALLS[call](wrap(model, (1, 8, 8), 12), X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nb_epoch": 1}, "Did you mean 'nb_epochs'"),
        ({"training_mode": False}, "freeze_batchnorm"),
        ({"batch_size": 0}, "batch_size"),
        ({"nb_epochs": 1.5}, "nb_epochs"),
        ({"keep_best": True}, "validation_data"),
        ({"validation_data": (X * 255, Y)}, "validation_data's x"),
        ({"scheduler": "cosine"}, "scheduler"),
        ({"drop_last": True}, "drop_last leaves no batch"),
    ],
)
def test_bad_fit_options(options, message):
    with pytest.raises(ValueError, match=message):
        ag.PartialIsometryTrainer(digits_classifier()).fit(X, Y, **options)


def test_a_missing_or_foreign_optimizer():
    for optimizer in (None, torch.optim.SGD(mlp(2, 2).parameters(), 0.1)):
        with pytest.raises(ValueError, match="optimizer"):
            ag.Trainer(PyTorchClassifier(mlp(64, 10), nn.CrossEntropyLoss(), (1, 8, 8), 10, optimizer)).fit(X, Y)


def test_a_targeted_attack_needs_targets():
    with pytest.raises(ValueError, match="target classes"):
        ag.ATRMAttack(digits_classifier(), targeted=True).generate(X)


def test_a_layer_that_mixes_rows_is_named():
    classifier = wrap(nn.Sequential(mlp(64, 10), Apply(lambda z: z - z.mean(0))), (1, 8, 8), 10)
    with pytest.raises(ValueError, match=r"Layer '1' \(Apply\) mixes the rows"):
        ag.PartialIsometryTrainer(classifier).fit(X, Y)


def test_a_model_without_a_gradient_is_refused_by_the_gradient_attacks():
    with pytest.raises(ValueError, match="no gradient"):
        ag.ATRMAttack(digits_classifier([torch.Tensor.detach])).generate(X)


def test_a_predict_that_ignores_the_model_is_refused():
    class Contrary(PyTorchClassifier):
        def predict(self, x, **options):
            return -super().predict(x, **options)

    with pytest.raises(ValueError, match="decides otherwise"):
        ag.evaluate(digits_classifier(cls=Contrary), X, Y, eps=0.1)
