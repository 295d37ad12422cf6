"""Where the benchmarks' plots go."""

from pathlib import Path

from matplotlib.figure import Figure


def save(figure: Figure, name: str) -> None:
    path = Path(__file__).parents[1] / "docs" / "images" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90, bbox_inches="tight")
