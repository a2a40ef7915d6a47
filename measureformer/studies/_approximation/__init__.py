"""The approximation study."""
