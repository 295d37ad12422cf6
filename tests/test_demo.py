import pytest

from dro_optax import demo

pytestmark = pytest.mark.usefixtures("optimized")


def test_demo_learns_and_the_robust_loss_resists_attack(capsys):
    demo.main(steps=100)
    rows = [line.rsplit(maxsplit=3) for line in capsys.readouterr().out.splitlines()[2:]]
    table = {name: [float(cell.rstrip("%")) for cell in cells] for name, *cells in rows}
    assert list(table) == ["AdamW", "Muon", "drosd", "drosd + Sinkhorn loss"]
    assert all(clean > 94 for clean, _, _ in table.values())
    assert table["drosd + Sinkhorn loss"][2] > table["drosd"][2] + 5
