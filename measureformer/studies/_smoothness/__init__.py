"""The smoothness study."""
