"""The stability study."""

from measureformer.studies._stability._study import stability as stability
