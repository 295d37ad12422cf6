import pytest

from dro_optax import demo

pytestmark = pytest.mark.usefixtures("optimized")


def table(capsys):
    lines = capsys.readouterr().out.splitlines()[1:]
    return {
        line[:16].strip(): list(map(float, line[16:].replace("%", "").split())) for line in lines
    }


def test_the_whitened_step_ends_below_muon(capsys):
    demo.compare_steps(steps=200)
    losses = table(capsys)
    assert losses["drosd, whitened"] < losses["Muon"] < [2.0]


def test_the_robust_loss_resists_attack(capsys):
    demo.compare_losses(steps=100)
    accuracies = table(capsys)
    assert all(clean > 94 for clean, _, _ in accuracies.values())
    assert accuracies["Sinkhorn loss"][2] > accuracies["mean loss"][2] + 5
