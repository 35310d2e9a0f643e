"""What GPFA and the PLDS share: continuous latents under a Gaussian prior, read out linearly."""
