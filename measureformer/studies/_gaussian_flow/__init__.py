"""The gaussian-flow study."""

from measureformer.studies._gaussian_flow._study import gaussian_flow as gaussian_flow
