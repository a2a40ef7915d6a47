"""The arithmetic study."""
