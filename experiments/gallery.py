"""One of each plot, on simulations, for the docs."""

from pathlib import Path

from matplotlib.figure import Figure

import jaxneuro as jn

figure = Figure((13, 11), layout="constrained")
panels = list(figure.subplots(4, 3).flat)

data = jn.datasets.up_down().data
hmm = jn.PoissonHMM(2)
jn.plot.raster(jn.datasets.lorenz(num_trials=1).data, ax=panels[0])
jn.plot.states(hmm.infer(jn.fit(hmm, data).params, data), data, window=(0, 4), ax=panels[1])
coarse = jn.datasets.up_down(bin_width=0.2, duration=200).data
jn.plot.counts(coarse, jn.fit(jn.PoissonMixture(2), coarse).params, neuron=6, ax=panels[2])
brief = jn.datasets.up_down(duration=1).data
jn.plot.prior_and_posterior(jn.GammaPoisson(4, 0.5), brief, ax=panels[3])

encoding = jn.datasets.lnp(duration=40)
design, driven = jn.design(encoding.data, {"noise": jn.Filter(encoding.stimulus, (0, 0.19))})
glm = jn.GLM(groups=design.groups)
posterior = glm.infer(jn.fit(glm, driven).params, driven)
jn.plot.filters(design.filter("noise", posterior, num_errors=2), ax=panels[4])

data = jn.datasets.rotating_latents().data
comparison = jn.compare(data, {"hmm": jn.PoissonHMM(8), "plds": (plds := jn.PLDS(2))})
params = comparison["plds"].fit.params
posterior = plds.infer(params, data)
jn.plot.trajectories(posterior, data, by="condition", ax=panels[5])
jn.plot.trajectories(posterior, data, by="condition", dimensions=[0], ax=panels[6])
half = data[data.trial_info["condition"] % 2 == 0]
jn.plot.psth(half, plds.predict(params, half), neuron=6, by="condition", ax=panels[7])
jn.plot.eigenvalues(params, ax=panels[8])
jn.plot.traces(jn.fit_restarts(jn.PoissonHMM(8), data, num_restarts=8), ax=panels[9])
jn.plot.scores(comparison, ax=panels[10])
panels[11].remove()
figure.savefig(Path(__file__).parents[1] / "docs/figures/gallery.png", dpi=75)
