import numpy as np
import pytest

from embertier.models.metrics import ClickMetrics


def test_the_metrics_equal_their_definitions():
    random, metrics = np.random.default_rng(0), ClickMetrics()
    logits = random.normal(size=2000).round(2).astype(np.float32)
    labels = (random.logistic(size=2000) < logits - 1).astype(np.float32)
    for part in np.split(np.arange(2000), [5, 700]):
        metrics.add(logits[part], labels[part])
    pairs = np.sign(logits[labels == 1, None] - logits[labels == 0])

    def loss(chances):
        return -np.log(np.where(labels, chances, 1 - chances)).mean()

    log_loss = loss(1 / (1 + np.exp(-logits)))
    wanted = (pairs.mean() + 1) / 2, log_loss, log_loss / loss(labels.mean())
    assert tuple(metrics.result().values()) == pytest.approx(wanted, rel=1e-5)


def test_one_label_alone_has_no_auc():
    (metrics := ClickMetrics()).add(np.array([0.0]), np.array([1.0]))
    assert metrics.result() == {"auc": None, "log_loss": np.log(2), "normalised_entropy": None}
