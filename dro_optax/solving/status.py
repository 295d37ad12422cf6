"""Why a fit stopped."""

import enum


class Status(enum.Enum):
    """Why `solve` stopped. Each member's value says what happened, and what to try."""

    CONVERGED = "converged"
    OUT_OF_STEPS = "the value was still falling when the steps ran out; raise steps"
    STALLED = (
        "the search stopped gaining at a point that is not shown to be optimal; remove rounding "
        "and jumps from the loss and the constraints, or give the estimator more samples"
    )
    LEVELLED_OFF = (
        "the optimizer levelled off over 1% above a value that can be reached; standardise the "
        "features, let the learning rate decay, or leave out the optimizer"
    )
    WORSE = "the value ended above where it began; lower the learning rate"
    DIVERGED = (
        "the parameters or the value ran off to infinity or NaN; constrain the parameters, or "
        "lower the learning rate if there is one"
    )
    UNDEFINED = (
        "the loss, a constraint or a gradient is NaN at the start and all around it; start where "
        "they are defined, and keep NaN out of both branches of any jnp.where"
    )
    INFINITE = (
        "the risk is infinite, because the loss outgrows the transport cost; raise the multiplier, "
        "use a cost of higher order, or bound the data"
    )
    INFEASIBLE = (
        "no point meets the constraints; loosen one of those that conflict or, if one is not "
        "convex, start nearer to where it holds"
    )
    FLAT_CONSTRAINT = (
        "a violated constraint has no gradient to follow; replace an indicator by a sigmoid or a "
        "CVaR, or start where the constraint holds"
    )
