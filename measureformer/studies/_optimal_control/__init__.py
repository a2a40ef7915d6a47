"""The optimal-control study."""
