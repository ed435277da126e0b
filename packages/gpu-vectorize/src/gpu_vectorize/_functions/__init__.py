"""Math functions: one record for each, and the arithmetic that computes them on the CPU."""
