"""The depth-shift study."""

from measureformer.studies._depth_shift._study import depth_shift as depth_shift
