"""The main report, on a point cloud."""
