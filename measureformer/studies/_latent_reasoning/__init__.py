"""The latent-reasoning study."""
