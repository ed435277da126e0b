"""Running a region: its guards, its plans, and their results as tensors."""
