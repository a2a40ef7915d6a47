"""The latent-reasoning study."""

from measureformer.studies._latent_reasoning._study import latent_reasoning as latent_reasoning
