"""Derive the constants of `jaxneuro.latents.gaussian_process.kernel`.

The poles come from the balanced truncation of exp(−t²/2) over t ≥ 0. Least squares then fits a
form that is a valid covariance whatever its parameters.
"""

import numpy as np
from scipy import linalg, optimize

LAGS = np.r_[np.linspace(0, 3, 240) ** 2, np.linspace(9.1, 16, 30)]


def poles(order):
    nodes, weights = np.polynomial.legendre.leggauss(120)
    times, roots = 5 * (nodes + 1), np.sqrt(5 * weights)
    sums = times[:, None] + times
    hankel = roots[:, None] * np.exp(-(sums**2) / 2) * roots
    values, vectors = np.linalg.eigh(hankel)
    kept = np.argsort(-abs(values))[:order]
    return np.linalg.eigvals(
        vectors[:, kept].T @ (-sums * hankel) @ vectors[:, kept] / values[kept]
    )


def ladder_of(poles):
    """Routh's continued fraction gives the ladder whose drift has these poles."""
    polynomial = np.poly(poles).real
    upper, lower, ratios = polynomial[::2], polynomial[1::2], []
    for _ in poles:
        ratios.append(upper[0] / lower[0])
        upper, lower = lower, (upper - ratios[-1] * np.pad(lower, (0, len(upper) - len(lower))))[1:]
    return np.r_[1 / ratios[0], 1 / np.sqrt(np.multiply(ratios[1:], ratios[:-1]))]


def drift_of(ladder):
    drift = np.diag(ladder[1:], 1) - np.diag(ladder[1:], -1)
    drift[0, 0] = -ladder[0]
    return drift


def fit(order):
    ladder = ladder_of(poles(order))
    target = np.exp(-(LAGS**2) / 2)

    def transitions(ladder):
        values, vectors = np.linalg.eig(drift_of(ladder))
        return ((vectors * np.exp(LAGS[:, None, None] * values)) @ np.linalg.inv(vectors)).real

    def errors(both):
        return transitions(both[:order]) @ both[order:] @ both[order:] - target

    def slopes(both):
        readout, nudges = both[order:], 1e-5 * np.eye(2 * order)[:order]
        moves = transitions(both[:order])
        by_ladder = [(errors(both + nudge) - errors(both - nudge)) / 2e-5 for nudge in nudges]
        return np.c_[np.transpose(by_ladder), moves @ readout + readout @ moves]

    # Every other state is in phase with the last, so their amplitudes can be fitted linearly.
    frequencies = np.linspace(0, 12, 400)
    shifted = 1j * frequencies[:, None, None] * np.eye(order) - drift_of(ladder)
    responses = np.linalg.inv(shifted)[..., 0] * np.sqrt(2 * ladder[0])
    amplitudes = (responses * np.conj(np.sign(responses[:, -1:]))).real
    wanted = (2 * np.pi) ** 0.25 * np.exp(-(frequencies**2) / 4)
    readout = np.linalg.lstsq(amplitudes, wanted, rcond=1e-10)[0]
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": None, "max_nfev": 300}
    both = optimize.least_squares(errors, np.r_[ladder, readout], slopes, **tight).x
    ladder, readout = both[:order], both[order:] / np.linalg.norm(both[order:])
    exact = [readout @ linalg.expm(lag * drift_of(ladder)) @ readout for lag in LAGS]
    return ladder, readout, abs(exact - target).max()


if __name__ == "__main__":
    for order in (8, 12):
        ladder, readout, error = fit(order)
        print(f"order {order}, largest error {error:.2g}\n{ladder.tolist()}\n{readout.tolist()}")
