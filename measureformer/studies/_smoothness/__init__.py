"""The smoothness study."""

from measureformer.studies._smoothness._study import smoothness as smoothness
