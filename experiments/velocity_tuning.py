"""Which neurons of Stevenson M1 encode hand velocity, beyond position and their own history?

The ridge is chosen by cross-validation. A shifted copy of the movement shows how many neurons the
same test would call tuned by chance.
"""

import numpy as np
from scipy import stats

import jaxneuro as jn

data, position, velocity = jn.datasets.stevenson_m1()
data = data.select_units(np.asarray(data.counts).sum((0, 1)) > 200)


def designed(shift):
    movement = {"position": position, "velocity": velocity}
    features = {name: jn.Covariate(np.roll(x, shift, 0), lag=-0.1) for name, x in movement.items()}
    return jn.design(data, features)


def build(precision):
    return jn.GLM(jn.Ridge(precision), groups=design.groups, history=4)


design, driven = designed(0)
precisions = np.logspace(1, 6, 6)
scores = [
    np.mean(
        [
            jn.bits_per_spike(model.predict(jn.fit(model, train).params, test), test)
            for train, test in jn.folds(driven, 5, pad=True)
        ]
    )
    for model in map(build, precisions)
]
model = build(precision := precisions[np.argmax(scores)])
print(f"A precision of {precision:g} scores {max(scores):.4f} held-out bits per spike.")

for name, each in (("Shifted", designed(5000)[1]), ("Actual", driven)):
    posterior = model.infer(jn.fit(model, each).params, each)
    p_values = np.asarray(posterior.wald_test("velocity").p_value)
    tuned = stats.false_discovery_control(p_values) < 0.05
    print(f"{name} movement: {tuned.sum()} of {len(tuned)} units, at a false discovery rate of 5%.")

columns = design.columns("velocity")
for neuron in np.argsort(p_values)[:5]:
    pairs = zip(
        posterior.mean[neuron, columns], posterior.standard_errors[columns, neuron], strict=True
    )
    weights = ", ".join(f"{weight:+.3f} ± {error:.3f}" for weight, error in pairs)
    print(f"Unit {data.unit_ids[neuron]}: log rate per standard deviation of x and y: {weights}")
