"""What the default step becomes on a GPU and a TPU, read from its lowered program."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import dro_optax as dro


def lower(platform, *shapes):
    tx, params = dro.drosd(0.02), [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def products(program):
    """The two operands' types, and the count of operations, of each matrix product."""
    operands = r"\(tensor<([\dx]+)x(\w+)>, tensor<[\dx]+x(\w+)>\)"
    pattern = rf"contracting_dims = \[(\d)\].*{operands} -> tensor<([\dx]+)xf\d+>"
    for line in re.findall(r"stablehlo.dot_general.*", program):
        axis, left, *dtypes, result = re.search(pattern, line).groups()
        summed = int(left.split("x")[int(axis)])
        yield set(dtypes), 2 * summed * math.prod(map(int, result.split("x")))


@pytest.mark.quick
@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "f16"), ("tpu", "bf16")])
def test_only_16_bit_products_and_elementwise_work(platform, dtype):
    program = lower(platform, (96, 96), (96, 96), (96, 384), (384, 96), (96,))
    assert set.union(*(dtypes for dtypes, _ in products(program))) == {dtype}
    assert not re.search(
        r"custom_call|stablehlo\.(while|cholesky|triangular|send|outfeed)", program
    )


def test_alike_leaves_share_their_products():
    one, six = (list(products(lower("cuda", *[(96, 96)] * count))) for count in (1, 6))
    assert [6 * flops for _, flops in one] == [flops for _, flops in six]


def test_cuda_takes_three_quarters_of_muons_products():
    def flops(*shape):
        program = lower("cuda", shape)
        assert "custom_call" not in program
        dtypes, counts = zip(*products(program), strict=True)
        assert set.union(*dtypes) == {"f16"}
        return sum(counts)

    ours = 4 * flops(2048, 2048) + flops(2048, 8192) + flops(8192, 2048)
    # Each of Muon's five steps takes X·Xᵀ, its square, and a product with X.
    muon = 5 * 2 * 2048**3 * (4 * 3 + 2 * 9)
    assert 0.5 * muon < ours <= 3 / 4 * muon


def test_batches_follow_the_platform_compiled_for():
    shapes = [(600, 600)] * 4
    assert "stablehlo.while" in lower("cpu", *shapes)
    few, many = lower("cuda", *shapes[:1]), lower("cuda", *shapes * 100)
    assert "stablehlo.while" not in many
    # These pick the platform. Any other branch would wait for the host.
    assert many.count("stablehlo.case") == few.count("stablehlo.case")


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_program_grows_linearly_with_the_leaves(platform):
    small, large = (len(lower(platform, *[(512, 512)] * count)) for count in (20, 80))
    assert large < 4 * small
