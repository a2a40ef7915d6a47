"""The arithmetic study."""

from measureformer.studies._arithmetic._study import arithmetic as arithmetic
