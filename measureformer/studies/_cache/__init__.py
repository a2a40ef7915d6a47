"""The cache study."""

from measureformer.studies._cache._study import cache as cache
