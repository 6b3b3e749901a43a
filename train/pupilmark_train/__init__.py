"""Networks, priors, losses and the training loop."""
