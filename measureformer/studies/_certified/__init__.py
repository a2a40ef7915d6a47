"""The study of models that are stable by construction."""

from measureformer.studies._certified._study import certified as certified
