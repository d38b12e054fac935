"""Research jobs that hold Gaussian averages, typed as papers print them.

`python average_jobs.py NAME` prints the CPU seconds of the first call and of the best later one,
and the result. It needs nothing of `benchmarks`, so it runs on a past release too.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import statmech_jax as sm

ALPHAS, REPEATS = np.linspace(0.1, 10, 200), 3


@sm.model(m=sm.Min(), q=sm.Min(lambda m: m**2), V=sm.Max(0), options=sm.Options(starts=1))
def huber_regression(m: Any, q: Any, V: Any, alpha: Any, lam: Any, corner: Any) -> Any:
    """Ridge-penalised Huber regression, with 30% of outliers among the labels."""
    huber = lambda z: jnp.where(abs(z) < corner, z**2 / 2, corner * (abs(z) - corner / 2))
    mse = 1 - 2 * m + q
    data = lambda noise: sm.expect(lambda x: sm.moreau(huber, x, V), var=mse + noise)
    f = lam * q / 2 - (q - m**2) / (2 * V) + alpha * (0.7 * data(1.0) + 0.3 * data(5.0))
    return f, {"mse": mse}


@sm.model(E=sm.Min(0, 0.4))
def compressed_sensing(E: Any, alpha: Any, rho: Any = 0.4, noise: Any = 1e-4) -> Any:
    """Minus the Bayes potential of a Gauss–Bernoulli signal, in its mean square error."""
    m = alpha / (noise + E)
    slab = jnp.log(rho) - jnp.log1p(m) / 2
    log_z = lambda k: sm.expect(lambda z: jnp.logaddexp(jnp.log1p(-rho), slab + k * z**2 / 2))
    channel = alpha / 2 * ((rho + noise) / (noise + E) + jnp.log(noise + E))
    return channel - (1 - rho) * log_z(m / (1 + m)) - rho * log_z(m)


@sm.equations(c=sm.Unknown(-1, 1))
def relu_correlation(c: Any, w: Any, b: Any = 0.2) -> Any:
    """The correlation of two inputs, deep in a ReLU network."""
    both = lambda x: jax.nn.relu(x[0]) * jax.nn.relu(x[1])
    return {"c": w * sm.expect(both, jnp.zeros(2), c + (1 - c) * jnp.eye(2)) + b}


@sm.model(q=sm.Max(0, 1))
def two_fields(q: Any, T: Any) -> Any:
    """A spin glass with a second, bounded random field."""
    site = lambda z: sm.special.log2cosh((jnp.sqrt(q) * z[0] + jnp.tanh(z[1])) / T)
    return -((1 - q) ** 2) / (4 * T) - T * sm.expect(site, mean=jnp.zeros(2))


def huber(lam: Any = 0.1, corner: Any = 1.0) -> Any:
    """The error along a curve."""
    return sm.solve(huber_regression, alpha=ALPHAS[::2] + 0.5, lam=lam, corner=corner)["mse"]


def curve(model: sm.Model, result: str) -> Any:
    """A learning curve."""
    return sm.solve(model, alpha=ALPHAS, lam=0.1)[result]


_jitted_huber = jax.jit(huber)
_jitted_fields = jax.jit(lambda T: sm.solve(two_fields, T=T)["q"])

JOBS: dict[str, Callable[[], Any]] = {
    "Huber": huber,
    "Huber, grad": lambda: jax.grad(lambda *a: huber(*a).mean(), (0, 1))(0.1, 1.0),
    "Huber, jit": lambda: _jitted_huber(0.1, 1.0),
    "compressed sensing": lambda: sm.solve(compressed_sensing, alpha=[0.3, 0.45, 0.6, 0.8])["E"],
    "ReLU correlation": lambda: sm.solve(relu_correlation, w=[1.0, 1.5])["c"],
    "logistic": lambda: curve(sm.classics.classification("logistic"), "eps_g"),
    "hinge": lambda: curve(sm.classics.classification("hinge"), "eps_g"),
    "LASSO": lambda: curve(sm.classics.lasso(), "mse"),
    "SK": lambda: sm.solve(sm.classics.sk(), T=np.linspace(0.05, 2, 500), h=0.1)["q"],
    "two fields, jit": lambda: _jitted_fields(np.array([1.5, 2.0])),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(lambda x: x + 1)(1.0)
    seconds, result = [], None
    for _ in range(1 + REPEATS):
        start = time.process_time()
        result = np.asarray(JOBS[sys.argv[1]]())
        seconds.append(time.process_time() - start)
    print(json.dumps([seconds[0], min(seconds[1:]), np.ravel(result).tolist()]))
