"""Fits the rates of infection and recovery of an epidemic simulator to daily case counts.

The simulator draws binomial counts, and has nothing of this library inside it.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

TOWNS, DAYS, PEOPLE, FIRST_CASES = 64, 30, 1000, 20
TRUE_RATES, FIRST_GUESS = np.array([0.5, 0.2]), np.array([0.25, 0.4])


def simulate(key, rates):
    """Each day's new cases in each town, `[DAYS, TOWNS]`, under a chain-binomial SIR model."""
    infection, recovery = rates

    def day(state, key):
        susceptible, infected = state
        case_key, recovery_key = jax.random.split(key)
        risk = 1 - jnp.exp(-infection * infected / PEOPLE)
        cases = jax.random.binomial(case_key, susceptible, risk)
        recoveries = jax.random.binomial(recovery_key, infected, 1 - jnp.exp(-recovery))
        return (susceptible - cases, infected + cases - recoveries), cases

    infected = jnp.full(TOWNS, float(FIRST_CASES))
    return jax.lax.scan(day, (PEOPLE - infected, infected), jax.random.split(key, DAYS))[1]


def misfit(key, log_rates, observed):
    """Between the mean curves of the towns. Square roots even out the noise of the counts."""
    cases = simulate(key, jnp.exp(log_rates))
    return jnp.mean((jnp.sqrt(cases).mean(1) - jnp.sqrt(observed).mean(0)) ** 2)


def run(seed=0, steps=1000):
    """The fitted rates, and the misfit during training."""
    data_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    observed = jax.jit(simulate)(data_key, TRUE_RATES).T
    log_rates, curve = common.train(
        lambda log_rates, towns, key: rx.expectation(misfit)(key, log_rates, towns),
        jnp.log(FIRST_GUESS),
        observed,
        train_key,
        steps=steps,
        learning_rate=0.02,
        evaluate=lambda log_rates: misfit(test_key, log_rates, observed),
        label="expectation",
    )
    return np.exp(log_rates), curve


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    print("Misfit during training (lower is better)")
    rates, curve = run(args.seed, args.steps)
    print(f"Rates of infection and recovery: {rates.round(3)}, truly {TRUE_RATES}")
    common.save_curves({"expectation": curve}, "misfit", args.plots / "epidemic.png")
