"""The optimal-control study."""

from measureformer.studies._optimal_control._study import optimal_control as optimal_control
