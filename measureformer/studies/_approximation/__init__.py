"""The approximation study."""

from measureformer.studies._approximation._study import approximation as approximation
